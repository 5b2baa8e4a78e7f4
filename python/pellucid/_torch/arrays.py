"""ATen's operators that make tensors, move their elements, and index them."""

import copy
from collections.abc import Sequence
from typing import Any

import pellucid as pel
from pellucid import _core
from pellucid._core import Tensor
from pellucid._torch.lowering import VIEWS, Call, cast, lowers, pull_back, same, stride_order, wide
from pellucid._torch.sizes import Unsupported, symbols_in

Sizes = Sequence[Any]
Indices = Sequence[Tensor | None]

_ALL = slice(None)
_SUM, _MEAN = range(2)  # Of a bag of embeddings.


@lowers("empty.memory_format empty_strided empty_permuted empty_like new_empty new_empty_strided")
@lowers("zeros zeros_like new_zeros")
def _zeros(call: Call, *_args: Any, **_options: Any) -> Tensor:
    return call.full(0)


@lowers("ones ones_like new_ones")
def _ones(call: Call, *_args: Any, **_options: Any) -> Tensor:
    return call.full(1)


@lowers("full full_like new_full scalar_tensor fill.Scalar")
def _full(call: Call, *args: Any, **_options: Any) -> Tensor:
    return call.full(args[-1])


@lowers("arange.start_step")
def _arange(call: Call, start: Any, _end: Any, step: Any = 1, **_options: Any) -> Tensor:
    counts = pel.arange(call.shape[0], device=call.device)
    if isinstance(start, float) or isinstance(step, float):
        counts = counts.astype(pel.float64)
    return counts * step + start


@lowers("prims::iota")
def _iota(call: Call, length: Any, start: Any, step: Any, **_options: Any) -> Tensor:
    return _arange(call, start, length, step)


@lowers("rand rand_like")
def _rand(call: Call, *_args: Any, **_options: Any) -> Tensor:
    return pel.random.uniform(call.shape, call.dtype, call.device, call.scope.random_state)


@lowers("randn randn_like")
def _randn(call: Call, *_args: Any, **_options: Any) -> Tensor:
    return pel.random.normal(call.shape, call.dtype, call.device, call.scope.random_state)


@lowers("randperm")
def _randperm(call: Call, _count: Any, **_options: Any) -> Tensor:
    return pel.argsort(pel.random.uniform(call.shape, pel.float64, call.device, call.scope.random_state))


@lowers("clone lift_fresh_copy _to_copy prims::convert_element_type")
@lowers("alias detach", view=True)
def _identity(_call: Call, x: Tensor, *_args: Any, **_options: Any) -> Tensor:
    return x


@lowers("view _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze", view=True)
def _reshape(call: Call, x: Tensor, *_args: Any) -> Tensor:
    return x.reshape(call.shape)


@lowers("view.dtype", view=True)
def _bitcast(call: Call, x: Tensor, _dtype: Any) -> Tensor:
    return pel.bitcast(x, call.dtype)


@lowers("expand", view=True)
def _expand(call: Call, x: Tensor, _size: Sizes, implicit: bool = False) -> Tensor:
    return pel.broadcast_to(x, call.shape)


