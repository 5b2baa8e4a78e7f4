"""The table of op cases. Each is a function of tensors, and a reference from NumPy or PyTorch."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import pellucid as pel
import torch
import torch.nn.functional as F

bfloat16 = ml_dtypes.bfloat16
FLOATS = (np.float32, np.float64, np.float16, bfloat16)
inf, nan = np.inf, np.nan


@dataclass
class Case:
    name: str
    ours: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: tuple[np.ndarray, ...]
    # How far a float result may be off, in its type's epsilons: relative to the right value, and absolutely.
    relative: float = 0
    absolute: float = 0
    # If given, the reference sees floats as float64, and its result is rounded to this type.
    dtype: Any = None
    reads_a_mask: bool = False


def normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng([1, *shape]).standard_normal(shape).astype(dtype)


def integers(*shape: int, low: int = -9, high: int = 10, dtype: Any = np.int32) -> np.ndarray:
    return np.random.default_rng([2, *shape]).integers(low, high, shape).astype(dtype)


def same(source: str, *inputs: np.ndarray, **options: Any) -> Case:
    """An expression over `xp` and the inputs x, y and z that means the same with NumPy."""
    return versus(source, source, *inputs, **options)


def versus(ours: str, reference: str, *inputs: np.ndarray, **options: Any) -> Case:
    def function(source: str, xp: Any) -> Callable[..., Any]:
        names = {"xp": xp, "np": np, "nn": pel.nn, "F": F, "torch": torch, "t": torch.as_tensor, "put": put, "inf": inf}
        return lambda *values: eval(source, names | dict(zip("xyzw", values, strict=False)))

    types = " ".join(f"{x.dtype.name}{list(x.shape)}" for x in inputs)
    return Case(f"{ours} of {types}", function(ours, pel), function(reference, np), inputs, **options)


def put(x: Any, index: Any, value: Any) -> Any:
    """x after `x[index] = value`."""
    x = x.__copy__()
    x[index] = value
    return x


def each(text: str) -> list[str]:
    return [source.strip() for source in text.replace("\n", ";").split(";") if source.strip()]


def samples(dtype: Any) -> np.ndarray:
    """Values of every size, with those that functions treat specially."""
    edges = [
        0.0,
        1e-30,
        1e-6,
        0.01,
        0.25,
        0.41,
        0.42,
        0.5,
        0.75,
        0.999,
        1,
        1.001,
        1.5,
        2,
        2.5,
        3.5,
        8,
        10,
        20,
        88,
        1000,
    ]
    edges += [6e4, 1e10, 1e30, inf]
    with np.errstate(over="ignore"):
        return np.array([*edges, *(-x for x in edges), nan, *normal(13)]).astype(dtype)


def pairs(values: Any, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    return np.array(values).astype(dtype)[:, None], np.array(values).astype(dtype)


def unary(dtype: Any) -> Iterator[Case]:
    x = samples(dtype)
    for name in "abs negative positive sign floor ceil trunc round real imag conj".split():
        yield same(f"xp.{name}(x)", x, dtype=dtype)
    for name in "isnan isinf isfinite signbit logical_not".split():
        yield same(f"xp.{name}(x)", x, dtype=bool)
    for name in "sqrt square reciprocal exp exp2 expm1 log log1p log2 log10 sin cos tan tanh sinh cosh".split():
        yield same(f"xp.{name}(x)", x, dtype=dtype, relative=4)
    for name in "asin acos atan asinh acosh atanh".split():
        yield same(f"xp.{name}(x)", x, dtype=dtype, relative=4)
    yield versus("xp.rsqrt(x)", "1 / np.sqrt(x)", x, dtype=dtype, relative=2)
    yield versus("xp.erf(x)", "torch.erf(t(x))", x, dtype=dtype, relative=4)
    for name in "relu sigmoid silu".split():
        yield versus(f"nn.{name}(x)", f"F.{name}(t(x))", x[np.abs(x.astype(float)) != 88], dtype=dtype, relative=4)
    yield versus("nn.softplus(x)", "np.logaddexp(x, 0)", x, dtype=dtype, relative=4)
    finite = x[np.isfinite(x.astype(float))]
    for form in ("none", "tanh"):
        reference = f"F.gelu(t(x), approximate='{form}')"
        yield versus(f"nn.gelu(x, approximate='{form}')", reference, finite, dtype=dtype, relative=4, absolute=4)


def binary(dtype: Any) -> Iterator[Case]:
    x, y = pairs([0.0, -0.0, 0.1, 1, -1, 2, -2.5, 3, 4, 9, -9, 300, inf, -inf, nan], dtype)
    for operator in "+ - * /".split():
        yield same(f"x {operator} y", x, y, dtype=dtype)
        yield same(f"2.5 {operator} y", x, y, dtype=dtype)
    for operator in "// %".split():
        yield same(f"x {operator} y", x, y, dtype=dtype, relative=0.5)
    for operator in "== != < <= > >=".split():
        yield same(f"x {operator} y", x, y, dtype=bool)
    for name in "maximum minimum copysign".split():
        yield same(f"xp.{name}(x, y)", x, y, dtype=dtype)
    for name in "pow atan2 hypot".split():
        yield same(f"xp.{name}(x, y)", x, y, dtype=dtype, relative=4)
    for exponent in (0, 1, 2, 3, 4, -1, -2, 0.5, 1.5):
        yield versus(f"y ** {exponent}", f"np.power(y, np.full_like(y, {exponent}))", x, y, dtype=dtype, relative=4)
    yield same("xp.logaddexp(x, y)", x, y, dtype=dtype, relative=4, absolute=1)
    yield same("xp.nextafter(x, y)", x, y)
    yield same("xp.clip(x, -1, 3)", x, dtype=dtype)
    yield same("xp.where(x > y, x, 7)", x, y, dtype=dtype)
    yield same("xp.logical_xor(x, y)", x, y, dtype=bool)


def whole(dtype: Any) -> Iterator[Case]:
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 100, limits.max] + ([-1, -2, -7, limits.min] if limits.min < 0 else [])
    x, y = np.array(values, dtype)[:, None], np.array(values, dtype)
    for operator in "+ - * // % & | ^ << >> == != < <= > >=".split():
        yield same(f"x {operator} y", x, y)
    for source in each("-y; ~y; abs(y); xp.sign(y); xp.square(y); xp.floor(y); xp.isnan(y); y ** 3; y + 5; 7 // y"):
        yield same(source, x, y)
    yield same("xp.maximum(x, y)", x, y)
    yield same("x ** y", x, y[:7])
    yield same("xp.sum(x * y, axis=0)", x, y)
    yield same("xp.argmin(y)", x, y)
    yield same("xp.sort(y)", x, y)
    yield same("y < 1000", x, y)
    yield same("y == -1", x, y)
    yield same("y / 4", x, y, dtype=np.float32)


def bools() -> Iterator[Case]:
    x, y = pairs([False, True], bool)
    for operator in "+ * & | ^ == != < <= > >= @".split():
        yield same(f"x {operator} y[None]", x, y)
    for name in "logical_and logical_or logical_xor maximum minimum".split():
        yield same(f"xp.{name}(x, y)", x, y)
    mask = normal(3, 5) > 0.5
    for name in "all any sum max min argmax count_nonzero cumulative_sum diff".split():
        yield same(f"xp.{name}(x, axis=1)", mask)
    yield same("~x", mask)
    yield same("x + 1", mask)
    yield same("xp.sort(x)", mask)
    yield versus("xp.where(x, 1.5, 2)", "np.where(x, 1.5, 2).astype('f')", mask)


def conversions() -> Iterator[Case]:
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()
    for source, target in itertools.permutations(names, 2):
        x = np.array([0, 1, 2.75, 100, 127]).astype(source)
        yield versus(f"xp.astype(x, xp.{target})", f"x.astype('{target}')", x)
    for first, second in itertools.combinations(names[:9], 2):
        yield same("x + y", np.array([1, 100]).astype(first), np.array([3, 120]).astype(second))
    yield same("x + y", normal(3), normal(3, dtype=np.float64))
    yield versus("x + y", "x.astype('f') + y.astype('f')", normal(3, dtype=np.float16), normal(3, dtype=bfloat16))
    yield versus("x * y", "t(x) * t(y)", integers(3, dtype=np.int64), normal(3, dtype=np.float16))
    yield versus("x * 0.5", "t(x) * 0.5", integers(3))
    yield same("x == 0.1", np.array([0.1, 0.2], np.float16))
    yield versus("xp.bitcast(x, xp.int32)", "x.view('i')", normal(4))
    yield versus("xp.astype(x, xp.int8)", "np.int8([127, -128, 0, -3])", np.float32([300, -inf, nan, -3.9]))


def creation() -> Iterator[Case]:
    # Adding x puts each formula on the device under test.
    x = np.zeros((), np.int8)
    for source in each("""
        zeros((2, 3), dtype=xp.int16); ones(3, dtype=xp.float64); full((2, 2), 7); arange(5); arange(2, 11, 3)
        arange(5, -4, -2); arange(3, 1); eye(3, 4, k=1, dtype=xp.int32); eye(2, dtype=xp.float32)
        linspace(0, 10, 4, dtype=xp.int32); ones((0, 2), dtype=xp.float32)
    """):
        yield same(f"x + xp.{source}", x)
    for source in ("arange(0, 1, 0.3)", "linspace(-1, 2, 7)", "linspace(0, 1, 4, endpoint=False)", "linspace(2, 3, 1)"):
        yield same(f"x + xp.{source}", x, dtype=np.float32, relative=1)
    for source in ("tril(x)", "triu(x, k=1)", "tril(x, k=-2)", "zeros_like(x)", "ones_like(x)", "full_like(x, 3)"):
        yield same(f"xp.{source}", normal(2, 3, 4))
    yield same("xp.meshgrid(x, y, z)", normal(2), normal(3), normal(4))
    yield same("xp.meshgrid(x, y, indexing='ij')", normal(2), normal(3))


def movement() -> Iterator[Case]:
    for source in each("""
        x.T; x.mT; xp.reshape(x, (4, -1)); x.T.reshape(6, 4); xp.permute_dims(x, (2, 0, 1)); xp.swapaxes(x, 0, -1)
        xp.moveaxis(x, (0, 1), (-1, 0)); xp.expand_dims(x, axis=(0, -1)); xp.squeeze(x[:1, :, :1], axis=2)
        xp.flip(x); xp.flip(x, axis=1); xp.roll(x, 5); xp.roll(x, (-1, 9), axis=(1, 2)); xp.roll(x, 3, axis=1)
        xp.broadcast_to(x[:, :1], (5, 2, 3, 4)); xp.broadcast_arrays(x[0], x[:, :1]); xp.tile(x, (2, 1, 1, 3))
        xp.tile(x, (0,)); xp.repeat(x, 2, axis=1); xp.repeat(x, 3); xp.repeat(x, y + 3, axis=2)
        xp.concat([x, x[:, :0], -x[:, 1:]], axis=1); xp.concat([x, x[0]], axis=None); xp.stack([x, -x], axis=-2)
        xp.unstack(x, axis=1); xp.split(x, 2, axis=2); xp.pad(x, [(0, 0), (1, 2), (3, 0)])
        xp.take(x, y, axis=1); xp.take(x, y.reshape(2, 2), axis=2); xp.take(x, y[0], axis=0); xp.take(x, y)
        xp.take_along_axis(x, y.reshape(1, 1, 4), axis=1); xp.take_along_axis(x[:1], y.reshape(2, 1, 2), axis=2)
        xp.reshape(x[:0], (0, 7)); xp.diff(x, n=2); xp.diff(x, axis=0, prepend=x[:1], append=x)
    """):
        yield same(source, normal(2, 3, 4), np.array([1, -1, 0, -3]))
    yield versus("xp.pad(x, [(1, 1)], value=-inf)", "np.pad(x, 1, constant_values=-inf)", normal(3))


INDICES = each("""
    1; -1, 2; 0, 1, -2; 1:; ::-1; :, ::2; ..., 1; None, 1, ..., None; 1:100, -100:2; :, 3:0:-2; :, -1:-100:-1
    :, 2:1; 5:; ...; (); :, ::-3, ::100; y; :, y; ..., y; y, y; y, :, y; :, y, y; 1, :, y; :, 1, y; y[:, None], y
    y, ..., y, None; :, y, ..., y; 1:, y, ::-1; [2, 0]; [[0], [1]], [1, 2]; y[0]; None, y, None, y; []
    z; z[0, :, 0]; :, z[0]; ..., z[0, 0]; z[:, :, 0], 1:; True; False; 1, True
