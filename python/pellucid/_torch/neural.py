"""ATen's products, norms, convolutions and losses. Each stays whole, so that the compiler recognises it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import pellucid as pel
from pellucid._core import Tensor
from pellucid._torch.lowering import Call, cast, lowers, pull_back, same, typical, wide
from pellucid._torch.sizes import Unsupported

Ints = Sequence[int]
Maybe: TypeAlias = Tensor | None
Results = tuple[Maybe, ...]

_MANY = 1024


def _linear(call: Call, a: Tensor, b: Tensor, bias: Maybe) -> Tensor:
    """A GPU writes 16-bit rows of odd length so slowly that it is better to write longer ones, and copy from those."""
    count = b.shape[1]
    is_odd = isinstance(count, int) and count % 2 == 1 and count > _MANY
    # With few rows, copying the weight would cost more than it saves.
    if not (is_odd and call.device != "CPU" and wide(a) is not a and typical(call.node.meta["val"].shape[0]) >= _MANY):
        return a @ b if bias is None else pel.nn.linear(a, b.T, bias)
    extra = (0, -count % 8)
    weight = pel.pad(b.T, [extra, (0, 0)])
    return pel.nn.linear(a, weight, None if bias is None else pel.pad(bias, [extra]))[:, :count]


@lowers("mm bmm mv dot")
def _matmul(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return _linear(call, a, b, None) if a.ndim == b.ndim == 2 else a @ b


@lowers("addmm baddbmm addmv")
def _add_product(call: Call, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if pel.isdtype(call.dtype, "integral"):
        beta, alpha = int(beta), int(alpha)
    if beta == 1 and alpha == 1:
        is_linear = b.ndim == 2 and bias.ndim == 1 and same(bias.shape[0], b.shape[1])
        return _linear(call, a, b, bias) if is_linear else a @ b + bias
    return (a @ b) * alpha + (bias * beta if beta != 0 else 0)


def _norm(x: Tensor, p: float) -> Tensor:
    """Along the last axis."""
    if p in (0, math.inf):
        return pel.sum(cast(x != 0, x.dtype), -1) if p == 0 else pel.max(pel.abs(x), -1)
    return pel.sqrt(pel.sum(x * x, -1)) if p == 2 else pel.sum(pel.abs(x) ** p, -1) ** (1 / p)


@lowers("_cdist_forward")
def _distances(call: Call, a: Tensor, b: Tensor, p: float, _mode: int | None) -> Tensor:
    return call.full(0) if same(a.shape[-1], 0) else _norm(wide(a)[..., None, :] - wide(b)[..., None, :, :], p)


@lowers("_pdist_forward")
def _distances_of_pairs(call: Call, x: Tensor, p: float = 2) -> Tensor:
    """Of each row from every later one."""
    rows, pairs = pel.arange(x.shape[0], device=call.device), pel.arange(call.shape[0], device=call.device)
    starts = rows * (2 * x.shape[0] - rows - 1) // 2
    first = pel.searchsorted(starts, pairs, side="right") - 1
    return _distances(call, x[first][:, None], x[pairs - starts[first] + first + 1][:, None], p, None).reshape(-1)


@lowers("_softmax")
def _softmax(call: Call, x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    return pel.nn.softmax(cast(x, call.dtype), dim)


@lowers("_softmax_backward_data")
def _softmax_backward(_call: Call, seed: Tensor, y: Tensor, dim: int, _dtype: Any) -> Tensor:
    return wide(y) * (wide(seed) - pel.sum(wide(seed) * wide(y), dim, keepdims=True))


@lowers("native_dropout")
def _dropout(call: Call, x: Tensor, p: float, train: bool | None) -> Results:
    if train is False:
        return x, pel.ones_like(x, pel.bool)
    keep = pel.random.uniform(call.shape, pel.float32, call.device, call.scope.random_state) >= p
    return x * keep * (1 / (1 - p) if p < 1 else 0.0), keep


def _last(count: int) -> list[int]:
    return list(range(-count, 0))


def _moments(x: Tensor, axes: Ints) -> tuple[Tensor, Tensor]:
    mean = pel.mean(wide(x), axes, keepdims=True)
    centred = wide(x) - mean
    return mean, pel.mean(centred * centred, axes, keepdims=True)


def _over_last_axes(norm: Callable[[Tensor], Tensor], x: Tensor, count: int, weight: Maybe) -> Tensor:
    """Without a weight to say otherwise, Pellucid's norms take the last axis alone."""
    return norm(x) if weight is not None or count == 1 else norm(x.reshape(*x.shape[:-count], -1)).reshape(x.shape)