@lowers("copy")
def _copy(call: Call, _x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return pel.broadcast_to(source, call.shape)


@lowers("permute", view=True)
def _permute(_call: Call, x: Tensor, dims: list[int]) -> Tensor:
    return pel.permute_dims(x, dims)


def _along(x: Tensor, dim: int, item: Any) -> tuple[Any, ...]:
    return (_ALL,) * (dim % x.ndim) + (item,)


def _span(x: Tensor, dim: int, start: Any, count: Any, step: int) -> tuple[Any, ...]:
    """The index of `count` elements. PyTorch has clamped the end already, by working out the count."""
    if start is None or same(count, 0):
        start = 0
    elif (start < 0) is True:
        start = _core._greater_size(start + x.shape[dim], 0)
    return _along(x, dim, slice(start, 0 if same(count, 0) else start + (count - 1) * step + 1, step))


@lowers("slice.Tensor", view=True)
def _slice(call: Call, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return x if same(call.shape[dim], x.shape[dim]) else x[_span(x, dim, start, call.shape[dim], step)]


@lowers("select.int", view=True)
def _select(_call: Call, x: Tensor, dim: int, index: Any) -> Tensor:
    return x[_along(x, dim, index)]


@lowers("diagonal", view=True)
def _diagonal(call: Call, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    rows = pel.moveaxis(x, (dim1, dim2), (-2, -1))
    height, width = rows.shape[-2:]
    line = rows.reshape(*rows.shape[:-2], height * width)
    return line[_span(line, -1, offset if offset >= 0 else -offset * width, call.shape[-1], width + 1)]


@lowers("unfold", view=True)
def _unfold(call: Call, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if x.ndim == 0:
        return x[None][:size]
    dim %= x.ndim
    windows = pel.arange(call.shape[dim], device=call.device)[:, None] * step + pel.arange(size)
    return pel.moveaxis(x[_along(x, dim, windows)], dim + 1, -1)


@lowers("as_strided", view=True)
def _as_strided(call: Call, x: Tensor, size: Sizes, stride: Sizes, storage_offset: Any = None) -> Tensor:
    """It reads memory, so the operand must be a dense tensor that holds every element which it reaches."""
    source, example = call.node.args[0], call.node.args[0].meta["val"]
    order = stride_order(example) or list(range(x.ndim))
    if symbols_in(example) or not all(isinstance(each, int) for each in (*size, *stride, storage_offset or 0)):
        raise Unsupported("its strides depend on a dynamic size")
    # An offset counts from the start of the memory, where only a new tensor is known to start.
    known = storage_offset is None or not (source.op != "call_function" or source.target in VIEWS)
    last = (storage_offset or 0) + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
    if not known or example.storage_offset() != 0 or not example.permute(order).is_contiguous() or last >= x.size:
        raise Unsupported("it may read memory outside its operand")
    places = sum((call.positions(size, axis) * step for axis, step in enumerate(stride)), storage_offset or 0)
    return pel.permute_dims(x, order).reshape(-1)[places]


def _written(x: Tensor, index: Any, value: Any) -> Tensor:
    result = copy.copy(x)
    result[index] = cast(value, x.dtype)
    return result


@lowers("slice_scatter")
def _slice_scatter(
    _call: Call, x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    return _written(x, _span(x, dim, start, source.shape[dim], step), source)


@lowers("select_scatter")
def _select_scatter(_call: Call, x: Tensor, source: Tensor, dim: int, index: Any) -> Tensor:
    return _written(x, _along(x, dim, index), source)


@lowers("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    if same(source.size, 0):
        return x
    rows = pel.moveaxis(x, (dim1, dim2), (-2, -1))
    row, column = (call.positions(rows.shape[-2:], axis) for axis in (0, 1))
    along = pel.minimum(pel.minimum(row, column), source.shape[-1] - 1)
    return pel.moveaxis(
        pel.where(column - row == offset, cast(source, x.dtype)[..., along], rows), (-2, -1), (dim1, dim2)
    )


@lowers("slice_backward")
def _slice_backward(call: Call, seed: Tensor, _sizes: Sizes, dim: int, start: Any, _end: Any, step: int) -> Tensor:
    return pull_back(lambda x: x[_span(x, dim, start, seed.shape[dim], step)], [call.full(0)], seed)[0]


@lowers("select_backward")
def _select_backward(call: Call, seed: Tensor, _sizes: Sizes, dim: int, index: Any) -> Tensor:
    return pull_back(lambda x: x[_along(x, dim, index)], [call.full(0)], seed)[0]


@lowers("cat")
def _cat(call: Call, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    kept = [cast(part, call.dtype) for part in parts if not same(part.size, 0)]
    return pel.concat(kept, dim) if kept else call.full(0)


@lowers("flip prims::rev")
def _flip(_call: Call, x: Tensor, dims: list[int]) -> Tensor:
    return pel.flip(x, dims) if x.ndim else x


@lowers("repeat")
def _repeat(_call: Call, x: Tensor, repeats: Sizes) -> Tensor:
    return pel.tile(x, repeats)


@lowers("tril")
def _tril(_call: Call, x: Tensor, diagonal: Any = 0) -> Tensor:
    return pel.tril(x, diagonal)


@lowers("triu")
def _triu(_call: Call, x: Tensor, diagonal: Any = 0) -> Tensor:
    return pel.triu(x, diagonal)


@lowers("constant_pad_nd")
def _pad(call: Call, x: Tensor, pad: Sizes, value: Any = 0) -> Tensor:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    grow = _core._greater_size
    widths = [(grow(before, 0), grow(after, 0)) for before, after in pairs]
    padded = pel.pad(x, widths, pel.full((), value, call.dtype, call.device))
    starts = [grow(-before, 0) for before, _ in pairs]
    return padded[tuple(slice(start, start + count) for start, count in zip(starts, call.shape, strict=True))]


@lowers("embedding")
def _embedding(_call: Call, weight: Tensor, ids: Tensor, *_for_the_gradient: Any) -> Tensor:
    return pel.nn.embedding(ids, weight)


@lowers("embedding_dense_backward")
def _embedding_backward(call: Call, seed: Tensor, ids: Tensor, _count: Any, padding: Any, by_count: bool) -> Tensor:
    if by_count:
        raise Unsupported("it scales the gradient by how often each id occurs")
    if not same(padding, -1):
        seed = pel.where((ids == padding)[..., None], 0, seed)
    return pull_back(lambda weight: pel.nn.embedding(ids, weight), [call.full(0)], seed)[0]


@lowers("index_select")
def _index_select(_call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return pel.take(x, index.reshape(-1), dim)


def _numpy_index(indices: Indices) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in (pel.bool, pel.uint8) for index in indices):
        raise Unsupported("a mask selects a number of elements that depends on data")
    return tuple(_ALL if index is None else index for index in indices)


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(_call: Call, x: Tensor, indices: Indices) -> Tensor:
    return x[_numpy_index(indices)]


def _accumulated(x: Tensor, index: tuple[Any, ...], values: Tensor, how: str = "sum") -> Tensor:
    return cast(_core._scatter(wide(x), index, wide(values), _core._Scatter[how]), x.dtype)


@lowers("index_put _unsafe_index_put")
def _index_put(_call: Call, x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype is pel.bool and values.ndim == 0:
        mask = mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim))
        return pel.where(mask, x + values if accumulate else cast(values, x.dtype), x)
    return (_accumulated if accumulate else _written)(x, _numpy_index(indices), values)


def _corner(x: Tensor, shape: Sizes, spared: int | None = None) -> Tensor:
    """The first elements of each axis, as many as the shape has."""
    return x[tuple(_ALL if axis == spared else slice(extent) for axis, extent in enumerate(shape))]


@lowers("gather")
def _gather(_call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return pel.take_along_axis(_corner(x, index.shape, dim % max(x.ndim, 1)), index, dim)


def _coordinates(call: Call, dim: int, index: Tensor) -> tuple[Tensor, ...]:
    return tuple(index if axis == dim % index.ndim else call.positions(index.shape, axis) for axis in range(index.ndim))


@lowers("scatter.src scatter.value")
def _scatter(call: Call, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    values = _corner(source, index.shape) if isinstance(source, Tensor) and source.ndim == index.ndim else source
    return _written(x, _coordinates(call, dim, index), values)


@lowers("scatter_add")
def _scatter_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _accumulated(x, _coordinates(call, dim, index), _corner(source, index.shape))


@lowers("scatter_reduce.two")
def _scatter_reduce(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    how, source = "sum" if reduce == "mean" else reduce, _corner(source, index.shape)
    if not include_self:
        # A maximum or a minimum may start from any of its operands.
        x = _scatter(call, x, dim, index, {"sum": 0, "prod": 1}.get(how, source))
    total = _accumulated(x, _coordinates(call, dim, index), source, how)
    if reduce != "mean":
        return total
    counts = _scatter_add(call, call.full(int(include_self)), dim, index, pel.ones_like(source))
    return (pel.floor_divide if pel.isdtype(x.dtype, "integral") else pel.divide)(total, pel.maximum(counts, 1))


@lowers("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = pel.broadcast_to(mask, call.shape)
    ranks = pel.cumulative_sum(mask.reshape(-1).astype(pel.int64)).reshape(call.shape)
    return pel.where(mask, source.reshape(-1)[pel.maximum(ranks - 1, 0)], x)


def _bags(call: Call, ids: Tensor, offsets: Tensor, padding: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The bag of each id, whether it counts, and the size of each bag."""
    bags = pel.searchsorted(offsets.astype(pel.int64), call.positions(ids.shape, 0), side="right") - 1
    counts = ids != padding
    return bags, counts, _accumulated(pel.zeros_like(offsets), (bags,), counts.astype(offsets.dtype))


@lowers("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    call: Call,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: Any = -1,
) -> list[Tensor]:
    examples = call.node.meta["val"]
    if mode not in (_SUM, _MEAN):
        raise Unsupported("it takes each bag's maximum")
    bags, counts, sizes = _bags(call, ids, offsets, padding_idx)
    rows = wide(pel.nn.embedding(ids, table))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    sums = pel.zeros((offsets.shape[0], table.shape[1]), rows.dtype, call.device)
    sums = _accumulated(sums, (bags,), pel.where(counts[:, None], rows, 0))
    result = sums / pel.maximum(sizes, 1)[:, None] if mode == _MEAN else sums
    # The other results are for the gradient, and PyTorch cuts them short where it can.
    parts = [_corner(x, call.scope.shape_of(each)) for x, each in zip((result, bags, sizes), examples, strict=False)]
    return [*parts, call.scope.zeros_like(examples[3])]


@lowers("_embedding_bag_backward")
def _embedding_bag_backward(call: Call, seed: Tensor, ids: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    by_count, mode, _sparse, weights, padding = (*rest[4:], -1)[:5]
    if by_count or mode not in (_SUM, _MEAN):
        raise Unsupported("it takes each bag's maximum, or scales by how often each id occurs")
    bags, counts, sizes = _bags(call, ids, offsets, padding)
    seed = pel.pad(wide(seed), [(0, offsets.shape[0] - seed.shape[0]), (0, 0)])
    rows = (seed / pel.maximum(sizes, 1)[:, None] if mode == _MEAN else seed)[bags]
    rows = rows if weights is None else rows * weights[:, None]
    return _accumulated(call.full(0), (ids,), pel.where(counts[:, None], rows, 0))
