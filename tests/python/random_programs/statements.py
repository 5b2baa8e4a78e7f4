"""The statements that a program may have. Each function adds one or a few to a builder."""

from collections.abc import Callable

import numpy as np

from random_programs.builder import MOST_TRIED, Builder, Extent, Rejected, Variable, listed
from random_programs.program import FLOATS, INTEGERS, numpy_type

Statement = Callable[[Builder], object]
WEIGHTS: dict[Statement, float] = {}


def weight(share: float) -> Callable[[Statement], Statement]:
    def register(statement: Statement) -> Statement:
        WEIGHTS[statement] = share
        return statement

    return register


@weight(7)
def unary(g: Builder) -> None:
    kinds, names = g.choice(
        [
            ("fi", "abs negative positive sign square floor ceil round trunc real imag conj stop_gradient"),
            ("fi", "exp log sqrt tanh sin cos rsqrt reciprocal erf exp2"),
            ("fi", "acos acosh asin asinh atan atanh cosh expm1 log10 log1p log2 sinh tan abs negative square"),
            ("fi", "isnan isinf isfinite logical_not zeros_like ones_like abs negative"),
        ]
    )
    g.let(f"xp.{g.word(names)}({g.pick(kinds)})")


@weight(3)
def activation(g: Builder) -> None:
    x, name = g.pick("f"), g.word("relu relu sigmoid softplus silu gelu gelu elu leaky_relu")
    options = ', approximate="tanh"' if name == "gelu" and g.chance(0.5) else ""
    g.let(f"nn.{name}({x}{options})")


@weight(16)
def binary(g: Builder) -> None:
    kinds, names = g.choice(
        [
            *[("fi", "add add subtract multiply multiply divide maximum minimum")] * 6,
            ("fi", "floor_divide remainder pow"),
            ("f", "atan2 hypot logaddexp copysign"),
            ("fib", "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"),
            (g.word("i b"), "bitwise_and bitwise_or bitwise_xor maximum minimum add multiply"),
            ("i", "bitwise_left_shift bitwise_right_shift floor_divide remainder"),
        ]
    )
    x = g.pick(kinds)
    operands = g.sample([x, g.number(x) if g.chance(0.3) else g.partner(x, kinds)], 2)
    name = g.word(names)
    # To equal numbers it adds log(2) as its type holds it. No radius covers that rounding where the sum cancels.
    pairs = zip(*map(g.values, operands), strict=True) if name == "logaddexp" else ()
    if any(((a == b) & (abs(a + np.log(2)) < 0.25)).any() for a, b in pairs):
        raise Rejected
    g.let(f"xp.{name}({operands[0]}, {operands[1]})")


def condition(g: Builder, x: Variable) -> Variable:
    return g.partner(x, "b") if g.chance(0.5) else g.let(f"xp.{g.word('less greater_equal')}({x}, {g.partner(x)})")


@weight(4)
def ternary(g: Builder) -> None:
    x = g.pick()
    if x.kind == "b" or g.chance(0.6):
        branches = g.sample([x, g.number(x) if g.chance(0.5) else g.partner(x, x.kind)], 2)
        g.let(f"xp.where({condition(g, x)}, {branches[0]}, {branches[1]})")
    elif x.kind == "f" and g.chance(0.4):
        g.let(f"xp.fma({x}, {g.partner(x, 'f')}, {g.partner(x, 'f')})")
    else:
        g.let(f"xp.clip({x}, {g.word('0 1')}, {g.word('2 7')})")


@weight(4)
def conversion(g: Builder) -> None:
    x = g.pick()
    if g.chance(0.8):
        g.let(f"xp.astype({x}, xp.{g.choice([*FLOATS, *FLOATS, *INTEGERS, 'bool'])})")
    elif x.kind == "f" and g.chance(0.5):
        g.let(f"xp.signbit({x})" if g.chance(0.5) else f"xp.nextafter({x}, {g.shaped(x.dtype, *x.shape)})")
    elif x.kind == "b" or (x.kind == "i" and g.chance(0.5)):
        g.let(f"xp.bitwise_invert({x})")
    else:
        g.let(f"xp.bitcast({x}, xp.{g.word('int uint')}{8 * numpy_type(x.dtype).itemsize})")


def extents(x: Variable) -> list[str]:
    return [f"{x}.shape[{axis}]" for axis in range(x.rank)]


