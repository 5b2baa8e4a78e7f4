"""Benchmarks of single kernels."""

import dataclasses
import math
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import pellucid as pel
import torch
import torch.nn.functional as F
from timing import OURS, Contender, Result, geometric_mean, medians, repeat
from torch.nn.attention import SDPBackend, sdpa_kernel

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    shapes: Sequence[Shape]
    draw: Callable[[random.Random], Shape]
    inputs: Callable[..., Sequence[Shape]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    # Without a count of operations a case is bound by memory, and its peer is a copy of as many bytes.
    operations: Callable[..., float] | None = None
    also_compiled: bool = False
    dtype: torch.dtype | None = None  # By default bfloat16 on a GPU, and float32 on a CPU.
    draws: int = 2


def _matmul(shapes: Sequence[Shape], draw: Callable[[random.Random], Shape]) -> Case:
    return Case(
        "matmul",
        shapes,
        draw,
        lambda m, n, k: [(m, k), (k, n)],
        pel.matmul,
        torch.matmul,
        lambda m, n, k: 2 * m * n * k,
    )


def _large_product(rng: random.Random) -> Shape:
    return tuple(8 * rng.randint(256, 1024) for _ in range(3))


def _rows(rng: random.Random) -> Shape:
    return (rng.randint(16384, 40000) // 8 * 8, 8 * rng.randint(256, 1024))


def _cudnn_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.dtype != torch.float32 else SDPBackend.EFFICIENT_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _add_and_norm(norm: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, y, weight: (x + y, norm(x + y, weight))


_FLOAT32_MATMUL = dataclasses.replace(_matmul([(4096,) * 3], _large_product), name="matmul_f32", dtype=torch.float32)
CASES = {
    "cpu": [
        _matmul(
            [(size,) * 3 for size in (64, 128, 256, 512, 1024, 2048)],
            lambda rng: tuple(rng.randint(64, 2048) for _ in range(3)),
        ),
    ],
    "cuda": [
        dataclasses.replace(
            _matmul(
                [(4096,) * 3, (8192,) * 3, (2048, 14336, 4096), (16384, 2304, 768), (1024,) * 3, (16, 14336, 4096)],
                lambda rng: tuple(8 * rng.randint(32, 2048) for _ in range(3)),
            ),
            draws=10,
        ),
        dataclasses.replace(
            _matmul([], lambda rng: tuple(8 * rng.randint(32, 256) for _ in range(3))), name="small_matmul", draws=4
        ),
        dataclasses.replace(
            _matmul([], lambda rng: tuple(2 * rng.randint(128, 4096) + 1 for _ in range(3))),
            name="unaligned_matmul",
            draws=3,
        ),
        _FLOAT32_MATMUL,
        Case(
            "gelu_linear",
            [(16384, 3072, 768)],
            lambda rng: (8 * rng.randint(1024, 2048), 8 * rng.randint(256, 512), 8 * rng.randint(64, 128)),
            lambda m, n, k: [(m, k), (n, k), (n,)],
            lambda x, w, b: pel.nn.gelu(pel.nn.linear(x, w, b), approximate="tanh"),
            lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"),
            lambda m, n, k: 2 * m * n * k,
            also_compiled=True,
        ),
        Case(
            "attention",
            [(4, 32, 4096, 128), (4, 32, 4096, 64), (16, 16, 1024, 128), (16, 12, 1024, 64)],
            lambda rng: (rng.randint(2, 8), rng.randint(8, 32), rng.randint(1024, 6000), rng.choice([64, 128])),
            lambda *shape: [shape] * 3,
            lambda q, k, v: pel.nn.attention(q, k, v, causal=True),
            _cudnn_attention,
            lambda batch, heads, length, size: 2 * batch * heads * length * length * size,
        ),
        Case("softmax", [(32768, 4096)], _rows, lambda *shape: [shape], pel.nn.softmax, lambda x: F.softmax(x, -1)),
        Case(
            "add_rms_norm",
            [(32768, 4096)],
            _rows,
            lambda *shape: [shape, shape, shape[1:]],
            _add_and_norm(lambda x, weight: pel.nn.rms_norm(x, weight, eps=1e-5)),
            _add_and_norm(lambda x, weight: F.rms_norm(x, weight.shape, weight, eps=1e-5)),
        ),
        Case(
            "layer_norm",
            [(32768, 4096)],
            _rows,
            lambda *shape: [shape, shape[1:], shape[1:]],
            pel.nn.layer_norm,
            lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        ),
        Case("sum", [(32768, 4096)], _rows, lambda *shape: [shape], pel.sum, torch.sum),
        Case(
            "sum_rows", [(32768, 4096)], _rows, lambda *shape: [shape], lambda x: pel.sum(x, axis=1), lambda x: x.sum(1)
        ),
        Case(
            "sum_columns",
            [(32768, 4096)],
            _rows,
            lambda *shape: [shape],
            lambda x: pel.sum(x, axis=0),
            lambda x: x.sum(0),
        ),
        Case("transpose", [(32768, 4096)], _rows, lambda *shape: [shape], lambda x: x.T, lambda x: x.T.contiguous()),
    ],
}
CASES["vulkan"] = [
    dataclasses.replace(_matmul([(4096,) * 3], _large_product), name="matmul_f16", dtype=torch.float16),
    _FLOAT32_MATMUL,
    *(dataclasses.replace(case, dtype=torch.float16) for case in CASES["cuda"] if case.name == "attention"),
    *(case for case in CASES["cuda"] if case.name in ("softmax", "add_rms_norm")),
]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _check(case: Case, ours: Any, inputs: Sequence[torch.Tensor]) -> None:
    tolerance = 1e-5 if inputs[0].dtype == torch.float32 else 6e-3
    pel.eval(ours)
    for got, want in zip(_as_tuple(ours), _as_tuple(case.theirs(*(x.float() for x in inputs))), strict=True):
        error = ((torch.from_dlpack(got.to(want.device.type)).float() - want).norm() / want.norm()).item()
        if not error < tolerance:
            raise SystemExit(f"{case.name}: the relative error is {error:.2g}, which is not under {tolerance}")


def _replayed(work: Callable[[], object]) -> Contender:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return repeat(graph.replay, lambda _: torch.cuda.synchronize())


# The sets of a replay are independent, and the peer's graph runs them in turn.
@mock.patch.dict(os.environ, PELLUCID_OVERLAP="0")
def _measure(case: Case, shape: Shape, device: str, drawn: bool, budget: float) -> Result:
    on_gpu = device != "cpu"
    peer_device = "cuda" if on_gpu else "cpu"
    dtype = case.dtype or (torch.bfloat16 if on_gpu else torch.float32)
    shapes = case.inputs(*shape)
    size = sum(map(math.prod, shapes)) * dtype.itemsize
    # On a GPU one replay covers enough sets of inputs to overflow L2.
    count = min(math.ceil(2 * torch.cuda.get_device_properties(0).L2_cache_size / size), 64) if on_gpu else 1
    sets = [[torch.randn(each, device=peer_device, dtype=dtype) for each in shapes] for _ in range(count)]
    if on_gpu:
        torch.cuda.synchronize()
    our_sets = [[pel.asarray(x, device=device) for x in inputs] for inputs in sets]
    if budget:
        pel.tune(case.ours, *our_sets[0], budget=budget, progress=False)
    ours = pel.jit(lambda all_sets: [case.ours(*inputs) for inputs in all_sets])
    first = ours(our_sets)[0]
    _check(case, first, sets[0])

    def peer(function: Callable[..., Any], arguments: Sequence[Sequence[Any]]) -> Contender:
        return (_replayed if on_gpu else repeat)(lambda: [function(*inputs) for inputs in arguments])

    contenders = {OURS: repeat(lambda: ours(our_sets), pel.eval)}
    if case.operations is None:
        work = size + sum(math.prod(x.shape) for x in _as_tuple(first)) * dtype.itemsize
        pairs = [
            [torch.randn(work // 2 // dtype.itemsize, device=peer_device, dtype=dtype) for _ in "ab"] for _ in sets
        ]
        # The driver's copy is slow at some sizes, where a kernel that reads and writes each byte is not.
        contenders["copy"] = peer(torch.Tensor.copy_, pairs)
        contenders["copy kernel"] = peer(lambda to, source: torch.neg(source, out=to), pairs)
        scale, unit = 1e9, "GB/s"
    else:
        work = int(case.operations(*shape))
        contenders["PyTorch"] = peer(case.theirs, sets)
        scale, unit = (1e12, "TFLOP/s") if on_gpu else (1e9, "GFLOP/s")
    if case.also_compiled:
        contenders["torch.compile"] = peer(torch.compile(case.theirs, dynamic=False), sets)
    if not on_gpu and case.name == "matmul":
        contenders["NumPy"] = peer(lambda a, b: a @ b, [[x.numpy() for x in inputs] for inputs in sets])
    times = (
        medians(contenders, rounds=15, sample=0.003, pause=0)
        if on_gpu
        else medians(contenders, rounds=5, sample=0.05, pause=0.15)
    )
    seconds = {name: time / count for name, time in times.items()}
    return Result(case.name, "x".join(map(str, shape)), seconds, work / scale, unit, drawn)


def run(case: Case, device: str, seed: int, budget: float, draws: int | None) -> Iterator[Result]:
    rng = random.Random(f"{seed} {case.name}")
    results = []
    for number, shape in enumerate(
        [*case.shapes, *(case.draw(rng) for _ in range(case.draws if draws is None else draws))]
    ):
        results.append(_measure(case, shape, device, number >= len(case.shapes), budget))
        yield results[-1]
    if len(results) > 6:
        yield geometric_mean(case.name, results)