""")


def reading() -> Iterator[Case]:
    x = normal(3, 3, 4)
    for index in INDICES:
        yield same(f"x[{index}]", x, np.array([2, 0, -2]), x > 0.2, reads_a_mask="z" in index)


def writing() -> Iterator[Case]:
    x = normal(3, 3, 4)
    for index in INDICES:
        for value in ("7", f"-x[{index}]"):
            yield same(f"put(x, np.s_[{index}], {value})", x, np.array([2, 0, -2]), x > 0.2, reads_a_mask="z" in index)
    yield same("put(x, y, z)", normal(4), np.array([1, 3, 1, 1]), normal(4) + 1)
    yield same("put(x, np.s_[:, 1], y)", x, integers(1, 1, 4))
    yield same("put(x, x[..., 0] > 0, y)", x, normal(4))
    yield same("put(put(x, 0, x[1]), 1, x[0])", x)


def reductions(dtype: Any) -> Iterator[Case]:
    x = normal(3, 5, 37, dtype=dtype)
    close = {"dtype": dtype, "relative": 4, "absolute": 32 if np.dtype(dtype).itemsize > 2 else 0.1}
    for axes in ("", "axis=1", "axis=-1, keepdims=True", "axis=(0, 2)", "axis=()"):
        for name in "sum mean var std".split():
            yield same(f"xp.{name}(x, {axes})", x, **close)
        for name in "max min".split():
            yield same(f"xp.{name}(x, {axes})", x, dtype=dtype)
    for source in each("""
        prod(x, axis=0); var(x, axis=1, correction=1); cumulative_sum(x, axis=2); cumulative_prod(x, axis=0)
        cumulative_sum(x, axis=1, include_initial=True); sum(x[:, :0], axis=1); prod(x[:0]); mean(x[:0], axis=0)
    """):
        yield same(f"xp.{source}", x, **close)
    for source in each("argmax(x); argmin(x, axis=1); argmax(x, axis=-1, keepdims=True); argmin(x, keepdims=True)"):
        yield same(f"xp.{source}", x, dtype=np.int64)
    yield versus("xp.logsumexp(x, axis=1)", "torch.logsumexp(t(x), 1)", x, **close)
    yield versus(
        "xp.logsumexp(x, axis=1)", "torch.logsumexp(t(x), 1)", np.array([[-inf] * 2, [inf, 1]], dtype), **close
    )


def sorting(dtype: Any) -> Iterator[Case]:
    x = np.stack([samples(dtype), samples(dtype)[::-1]])
    for axis, descending in ((1, False), (1, True), (0, False)):
        ours = f"(x, axis={axis}, descending={descending})"
        reference = f"torch.sort(t(x), dim={axis}, descending={descending}, stable=True)"
        yield versus(f"xp.sort{ours}", f"{reference}.values", x, dtype=dtype)
        yield versus(f"xp.argsort{ours}", f"{reference}.indices", x, dtype=np.int64)
    distinct = np.random.default_rng(0).permutation(120).reshape(3, 40).astype(dtype)
    yield versus("xp.topk(x, 5).values", "torch.topk(t(x), 5).values", distinct, dtype=dtype)
    yield versus("xp.topk(x, 2, 0, False).indices", "torch.topk(t(x), 2, 0, False).indices", distinct, dtype=np.int64)
    for side in ("left", "right"):
        yield same(f"xp.searchsorted(xp.sort(x[0, 20:]), x, side='{side}')", x, dtype=np.int64)


def sets() -> Iterator[Case]:
    x = integers(4, 6, low=-3, high=4)
    for source in each("""
        nonzero(x); nonzero(x[:0]); unique_all(x); unique_all(x[:0]); isin(x, x[0, :2]); isin(x, 2, invert=True)
        searchsorted(x[0], x[1], sorter=xp.argsort(x[0])); searchsorted(x[0, :0], x[1])
    """):
        yield same(f"xp.{source}", x)
    yield same("xp.unique_counts(x)", np.float32([2, nan, -0.0, 0, 2, nan]))


def products(dtype: Any) -> Iterator[Case]:
    close = {"dtype": dtype, "relative": 4, "absolute": 32 if np.dtype(dtype).itemsize > 2 else 0.1}

    def of(*shapes: tuple[int, ...]) -> list[np.ndarray]:
        return [normal(*shape, dtype=dtype) for shape in shapes]

    for shapes in [
        ((5, 7), (7, 3)),
        ((33, 40), (40, 35)),
        ((7,), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 5, 7), (7,)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((4, 1), (1, 3)),
        ((3, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ]:
        yield same("x @ y", *of(*shapes), **close)
    yield same("x.mT @ x", *of((2, 9, 4)), **close)
    yield same("xp.vecdot(x, y)", *of((2, 1, 6), (3, 6)), **close)
    yield same("xp.vecdot(x, y, axis=-2)", *of((2, 6, 3), (6, 1)), **close)
    for axes in ("0", "2", "([2, 1], [1, 0])"):
        yield same(f"xp.tensordot(x, y, axes={axes})", *of((2, 3, 4), (3, 4, 2)), **close)
    for equation, shapes in {
        "ij,jk": ((3, 4), (4, 5)),
        "bhqd,bhkd->bqhk": ((2, 3, 4, 5), (2, 3, 6, 5)),
        "ii": ((4, 4),),
        "iij->ji": ((3, 3, 2),),
        "ba": ((2, 3),),
        "i,j": ((2,), (3,)),
        "...ij, ...j -> ...i": ((2, 1, 3, 4), (5, 4)),
        "ij,kl->i": ((2, 3), (4, 2)),
    }.items():
        yield same(f"xp.einsum('{equation}', {', '.join('xyz'[: len(shapes)])})", *of(*shapes), **close)
    chain = [integers(*shape, low=-3, high=4).astype(dtype) for shape in ((2, 3), (3, 4), (4, 2))]
    yield same("xp.einsum('ij,jk,kl->li', x, y, z)", *chain, dtype=dtype)
    yield versus("nn.linear(x, y, z)", "F.linear(t(x), t(y), t(z))", *of((2, 5, 7), (3, 7), (3,)), **close)
    yield versus("nn.linear(x, y)", "F.linear(t(x), t(y))", *of((7,), (3, 7)), **close)


def layers(dtype: Any) -> Iterator[Case]:
    close = {"dtype": dtype, "relative": 8, "absolute": 8 if np.dtype(dtype).itemsize > 2 else 1}
    x, y, z = normal(2, 5, 37, dtype=dtype), normal(37, dtype=dtype), normal(2, 37, dtype=dtype)[1]
    ids = np.array([[3, 0, 36, 3, -100], [1, 1, 2, 5, 8]])
    for ours, reference in {
        "softmax(x)": "softmax(t(x), -1)",
        "softmax(x * 4, axis=1)": "softmax(t(x) * 4, 1)",
        "log_softmax(x)": "log_softmax(t(x), -1)",
        "layer_norm(x)": "layer_norm(t(x), (37,))",
        "layer_norm(x, y, z, eps=0.1)": "layer_norm(t(x), (37,), t(y), t(z), 0.1)",
        "layer_norm(x, x[0])": "layer_norm(t(x), (5, 37), t(x[0]))",
        "rms_norm(x, y)": "rms_norm(t(x), (37,), t(y), 1e-5)",
        "embedding(w % 5, x[0])": "embedding(t(w % 5), t(x[0]))",
        "cross_entropy(x, w)": "cross_entropy(t(x).mT, t(w))",
        "cross_entropy(x, w, reduction='none')": "cross_entropy(t(x).mT, t(w), reduction='none')",
        "cross_entropy(x, w, label_smoothing=0.1)": "cross_entropy(t(x).mT, t(w), label_smoothing=0.1)",
        "cross_entropy(x, abs(x), reduction='sum')": "cross_entropy(t(x).mT, t(abs(x)).mT, reduction='sum')",
    }.items():
        yield versus(f"nn.{ours}", f"F.{reference}", x, y, z, ids, **close)


def attention(dtype: Any) -> Iterator[Case]:
    close = {"dtype": dtype, "relative": 8, "absolute": 8 if np.dtype(dtype).itemsize > 2 else 2}
    q, k, v = normal(2, 4, 5, 16, dtype=dtype), normal(2, 4, 9, 16, dtype=dtype), normal(2, 4, 9, 8, dtype=dtype)
    bias = normal(2, 1, 5, 9, dtype=dtype)
    last = "torch.ones(5, 9, dtype=bool).tril(4)"
    for ours, reference in {
        "x, y, z": "t(x), t(y), t(z)",
        "x, y, z, scale=0.1": "t(x), t(y), t(z), scale=0.1",
        "y, y, z, causal=True": "t(y), t(y), t(z), is_causal=True",
        "x, y, z, causal=True": f"t(x), t(y), t(z), {last}",
        "x[:, :, :1], y, z, causal=True": "t(x[:, :, :1]), t(y), t(z)",
        "x, y, z, w": "t(x), t(y), t(z), t(w)",
        "x, y, z, w > 0": "t(x), t(y), t(z), t(w > 0)",
        "x, y[:, :2], z[:, :2], w > -1, True": f"t(x), t(y[:, :2]), t(z[:, :2]), t(w > -1) & {last}, enable_gqa=True",
        "x, y[:1, :1], z[:1, :1]": "t(x), t(y[:1, :1]), t(z[:1, :1])",
        "x[0, 0], y[0, 0], z[0, 0]": "t(x[0, 0]), t(y[0, 0]), t(z[0, 0])",
        "x, y[:, :, :1], z[:, :, :1]": "t(x), t(y[:, :, :1]), t(z[:, :, :1])",
    }.items():
        yield versus(f"nn.attention({ours})", f"F.scaled_dot_product_attention({reference})", q, k, v, bias, **close)


def typed(make: Callable[[Any], Iterator[Case]], *dtypes: Any) -> dict[str, Callable[[], Iterator[Case]]]:
    return {f"{make.__name__}-{np.dtype(dtype).name}": lambda dtype=dtype: make(dtype) for dtype in dtypes}


# The cases of a group are computed by one graph, so that they cost one compilation.
GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    **{make.__name__: make for make in (bools, conversions, creation, movement, reading, writing, sets)},
    **typed(unary, *FLOATS),
    **typed(binary, *FLOATS),
    **typed(whole, np.int8, np.int32, np.int64, np.uint8, np.uint16, np.uint64),
    **typed(reductions, np.float32, np.float64, np.float16),
    **typed(sorting, np.float32, np.float64, bfloat16),
    **typed(products, *FLOATS),
    **typed(layers, np.float32, np.float64, bfloat16),
    **typed(attention, np.float32, np.float16, bfloat16),
}