@weight(2)
def creation(g: Builder) -> None:
    x, dtype = g.pick("fi", 1), f"dtype=xp.{g.dtype('fi')}"
    made = g.choice(
        [
            f"xp.arange({x}.shape[-1], dtype=xp.{g.word('int32 int64 float32')})",
            f"xp.arange({x}.shape[-1] * 2, 0, -2)",
            f"xp.eye({extents(x)[-2:][0]}, {x}.shape[-1], k={g.randint(-2, 2)}, {dtype})",
            f"xp.linspace(-1, 3, {x.least(-1)}, dtype=xp.float32)",
            f"xp.{g.word('zeros ones')}({x}.shape, {dtype})",
            f"xp.full({x}.shape, 3, {dtype})",
            f"xp.full_like({x}, 2)",
            f'draw("uniform", {g.randrange(99)}, {x}.shape)',
            f'draw("randint", {g.randrange(99)}, -3, 9, {x}.shape)',
        ]
    )
    g.let(f"xp.{g.word('add multiply less maximum')}({x}, {g.let(made)})")


@weight(5)
def reshape(g: Builder) -> None:
    x = g.pick(rank=1)
    shape, axis = extents(x), g.randrange(x.rank)
    factors = [n for n in range(2, 65) if len(set(x.shape[axis])) == 1 and x.least(axis) % n == 0]
    if factors and g.chance(0.5):
        factor = g.choice(factors)
        shape[axis : axis + 1] = g.sample([str(factor), f"{shape[axis]} // {factor}"], 2)
    elif g.chance(0.6):
        shape[axis : axis + 2] = [" * ".join(shape[axis : axis + 2])]
    else:
        shape = ["-1"] if g.chance(0.3) else g.sample(shape, x.rank)
    g.let(f"xp.reshape({x}, {listed(shape)})")


@weight(9)
def movement(g: Builder) -> None:
    x = g.pick(rank=1)
    axis, other = g.axis(x), g.axis(x)
    widths = [(g.choice([0, 0, 1, 3]), g.choice([0, 0, 1, 2])) for _ in x.shape]
    grid = f"xp.meshgrid({x}, {x})[1]" if g.elements(x.shape * 2) <= MOST_TRIED else f"xp.flip({x})"
    g.let(
        g.choice(
            [
                *[f"xp.permute_dims({x}, {listed(g.sample(range(x.rank), x.rank))})"] * 2,
                f"xp.{g.word('swapaxes moveaxis')}({x}, {axis}, {other})",
                f"xp.matrix_transpose({x})",
                f"xp.expand_dims({x}, axis={axis})",
                f"xp.squeeze({x}, axis={axis})" if x.shape[axis] == g.fixed(1) else f"xp.flip({x}, axis={axis})",
                f"xp.flip({x}, axis={g.axes(x)})",
                f"xp.roll({x}, {g.randint(-9, 9)}, axis={g.choice([axis, axis, None])})",
                f"xp.broadcast_to({x}, ({g.word('1 2 3 17')}, *{x}.shape))",
                f"xp.tile({x}, {listed([g.choice([1, 1, 2, 3]) for _ in x.shape])})",
                f"xp.repeat({x}, {g.randint(0, 3)}, axis={axis})",
                *[f"xp.pad({x}, {widths}, value={g.number(x)})"] * 2,
                f"xp.{g.word('tril triu')}({x}, k={g.randint(-2, 2)})" if x.rank > 1 else grid,
                f"xp.split({x}, 2, axis={axis})[{g.randint(0, 1)}]",
                f"xp.unstack({x}, axis={axis})[-1]" if g.calls == 1 else f"xp.flip({x})",
            ]
        )
    )


@weight(4)
def joining(g: Builder) -> None:
    x = g.pick(rank=1)
    axis = g.randrange(x.rank)
    if g.chance(0.1):
        g.let(f"xp.broadcast_arrays({x}, {g.shaped(x.dtype, *g.within(x.shape))})[1]")
        return
    name = g.word("concat concat stack")
    shapes = [[*x.shape[:axis], g.size(), *x.shape[axis + 1 :]] if name == "concat" else x.shape for _ in range(3)]
    parts = [x, *(x if g.chance(0.3) else g.shaped(x.dtype, *shape) for shape in shapes[: g.randint(1, 3)])]
    g.let(f"xp.{name}({listed(g.sample(parts, len(parts)))}, axis={axis})")


def positions(g: Builder, extent: Extent, *shape: Extent) -> Variable:
    dtype = g.word("int64 int64 int32 uint32 int16")
    found = g.fresh(dtype, shape, extent)
    return g.let(f"xp.minimum({found}, 0)") if g.chance(0.1) else found


