"""How the first call of a jitted function grows with its graph. The peer is ten graphs of a tenth the size."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import pellucid as pel
from pellucid import nn, optim
from timing import OURS, Result

WIDTH = 16
Function = Callable[[pel.Tensor], object]


def chain(count: int) -> Function:
    def function(x: pel.Tensor) -> pel.Tensor:
        for _ in range(count):
            x = pel.tanh(x) * x + 1
        return x

    return function


def branches(count: int) -> Function:
    weights = [pel.random.normal((WIDTH, WIDTH)) for _ in range(count)]
    pel.eval(weights)
    return lambda x: [nn.softmax(x @ w) for w in weights]


def writes(count: int) -> Function:
    table = pel.random.normal((WIDTH, WIDTH))
    pel.eval(table)

    def function(x: pel.Tensor) -> None:
        for i in range(count):
            table[i % WIDTH] = pel.sum(table * x, axis=0)

    return function


def training(count: int) -> Function:
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(count)))
    optimizer = optim.AdamW(model)
    pel.eval(model.state_dict())

    def step(x: pel.Tensor) -> pel.Tensor:
        loss, gradients = nn.value_and_grad(model, lambda: pel.mean(model(x) * x))()
        optimizer.step(gradients)
        return loss

    return step


GRAPHS = {"chain": (chain, 1000), "branches": (branches, 200), "writes": (writes, 200), "training": (training, 50)}


def first_call(name: str, count: int) -> float:
    function = pel.jit(GRAPHS[name][0](count))
    x = pel.random.normal((WIDTH, WIDTH))
    pel.eval(x)
    start = time.perf_counter()
    pel.eval(function(x))
    return time.perf_counter() - start


def run() -> Iterator[Result]:
    environment = os.environ | {"PELLUCID_CACHE_MB": "0", "PELLUCID_DEVICE": "cpu"}
    for name, (_, count) in GRAPHS.items():
        printed = subprocess.check_output([sys.executable, __file__, name], env=environment)
        small, large = map(float, printed.split())
        yield Result("compile_time", f"{name}, {10 * count} times", {OURS: large, "ten tenths": 10 * small}, 0, "s")


if __name__ == "__main__":
    kind = sys.argv[1]
    tenth = GRAPHS[kind][1]
    # The first graph leaves the kernels that all sizes share compiled, which would otherwise hide the growth.
    print(*[first_call(kind, each) for each in (tenth + 1, tenth, 10 * tenth)][1:])
