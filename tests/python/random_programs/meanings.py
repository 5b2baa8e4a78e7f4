"""What each function means, on float64 and integer arrays of NumPy, and on float64 tensors of PyTorch for gradients.

A name that is not here is the library's function of that name.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from random_programs.program import FLOATS, numpy_type


def astype(x: np.ndarray, dtype: str) -> np.ndarray:
    if x.dtype.kind != "f" or dtype in FLOATS or dtype == "bool":
        return x.astype(numpy_type(dtype))
    limits = np.iinfo(dtype)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(dtype)
    return np.where(x >= limits.max, np.array(limits.max, dtype), np.where(x <= limits.min, limits.min, inside))


def argsort(x: np.ndarray, axis: int = -1, descending: bool = False) -> np.ndarray:
    if not descending:
        return np.argsort(x, axis, stable=True)
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, stable=True), axis)


def topk(x: np.ndarray, k: int, axis: int, largest: bool) -> tuple[np.ndarray, np.ndarray]:
    positions = np.take(argsort(x, axis, largest), np.arange(k), axis)
    return np.take_along_axis(x, positions, axis), positions


def put(x: np.ndarray, index: Any, value: Any) -> np.ndarray:
    x = x.copy()
    x[index] = value
    return x


def attention(q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False, scale: float | None = None) -> Any:
    """PyTorch's, with the queries last."""
    bias = torch.zeros(q.shape[-2], k.shape[-2], dtype=q.dtype)
    if causal:
        bias = bias.masked_fill(torch.ones_like(bias).triu(k.shape[-2] - q.shape[-2] + 1) > 0, -math.inf)
    if mask is not None:
        bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
    grouped = q.ndim > 2 and q.shape[-3] != k.shape[-3]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=grouped)


def cumulative(function: Callable[..., Any], first: float) -> Callable[..., Any]:
    def scan(x: Any, axis: int, include_initial: bool = False) -> Any:
        start = x.new_full(x.sum(axis, keepdim=True).shape, first)
        return torch.cat([start, function(x, axis)], axis) if include_initial else function(x, axis)

    return scan


def reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    """One of PyTorch's reductions over the last axis, with NumPy's arguments."""

    def reduce(x: Any, axis: Any = None, keepdims: bool = False, **options: Any) -> Any:
        axes = [int(each) % x.ndim for each in (range(x.ndim) if axis is None else np.atleast_1d(axis))]
        kept = [each for each in range(x.ndim) if each not in axes]
        rows = x.permute(kept + axes).reshape([x.shape[i] for i in kept] + [math.prod(x.shape[i] for i in axes)])
        result = function(rows, -1, **options)
        return result.reshape([1 if i in axes else x.shape[i] for i in range(x.ndim)]) if keepdims else result

    return reduce


def tensordot(x: np.ndarray, y: np.ndarray, axes: int) -> np.ndarray:
    """NumPy's own leaves out a factor that is a single zero, even beside an infinity."""
    return np.einsum(x, list(range(x.ndim)), y, [x.ndim - axes + axis for axis in range(y.ndim)])


NUMPY: dict[str, Callable[..., Any]] = {
    "argsort": argsort,
    "astype": astype,
    "fma": lambda x, y, z: x * y + z,
    "get": lambda x, index: x[index],
    "pad": lambda x, widths, value: np.pad(x, widths, constant_values=value),
    "put": put,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sort": lambda x, axis=-1, descending=False: np.take_along_axis(x, argsort(x, axis, descending), axis),
    "tensordot": tensordot,
    "topk": topk,
}

# PyTorch gives the values of these too.
LAYERS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(F, name)
        for name in """avg_pool2d batch_norm binary_cross_entropy_with_logits conv1d conv2d conv_transpose2d elu gelu
        group_norm huber_loss l1_loss leaky_relu linear log_softmax max_pool2d mse_loss relu sigmoid silu
        softmax""".split()
    },
    "attention": attention,
    "cross_entropy": lambda x, y, **options: F.cross_entropy(x, y if y.is_floating_point() else y.long(), **options),
    "embedding": lambda ids, table: F.embedding(ids.long(), table),
    "erf": torch.erf,
    "layer_norm": lambda x, *parameters: F.layer_norm(x, x.shape[-1:], *parameters),
    "logsumexp": reduction(torch.logsumexp),
    "rms_norm": lambda x, weight=None: F.rms_norm(x, x.shape[-1:], weight, 1e-5),
    "softplus": lambda x: F.softplus(x, threshold=40),
}

TORCH: dict[str, Callable[..., Any]] = {
    **LAYERS,
    **{name: reduction(getattr(torch, name)) for name in "sum mean prod var std".split()},
    "astype": lambda x, dtype: x,
    "bitcast": lambda x, dtype: x.detach(),
    "clip": lambda x, low, high: torch.where(x < low, low, torch.where(x > high, high, x)),
    "cumulative_prod": cumulative(torch.cumprod, 1),
    "cumulative_sum": cumulative(torch.cumsum, 0),
    "diff": lambda x, axis, n: torch.diff(x, n, axis),
    "floor_divide": lambda x, y: (x // y).detach(),
    "fma": NUMPY["fma"],
    "imag": torch.zeros_like,
    "max": reduction(torch.amax),
    "min": reduction(torch.amin),
    "nextafter": lambda x, y: x + 0 * y,
    "sort": lambda x, axis=-1, descending=False: torch.sort(x, dim=axis, descending=descending, stable=True).values,
    "stop_gradient": torch.detach,
    "tensordot": lambda x, y, axes: torch.tensordot(x, y, axes),
    "vecdot": lambda x, y: (x * y).sum(-1),
}

# These only move elements, so NumPy can say where each comes from.
MOVEMENTS = set(
    """broadcast_arrays broadcast_to concat expand_dims flip get matrix_transpose meshgrid moveaxis pad permute_dims put
    repeat reshape roll split squeeze stack swapaxes take take_along_axis tile tril triu unstack where""".split()
)

# These make floats of integers.
REAL = set(
    """acos acosh asin asinh atan atan2 atanh copysign cos cosh divide erf exp exp2 expm1 hypot log log10 log1p log2
    logaddexp mean reciprocal rsqrt sin sinh sqrt std tan tanh var""".split()
)