def index(g: Builder, x: Variable) -> str:
    """Positions, slices, new axes and arrays."""
    items, arrays = [], [g.size() for _ in range(g.choice([0, 1, 1, 2]))] if g.chance(0.3) else None
    backwards = g.chance(0.3)
    for extent in (x.shape[::-1] if backwards else x.shape)[: g.randint(1, x.rank)]:
        least = min(extent)
        if arrays is not None and least > 0 and g.chance(0.6):
            items.append(str(positions(g, extent, *g.within(arrays))))
        elif least > 0 and g.chance(0.2):
            position = str(g.randrange(-least, least))
            items.append(g.input(position) if g.chance(0.3) else position)
        elif least > 0 and g.chance(0.1):
            start = g.randrange(least)
            name = g.input(str(start))
            items.append(f"{name}:{name} + {g.randint(1, least - start)}")
        elif g.chance(0.7):
            ends = [g.choice(["", "", 1, -1, g.randint(-least - 1, least + 1)]) for _ in range(2)]
            items.append(f"{ends[0]}:{ends[1]}{g.choice(['', '', '', ':2', ':3', ':-1', ':-2'])}")
        else:
            items.append(":")
        if g.chance(0.08):
            items.append("None")
    return ", ".join(["...", *items[::-1]] if backwards else items)


@weight(7)
def reading(g: Builder) -> None:
    x = g.pick(rank=1)
    g.let(f"{x}[{index(g, x)}]")


@weight(3)
def gathering(g: Builder) -> None:
    x = g.pick(rank=1)
    axis = g.randrange(x.rank)
    if g.chance(0.2):
        order = g.let(f"xp.argsort({g.fresh('int32', x.shape)}, axis={axis})")
        g.let(f"xp.take_along_axis({x}, {order}, axis={axis})")
    elif g.chance(0.5):
        shape = [*x.shape[:axis], g.size(), *x.shape[axis + 1 :]]
        g.let(f"xp.take_along_axis({x}, {positions(g, x.shape[axis], *shape)}, axis={axis})")
    elif x.rank == 2 and x.kind == "f":
        g.let(f"nn.embedding({g.fresh('uint32', [g.size()], x.shape[0])}, {x})")
    else:
        g.let(f"xp.take({x}, {positions(g, x.shape[axis], g.size())}, axis={axis})")


@weight(6)
def writing(g: Builder) -> None:
    x = g.pick(rank=1)
    if g.chance(0.15):
        g.run(f"{x} += {g.shaped(x.dtype, *g.within(x.shape)) if g.chance(0.7) else g.let(f'xp.flip({x})')}")
    elif g.chance(0.15):
        g.run(f"{x}[{g.fresh('bool', x.shape[: g.randint(1, x.rank)])}] = {g.number(x)}")
    elif g.chance(0.15):
        start, shift = g.choice(["", "..., "]), g.randint(1, 3)
        target, source = g.sample([f"{shift}:", f":-{shift}"], 2)
        g.run(f"{x}[{start}{target}] = {x}[{start}{source}]")
    else:
        items = index(g, x)
        old = g.let(f"{x}[{items}]")
        if g.chance(0.4):
            value = g.let(f"xp.{g.word('add maximum')}({old}, xp.flip({old}))")
        else:
            value = g.number(x) if g.chance(0.3) else g.shaped(x.dtype, *g.within(old.shape))
        g.run(f"{x}[{items}] = {value}")
    g.variables.append(g.variables.pop(g.variables.index(x)))


@weight(9)
def reduction(g: Builder) -> None:
    name = g.word("sum sum sum sum mean mean max max min prod var std logsumexp all any count_nonzero argmax argmin")
    x = g.pick("f" if name == "logsumexp" else "fib", 1)
    axes = g.choice([g.axis(x), g.axis(x), None]) if name.startswith("arg") else g.axes(x)
    options = f", correction={g.randint(0, 1)}" if name in ("var", "std") else ""
    keeps = g.chance(0.5)
    reduced = g.let(f"xp.{name}({x}, axis={axes}, keepdims={keeps}{options})")
    if keeps and x.kind != "b" and g.chance(0.6):
        g.let(f"xp.{g.word('subtract multiply maximum')}({x}, {reduced})")


@weight(4)
def ordered(g: Builder) -> None:
    x = g.pick("fi", 1)
    axis, flag, scan = g.axis(x), g.chance(0.4), g.word("cumulative_sum cumulative_sum cumulative_prod")
    if g.chance(0.1):
        table = g.shaped(x.dtype, g.size())
        side = g.word("left right")
        g.let(g.choice([f"xp.isin({x}, {table})", f'xp.searchsorted(xp.sort({table}), {x}, side="{side}")']))
        return
    g.let(
        g.choice(
            [
                *[f"xp.{scan}({x}, axis={axis}, include_initial={flag})"] * 2,
                f"xp.{g.word('sort argsort')}({x}, axis={axis}, descending={flag})",
                f"xp.topk({x}, {g.randint(0, x.least(axis))}, {axis}, {flag})[{g.randint(0, 1)}]",
                f"xp.diff({x}, axis={axis}, n={g.randint(1, 2)})",
            ]
        )
    )