@lowers("native_layer_norm")
def _layer_norm(_call: Call, x: Tensor, shape: Ints, weight: Maybe, bias: Maybe, eps: float) -> Results:
    mean, variance = _moments(x, _last(len(shape)))
    norm = functools.partial(pel.nn.layer_norm, weight=weight, bias=bias, eps=eps)
    return _over_last_axes(norm, x, len(shape), bias if weight is None else weight), mean, pel.rsqrt(variance + eps)


@lowers("_fused_rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: Ints, weight: Maybe, eps: float | None) -> Results:
    eps = pel.finfo(wide(x)).eps if eps is None else eps
    rstd = pel.rsqrt(pel.mean(wide(x) * wide(x), _last(len(shape)), keepdims=True) + eps)
    return _over_last_axes(functools.partial(pel.nn.rms_norm, weight=weight, eps=eps), x, len(shape), weight), rstd


@lowers("native_layer_norm_backward")
def _layer_norm_backward(
    _call: Call, seed: Tensor, x: Tensor, shape: Ints, mean: Tensor, rstd: Tensor, weight: Maybe, *_rest: Any
) -> Results:
    inner, outer = _last(len(shape)), list(range(x.ndim - len(shape)))
    seed, unit = wide(seed), (wide(x) - mean) * rstd
    scaled = seed if weight is None else seed * wide(weight)
    through = pel.mean(scaled, inner, keepdims=True) + unit * pel.mean(scaled * unit, inner, keepdims=True)
    return (scaled - through) * rstd, pel.sum(seed * unit, outer), pel.sum(seed, outer)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return wide(values).reshape(-1, *[1] * (x.ndim - 2))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


@lowers("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    _call: Call, x: Tensor, weight: Maybe, bias: Maybe, mean: Tensor, variance: Tensor, _momentum: float, eps: float
) -> tuple[Tensor, ...]:
    """One factor and one term for each channel, as in eager, keep the epilogue of a convolution short."""
    rstd = pel.rsqrt(wide(variance) + eps)
    scale = rstd if weight is None else rstd * wide(weight)
    shift = (0 if bias is None else wide(bias)) - wide(mean) * scale
    return wide(x) * _per_channel(scale, x) + _per_channel(shift, x), mean, rstd


def _batch_norm_with(
    x: Tensor, weight: Maybe, bias: Maybe, mean: Tensor, variance: Tensor, eps: float
) -> tuple[Tensor, ...]:
    return pel.nn.batch_norm(x, mean, variance, weight, bias, eps=eps), mean, pel.rsqrt(wide(variance) + eps)


@lowers("_native_batch_norm_legit_functional")
def _batch_norm(
    call: Call,
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    running = (running_mean, running_variance)
    if not training:
        return *_frozen_batch_norm(call, x, weight, bias, *running, momentum, eps), *running
    mean, variance = (moment.reshape(-1) for moment in _moments(x, _all_but_channels(x)))
    count = x.size // x.shape[1]
    seen = (mean, variance * (count / (count - 1)))
    tracked = (wide(old) * (1 - momentum) + new * momentum for old, new in zip(running, seen, strict=True))
    return *_batch_norm_with(x, weight, bias, mean, variance, eps), *tracked


@lowers("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(
    _call: Call, x: Tensor, weight: Maybe, bias: Maybe, _training: bool, _momentum: float, eps: float
) -> Results:
    mean, variance = (moment.reshape(-1) for moment in _moments(x, _all_but_channels(x)))
    return _batch_norm_with(x, weight, bias, mean, variance, eps)


@lowers("native_batch_norm_backward")
def _batch_norm_backward(
    _call: Call,
    seed: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    rstd: Tensor,
    training: bool,
    eps: float,
    _wanted: Any,
) -> Results:
    if not training:
        mean, rstd = running_mean, pel.rsqrt(wide(running_variance) + eps)
    seed, unit = wide(seed), (wide(x) - _per_channel(mean, x)) * _per_channel(rstd, x)
    of_weight, of_bias = pel.sum(seed * unit, _all_but_channels(x)), pel.sum(seed, _all_but_channels(x))
    if training:
        count = x.size // x.shape[1]
        seed = seed - _per_channel(of_bias / count, x) - unit * _per_channel(of_weight / count, x)
    return seed * _per_channel(rstd if weight is None else rstd * wide(weight), x), of_weight, of_bias


@lowers("native_group_norm")
def _group_norm(
    _call: Call, x: Tensor, weight: Maybe, bias: Maybe, batch: Any, _c: Any, _area: Any, groups: int, eps: float
) -> Results:
    mean, variance = _moments(x.reshape(batch, groups, -1), [-1])
    return pel.nn.group_norm(x, groups, weight, bias, eps), mean[..., 0], pel.rsqrt(variance + eps)[..., 0]


def _each_axis(given: Ints | int, axes: int) -> list[int]:
    items = [given] if isinstance(given, int) else list(given)
    return items * axes if len(items) == 1 else items


def _convolution_3d(x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> Tensor:
    """The planes of each window are more channels of a convolution along two axes."""
    outputs, channels, planes, *area = weight.shape
    count = (x.shape[2] + 2 * padding[0] - dilation[0] * (planes - 1) - 1) // stride[0] + 1
    taps = _window_elements([count], pel.moveaxis(x, 2, -1), [planes], stride[:1], padding[:1], dilation[:1], 0)
    flat = pel.moveaxis(pel.stack(taps, 2), -1, 1).reshape(x.shape[0] * count, x.shape[1] * planes, *x.shape[3:])
    kernel = weight.reshape(outputs, channels * planes, *area)
    y = pel.nn.conv2d(flat, kernel, None, stride[1:], padding[1:], dilation[1:], groups)
    return pel.moveaxis(y.reshape(x.shape[0], count, *y.shape[1:]), 1, 2)


def _transposed_3d(
    x: Tensor, weight: Tensor, stride: Ints, padding: Ints, dilation: Ints, extra: Ints, groups: int
) -> Tensor:
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, extra, strict=True)
    volume = [(n - 1) * step - 2 * pad + gap * (size - 1) + more + 1 for n, size, step, pad, gap, more in axes]
    result = pel.zeros((x.shape[0], weight.shape[1] * groups, *volume), x.dtype, x.device)
    corner = tuple(slice(extent) for extent in x.shape)
    return pull_back(lambda y: _convolution_3d(y, weight, stride, padding, dilation, groups)[corner], [result], x)[0]


@lowers("convolution")
def _convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    if x.ndim == 5:
        stride, padding, dilation, extra = (_each_axis(n, 3) for n in (stride, padding, dilation, output_padding))
        if transposed:
            y = _transposed_3d(x, weight, stride, padding, dilation, extra, groups)
        else:
            y = _convolution_3d(x, weight, stride, padding, dilation, groups)
        return y if bias is None else wide(y) + _per_channel(bias, y)
    if not transposed:
        return (pel.nn.conv1d if x.ndim == 3 else pel.nn.conv2d)(x, weight, bias, stride, padding, dilation, groups)
    if x.ndim == 4:
        return pel.nn.conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups, dilation)
    flat = ([*stride, 1], [*padding, 0], [*dilation, 1], True, [*output_padding, 0])
    return _convolution(call, x[..., None], weight[..., None], bias, *flat, groups)[..., 0]


@lowers("convolution_backward")
def _convolution_backward(call: Call, seed: Tensor, x: Tensor, weight: Tensor, _bias: Any, *rest: Any) -> Results:
    gradients = pull_back(lambda x, weight: _convolution(call, x, weight, None, *rest[:-1]), [x, weight], seed)
    return *gradients, pel.sum(seed, _all_but_channels(seed))


def _window_elements(
    shape: Sequence[Any], x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, fill: Any
) -> list[Tensor]:
    """For each place in the kernel, in row-major order, that element of every window. `shape` ends in their counts."""
    counts = shape[-len(kernel) :]
    reach = [(count - 1) * step + 1 for count, step in zip(counts, stride, strict=True)]
    widths = [(before, before + step) for before, step in zip(padding, stride, strict=True)]
    padded = pel.pad(x, [(0, 0)] * (x.ndim - len(kernel)) + widths, fill)
    firsts = itertools.product(*(range(0, size * gap, gap) for size, gap in zip(kernel, dilation, strict=True)))
    spans = ([slice(a, a + n, step) for a, n, step in zip(first, reach, stride, strict=True)] for first in firsts)
    return [padded[(..., *span)] for span in spans]


def _max_pool(axes: int) -> Callable[..., Results]:
    def pool(
        call: Call,
        x: Tensor,
        kernel: Ints,
        stride: Ints = (),
        padding: Ints = (0,),
        dilation: Ints = (1,),
        ceil_mode: bool = False,
    ) -> Results:
        kernel, stride, padding, dilation = (_each_axis(n, axes) for n in (kernel, stride or kernel, padding, dilation))
        if axes == 2 and not call.uses(1):
            return pel.nn.max_pool2d(x, kernel, stride, padding, dilation, ceil_mode), None
        area = x.shape[-axes:]
        numbers = pel.arange(math.prod(area), device=call.device).reshape(area)
        values = _window_elements(call.shape, x, kernel, stride, padding, dilation, 0)
        places = _window_elements(call.shape, numbers, kernel, stride, padding, dilation, -1)
        best, place = values[0], pel.broadcast_to(places[0], call.shape)
        for value, at in zip(values[1:], places[1:], strict=True):
            better = (at >= 0) & ((place < 0) | (value > best) | pel.isnan(value))
            best, place = pel.where(better, value, best), pel.where(better, at, place)
        return best, place

    return pool


lowers("max_pool2d_with_indices")(_max_pool(2))
lowers("max_pool3d_with_indices")(_max_pool(3))


@lowers("max_pool2d_with_indices_backward")
def _max_pool_backward(_call: Call, seed: Tensor, x: Tensor, kernel: Ints, stride: Ints, *rest: Any) -> Tensor:
    return pull_back(lambda x: pel.nn.max_pool2d(x, kernel, stride or kernel, *rest[:-1]), [x], seed)[0]


def _averages(
    axes: int,
    shape: Sequence[Any],
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if not pel.isdtype(x.dtype, "real floating"):
        raise Unsupported("it averages integers")
    if axes == 2 and divisor_override is None:
        return pel.nn.avg_pool2d(x, kernel, stride or kernel, padding, ceil_mode, count_include_pad)
    kernel, stride, padding = (_each_axis(each, axes) for each in (kernel, stride or kernel, padding))

    def totals(each: Tensor, margin: Ints) -> Tensor:
        return functools.reduce(pel.add, _window_elements(shape, each, kernel, stride, margin, [1] * axes, 0))

    counted = pel.pad(pel.ones(x.shape[-axes:], device=x.device), [(n, n) for n in padding], int(count_include_pad))
    return cast(totals(wide(x), padding) / (divisor_override or totals(counted, [0] * axes)), x.dtype)


def _lower_averages(axes: int) -> None:
    @lowers(f"avg_pool{axes}d")
    def pool(call: Call, x: Tensor, *window: Any) -> Tensor:
        return _averages(axes, call.shape, x, *window)

    @lowers(f"avg_pool{axes}d_backward")
    def backward(_call: Call, seed: Tensor, x: Tensor, *window: Any) -> Tensor:
        return pull_back(lambda x: _averages(axes, seed.shape, x, *window), [x], seed)[0]


_lower_averages(2)
_lower_averages(3)


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_avg_pool(call: Call, x: Tensor, counts: Sequence[Any]) -> Tensor:
    x = wide(x)
    for axis, count in zip(_last(len(counts)), counts, strict=True):
        x, extent = pel.moveaxis(x, axis, -1), x.shape[axis]
        if same(extent % count, 0):
            x = pel.mean(x.reshape(*x.shape[:-1], count, extent // count), -1)
        else:
            window = pel.arange(count, device=call.device)[:, None]
            first, end = window * extent // count, ((window + 1) * extent + count - 1) // count
            places = first + pel.arange((extent + count - 1) // count + 1)
            x = pel.sum(pel.where(places < end, x[..., pel.minimum(places, extent - 1)], 0), -1) / (end - first)[:, 0]
        x = pel.moveaxis(x, -1, axis)
    return x


@lowers("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def _adaptive_avg_pool_backward(call: Call, seed: Tensor, x: Tensor) -> Tensor:
    axes = 3 if "3d" in str(call.node.target) else 2
    return pull_back(lambda x: _adaptive_avg_pool(call, x, seed.shape[-axes:]), [x], seed)[0]
