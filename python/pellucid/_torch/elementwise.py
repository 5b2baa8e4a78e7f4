"""ATen's elementwise operators and reductions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

import pellucid as pel
from pellucid._core import Tensor
from pellucid._torch.lowering import DTYPES, Call, cast, lowers, wide

Dims = int | Sequence[int] | None


def _is_float(x: Tensor) -> bool:
    return pel.isdtype(x.dtype, "real floating")


def _scaled(x: Any, alpha: Any) -> Any:
    return x if (alpha == 1) is True else x * alpha


def _fmod(a: Tensor, b: Any) -> Tensor:
    if _is_float(a):
        return pel.copysign(pel.abs(a) % pel.abs(b), a)
    rest = a % b
    return pel.where((rest != 0) & ((a < 0) != pel.less(b, 0)), rest - b, rest)


def _divide(a: Tensor, b: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "trunc":
        return pel.trunc(wide(a) / wide(b)) if _is_float(a) else (a - _fmod(a, b)) // b
    return pel.floor_divide(a, b) if rounding_mode else pel.divide(a, b)


def _round(x: Tensor, decimals: int = 0) -> Tensor:
    return pel.round(wide(x) * 10.0**decimals) / 10.0**decimals if decimals else pel.round(x)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return pel.where(x > 0, x * scale, pel.expm1(x * input_scale) * (alpha * scale))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return pel.where(x * beta > threshold, x, pel.nn.softplus(x * beta) / beta)


def _gelu_backward(seed: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    square = x * x
    if approximate == "none":
        return seed * (0.5 + 0.5 * pel.erf(x * math.sqrt(0.5)) + x * pel.exp(square * -0.5) / math.sqrt(2 * math.pi))
    slope = math.sqrt(2 / math.pi)
    tanh = pel.tanh(x * (slope + square * (slope * 0.044715)))
    return seed * 0.5 * (1 + tanh + x * (1 - tanh * tanh) * (slope + square * (3 * slope * 0.044715)))


def _silu_backward(seed: Tensor, x: Tensor) -> Tensor:
    gate = pel.nn.sigmoid(x)
    return seed * gate * (1 + x * (1 - gate))


_SAME_NAME = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp exp2 expm1 floor hypot log log10 log1p
    log2 logaddexp maximum minimum nextafter reciprocal rsqrt sin sinh sqrt tan tanh trunc""".split()

# Their operands take the type of the result.
_PROMOTING: dict[str, Callable[..., Tensor]] = {name: getattr(pel, name) for name in _SAME_NAME} | {
    "add.Tensor add.Scalar": lambda a, b, alpha=1: pel.add(a, _scaled(b, alpha)),
    "sub.Tensor sub.Scalar": lambda a, b, alpha=1: pel.subtract(a, _scaled(b, alpha)),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha=1: pel.subtract(b, _scaled(a, alpha)),
    "mul.Tensor mul.Scalar": pel.multiply,
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _divide,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": pel.remainder,
    "fmod.Tensor fmod.Scalar": _fmod,
    "pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar": pel.pow,
    "copysign.Tensor copysign.Scalar": pel.copysign,
    "neg": pel.negative,
    "sign": lambda x: pel.where(pel.isnan(x), 0, pel.sign(x)),
    "round round.decimals": _round,
    "clamp clamp.Tensor": pel.clip,
    "hardtanh": lambda x, min_val=-1, max_val=1: pel.clip(x, min_val, max_val),
    "bitwise_not": pel.bitwise_invert,
    "bitwise_and.Tensor bitwise_and.Scalar": pel.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar": pel.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar": pel.bitwise_xor,
    "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar": (
        pel.bitwise_left_shift
    ),
    "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar": (
        pel.bitwise_right_shift
    ),
    "relu": pel.nn.relu,
    "sigmoid": pel.nn.sigmoid,
    "silu": pel.nn.silu,
    "gelu": pel.nn.gelu,
    "leaky_relu": pel.nn.leaky_relu,
    "elu": _elu,
    "softplus": _softplus,
    "gelu_backward": _gelu_backward,
    "silu_backward": _silu_backward,
    "sigmoid_backward": lambda seed, y: seed * y * (1 - y),
    "tanh_backward": lambda seed, y: seed * (1 - y * y),
    "threshold_backward": lambda seed, x, threshold: pel.where(x <= threshold, 0, seed),
}