@weight(1)
def sized_by_data(g: Builder) -> None:
    """Such ops compute their argument at once, so they make an input."""
    if "jit" in g.mode:
        raise Rejected
    shape = [g.size() for _ in range(g.randint(1, 2))]
    x = g.drawn(g.dtype("fi"), shape, "whole")
    forms = [
        f"xp.nonzero({x})[-1]",
        f"xp.unique_all({x})[{g.randint(0, 3)}]",
        f"xp.{g.word('unique_counts unique_inverse')}({x})[1]",
        f"xp.sort(xp.unique_values({x}))",
        f"{x}[{g.drawn('bool', shape[:1])}]",
        f"xp.repeat({x}, {g.drawn('uint8', shape[:1], 'whole')}, axis=0)",
    ]
    g.input(g.choice(forms))


@weight(8)
def product(g: Builder) -> None:
    x = g.pick("fi", g.choice([1, 2, 2, 2]))
    inner, outer = x.shape[-1], g.size()
    if g.elements([*x.shape, outer]) > MOST_TRIED:
        raise Rejected
    form = g.randrange(10)
    if form < 4:
        batch = g.within(x.shape[:-2]) if g.chance(0.5) else []
        g.let(f"xp.matmul({x}, {g.shaped(x.dtype, *([inner] if g.chance(0.1) else [*batch, inner, outer]))})")
    elif form == 4 and x.rank > 1:
        g.let(f"xp.matmul({g.shaped(x.dtype, outer, x.shape[-2])}, {x})")
    elif form == 5:
        g.let(f"xp.vecdot({x}, {g.shaped(x.dtype, *g.within(x.shape[:-1]), inner)})")
    elif form == 6:
        count = g.randint(0, min(x.rank, 2))
        g.let(f"xp.tensordot({x}, {g.shaped(x.dtype, *x.shape[x.rank - count :], outer)}, axes={count})")
    elif form == 7 or x.kind != "f":
        sizes = dict(zip("ijklm", x.shape, strict=False))
        first = "".join(sizes)
        second = "".join(g.sample(first + "n", g.randint(1, min(3, x.rank + 1))))
        letters = sorted(set(first + second))
        result = "".join(g.sample(letters, g.randint(0, len(letters) - 1)))
        y = g.shaped(x.dtype, *(sizes.get(letter, outer) for letter in second))
        g.let(f'xp.einsum("{first},{second}->{result}", {x}, {y})')
    else:
        bias = f", {g.shaped(x.dtype, outer)}" if g.chance(0.6) else ""
        g.let(f"nn.linear({x}, {g.shaped(x.dtype, outer, inner)}{bias})")


@weight(5)
def normalisation(g: Builder) -> None:
    x = g.pick("f", 1)
    name = g.word("softmax softmax log_softmax layer_norm layer_norm rms_norm group_norm batch_norm spelled_out")
    if name.endswith("softmax"):
        g.let(f"nn.{name}({x}, {g.choice([-1, g.axis(x)])})")
    elif name == "spelled_out":
        centred = g.let(f"xp.subtract({x}, xp.mean({x}, axis=-1, keepdims=True))") if g.chance(0.5) else x
        spread = g.let(f"xp.add(xp.mean(xp.pow({centred}, 2), axis=-1, keepdims=True), 0.125)")
        g.let(g.choice([f"xp.divide({centred}, xp.sqrt({spread}))", f"xp.multiply({centred}, xp.rsqrt({spread}))"]))
    elif name in ("layer_norm", "rms_norm"):
        parameters = [g.shaped(x.dtype, x.shape[-1]) for _ in range(g.randint(0, 1 + (name == "layer_norm")))]
        g.let(f"nn.{name}({', '.join(map(str, [x, *parameters]))})")
    elif x.rank > 1:
        parameters = f"{g.shaped(x.dtype, x.shape[1])}, {g.shaped(x.dtype, x.shape[1])}"
        groups = f"{x}, {g.choice([1, 2, 3, x.least(1)])}, {parameters}"
        g.let(f"nn.{name}({groups if name == 'group_norm' else f'{x}, None, None, {parameters}, True'})")


