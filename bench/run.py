"""Runs Pellucid and its peers on the same inputs, and prints the fastest peer's time over ours."""

import argparse
import dataclasses
import functools
import json
import os
import random
import sys
from pathlib import Path

# These pin NumPy to an older processor's kernels, which would flatter us. They are read when it is imported.
for _switch in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_switch, None)


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda", "vulkan"], default="cpu")
    parser.add_argument("--only", action="append", metavar="NAME", help="run this case alone; may be repeated")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the drawn shapes and the data")
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="tune each case for that long first")
    parser.add_argument("--draws", type=int, metavar="N", help="draw that many shapes for each kernel")
    options = parser.parse_args()

    import attention_backward
    import compile_time
    import cpu_training
    import decode
    import exported_models
    import gpu_decode
    import gpu_training
    import llama_cpp
    import onnx_models
    import pellucid as pel
    import single_kernels as kernels
    import sm_80
    import start_up
    import torch
    import torch_compile
    from timing import HEADER

    cases = {
        c.name: functools.partial(kernels.run, c, options.device, options.seed, options.tune, options.draws)
        for c in kernels.CASES[options.device]
    }
    if options.device != "vulkan":
        cases["decode"] = functools.partial(decode.run, options.device)
        cases |= onnx_models.cases(options.device)
        cases["export"] = functools.partial(exported_models.run, options.device)
        cases["compile"] = functools.partial(torch_compile.run, options.device)
    if options.device == "cpu":
        cases |= cpu_training.CASES | start_up.CASES | {"llama_cpp": llama_cpp.run, "compile_time": compile_time.run}
    if options.device == "cuda":
        cases["sm_80"] = functools.partial(sm_80.run, options.seed)
        cases["attention_backward"] = functools.partial(attention_backward.run, options.seed)
        cases |= {"llama_decode": gpu_decode.run, "train": functools.partial(gpu_training.run, options.tune)}
    if unknown := set(options.only or []) - cases.keys():
        parser.error(f"no case is named {', '.join(sorted(unknown))}. The cases are: {', '.join(cases)}")

    torch.manual_seed(options.seed)
    pel.set_threads(torch.get_num_threads())
    on_gpu = options.device != "cpu"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{processor_name()}, {torch.get_num_threads()} threads"
    table = sys.stderr if options.json else sys.stdout
    print(f"{hardware}; PyTorch {torch.__version__}; seed {options.seed}\n{HEADER}", file=table)
    results = []
    for name in options.only or cases:
        for result in cases[name]():
            print(result.row(), file=table, flush=True)
            results.append(dataclasses.asdict(result) | {"ratio": result.ratio})
    if options.json:
        print(json.dumps({"version": 1, "hardware": hardware, "seed": options.seed, "results": results}, indent=1))


if __name__ == "__main__":
    main()