_COMPARISONS = {
    "eq": pel.equal,
    "ne": pel.not_equal,
    "lt": pel.less,
    "le": pel.less_equal,
    "gt": pel.greater,
    "ge": pel.greater_equal,
}


def _promoting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda call, *args, **kwargs: function(*(cast(x, call.dtype) for x in args), **kwargs)


def _comparing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def compare(call: Call, a: Tensor, b: Any) -> Tensor:
        if isinstance(b, Tensor) and a.dtype is not b.dtype:
            examples = fx.node.map_arg(call.node.args, lambda node: node.meta["val"])
            dtype = DTYPES[torch.result_type(*(x if isinstance(x, torch.Tensor) else 0.0 for x in examples))]
            a, b = cast(a, dtype), cast(b, dtype)
        return function(a, b)

    return compare


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _call, *args: function(*args)


for _names, _function in _PROMOTING.items():
    lowers(_names)(_promoting(_function))
for _name, _function in _COMPARISONS.items():
    lowers(f"{_name}.Tensor {_name}.Scalar")(_comparing(_function))
for _name in "isinf isnan signbit logical_and logical_not logical_or logical_xor".split():
    lowers(_name)(_plain(getattr(pel, _name)))


@lowers("where.self")
def _where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return pel.where(condition, cast(a, call.dtype), cast(b, call.dtype))


@lowers("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return pel.where(mask, pel.full((), value, call.dtype, call.device), x)


def _axes(x: Tensor, dim: Dims) -> Dims:
    """ATen's empty list means every axis, and it lets a tensor without axes be reduced along axis 0."""
    return None if x.ndim == 0 or (isinstance(dim, Sequence) and len(dim) == 0) else dim


def _reducing(function: Callable[..., Tensor], converts: bool) -> Callable[..., Tensor]:
    def reduce(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        return function(cast(x, call.dtype) if converts else x, _axes(x, dim), keepdims=keepdim)

    return reduce


for _names, _function in {"sum sum.dim_IntList": pel.sum, "mean mean.dim": pel.mean}.items():
    lowers(_names)(_reducing(_function, converts=True))
lowers("prod prod.dim_int")(_reducing(pel.prod, converts=True))
for _names, _function in {
    "amax max": pel.max,
    "amin min": pel.min,
    "any any.dim any.dims": pel.any,
    "all all.dim all.dims": pel.all,
    "argmax": pel.argmax,
    "argmin": pel.argmin,
}.items():
    lowers(_names)(_reducing(_function, converts=False))


@lowers("max.dim")
def _max_along(_call: Call, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return pel.max(x, _axes(x, dim), keepdims=keepdim), pel.argmax(x, _axes(x, dim), keepdims=keepdim)


@lowers("min.dim")
def _min_along(_call: Call, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return pel.min(x, _axes(x, dim), keepdims=keepdim), pel.argmin(x, _axes(x, dim), keepdims=keepdim)


@lowers("var.correction")
def _var(_call: Call, x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return pel.var(x, _axes(x, dim), correction=1 if correction is None else correction, keepdims=keepdim)


@lowers("var_mean.correction")
def _var_mean(
    call: Call, x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _var(call, x, dim, correction, keepdim), pel.mean(x, _axes(x, dim), keepdims=keepdim)


@lowers("cumsum")
def _cumsum(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return pel.cumulative_sum(cast(x, call.dtype), dim) if x.ndim else x


@lowers("cumprod")
def _cumprod(call: Call, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    return pel.cumulative_prod(cast(x, call.dtype), dim) if x.ndim else x


@lowers("sort sort.stable")
def _sort(_call: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, Tensor]:
    return pel.sort(x, dim, descending=descending), pel.argsort(x, dim, descending=descending)


@lowers("topk")
def _topk(_call: Call, x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return pel.topk(x, k, dim, largest)
