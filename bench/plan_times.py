"""Prints the time of every plan that the tuner tries for a case of single_kernels.py, to hold a cost model against."""

import argparse

import pellucid as pel
import single_kernels
import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=list(single_kernels.CASES))
    parser.add_argument(
        "cases", nargs="+", metavar="NAME[=AxBxC]", help="a case, at its first shape unless one follows"
    )
    parser.add_argument("--budget", type=float, default=10, help="seconds for each case")
    options = parser.parse_args()

    for wanted in options.cases:
        name, _, extents = wanted.partition("=")
        case = next(each for each in single_kernels.CASES[options.device] if each.name == name)
        shape = tuple(map(int, extents.split("x"))) if extents else case.shapes[0]
        dtype = case.dtype or (torch.float32 if options.device == "cpu" else torch.bfloat16)
        inputs = [pel.asarray(torch.randn(each, dtype=dtype)).to(options.device) for each in case.inputs(*shape)]
        pel.eval(inputs)
        for kernel in pel.tune(case.ours, *inputs, budget=options.budget, progress=False).kernels:
            print(f"{options.device} {name} {shape}: {kernel.kernel}, {kernel.candidates} plans")
            for trial in sorted(kernel.trials, key=lambda trial: trial.seconds):
                print(f"{trial.seconds * 1e6:10.1f} us  rank {trial.rank:3}  {trial.plan} {trial.dropped}", flush=True)
        pel.clear_plans()


if __name__ == "__main__":
    main()
