"""The backward pass of causal attention beside cuDNN's. Our time is that of both passes, less the forward one alone."""

import random
from collections.abc import Iterator
from typing import Any

import pellucid as pel
import torch
import torch.nn.functional as F
from timing import OURS, Result, medians, repeat
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPES = [(4, 32, 4096, 128), (4, 32, 4096, 64), (16, 16, 1024, 128), (16, 12, 1024, 64)]


def _ours(q: pel.Tensor, k: pel.Tensor, v: pel.Tensor) -> pel.Tensor:
    return pel.nn.attention(q, k, v, causal=True)


def _our_gradients(q: pel.Tensor, k: pel.Tensor, v: pel.Tensor, slope: pel.Tensor) -> Any:
    return pel.grad(lambda q, k, v: pel.sum(_ours(q, k, v) * slope), argnums=(0, 1, 2))(q, k, v)


def _measure(shape: tuple[int, ...], drawn: bool) -> Result:
    *inputs, slope = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    our_inputs = [pel.asarray(x, device="cuda") for x in (*inputs, slope)]
    forward, both = pel.jit(_ours), pel.jit(_our_gradients)
    q, k, v = (x.requires_grad_() for x in inputs)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        output = F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def theirs() -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(output, inputs, slope, retain_graph=True)

    for got, want in zip(both(*our_inputs), theirs(), strict=True):
        error = ((torch.from_dlpack(got).float() - want.float()).norm() / want.float().norm()).item()
        if not error < 1e-2:
            raise SystemExit(f"attention_backward: the relative error is {error:.2g}")
    contenders = {
        OURS: repeat(lambda: both(*our_inputs), pel.eval),
        "forward": repeat(lambda: forward(*our_inputs[:3]), pel.eval),
        "cuDNN": repeat(theirs, lambda _: torch.cuda.synchronize()),
    }
    seconds = medians(contenders, rounds=9, sample=0.01, pause=0)
    seconds[OURS] -= seconds.pop("forward")
    batch, heads, length, size = shape
    work = 5 * batch * heads * length * length * size / 1e12
    return Result("attention_backward", "x".join(map(str, shape)), seconds, work, "TFLOP/s", drawn)


def run(seed: int) -> Iterator[Result]:
    rng = random.Random(f"{seed} attention_backward")
    for shape in SHAPES:
        yield _measure(shape, drawn=False)
    for size in (64, 128):
        yield _measure((rng.randint(2, 8), rng.randint(8, 32), rng.randint(1024, 6000), size), drawn=True)