@weight(1.5)
def loss(g: Builder) -> None:
    x, reduced = g.pick("f"), f'reduction="{g.word("none mean sum")}"'
    if x.rank != 2 or x.least(1) == 0 or g.chance(0.3):
        name = g.word("mse_loss l1_loss huber_loss binary_cross_entropy_with_logits")
        g.let(f"nn.{name}({x}, {g.shaped(x.dtype, *x.shape)}, {reduced})")
        return
    targets = g.fresh("uint32", x.shape[:1], x.shape[1]) if g.chance(0.7) else g.shaped(x.dtype, *x.shape)
    g.let(f"nn.cross_entropy({x}, {targets}, {reduced}, label_smoothing={g.word('0.0 0.0 0.125')})")


@weight(4)
def attention(g: Builder) -> None:
    if g.chance(0.4):
        q = g.pick("f", 2, 4)
    else:
        q = g.shaped(g.float_type, g.fixed(1, 1, 2), g.fixed(1, 2, 4), g.size(), g.fixed(8, 16, 32, 64, 64, 128))
    *batch, queries, depth = q.shape
    if batch and batch[-1] in (g.fixed(2), g.fixed(4)) and g.chance(0.4):
        batch[-1] = g.fixed(1, 2)
    keys = queries if g.chance(0.4) else g.size()
    k = g.shaped(q.dtype, *batch, keys, depth)
    v = g.shaped(q.dtype, *batch, keys, depth if g.chance(0.8) else g.size())
    mask = g.shaped(g.choice(["bool", q.dtype]), *g.within([*q.shape[:-1], keys])) if g.chance(0.35) else None
    if g.chance(0.8):
        g.let(f"nn.attention({q}, {k}, {v}, {mask}, {g.chance(0.4)}, {g.word('None None 0.25')})")
        return
    scores = g.let(f"xp.multiply(xp.matmul({q}, xp.matrix_transpose({k})), 0.25)")
    if mask is not None:
        fill = g.word("-inf -inf -30000.0 -1.0")
        scores = g.let(f"xp.where({mask}, {scores}, {fill})" if mask.kind == "b" else f"xp.add({scores}, {mask})")
    weights = g.let(f"nn.softmax({scores}, -1)")
    if g.chance(0.2):
        weights = g.let(f"xp.where(xp.isnan({weights}), 0.0, {weights})")
    g.let(f"xp.matmul({weights}, {v})")


@weight(4)
def window(g: Builder) -> None:
    name = g.word("conv2d conv2d conv2d conv1d conv_transpose2d max_pool2d avg_pool2d")
    count = 1 if name == "conv1d" else 2
    if g.chance(0.5):
        x = g.pick("f", 2 + count, 2 + count)
    else:
        image = [g.size() if g.chance(0.3) else g.fixed(3, 4, 7, 8, 9, 14) for _ in range(count)]
        x = g.shaped(g.float_type, g.fixed(1, 1, 2), g.fixed(1, 3, 4, 8, 16, 32, 64), *image)

    def each(*choices: int) -> list[int]:
        return [g.choice(choices)] * count if g.chance(0.6) else [g.choice(choices) for _ in range(count)]

    kernel, stride, padding, dilation = each(1, 2, 3, 3), each(1, 1, 1, 2, 3), each(0, 1, 1, 2), each(1, 1, 1, 2)
    if name.endswith("pool2d"):
        options = f"{dilation}, {g.chance(0.3)}" if name == "max_pool2d" else f"{g.chance(0.3)}, {g.chance(0.5)}"
        g.let(f"nn.{name}({x}, {kernel}, {stride}, {each(0, 0, 1)}, {options})")
        return
    channels = x.least(1)
    if channels == 0:
        raise Rejected  # PyTorch then makes no channel either.
    groups = g.choice([1, 1, 1, 2, channels])
    made = g.choice([1, 2, 3, 8, 17, 32, 64] if groups < 3 else [1, 2])
    sides = (channels, made) if "transpose" in name else (made * groups, channels // groups)
    filters = g.shaped(x.dtype, *(g.fixed(n) for n in (*sides, *kernel)))
    bias = g.shaped(x.dtype, g.fixed(made * groups)) if g.chance(0.5) else None
    options = f"{each(0, 0, 1)}, {groups}, {dilation}" if "transpose" in name else f"{dilation}, {groups}"
    g.let(f"nn.{name}({x}, {filters}, {bias}, {stride}, {padding}, {options})")


@weight(1.5)
def evaluation(g: Builder) -> None:
    if "jit" in g.mode:
        raise Rejected
    g.run(f"settle({g.pick()})")
