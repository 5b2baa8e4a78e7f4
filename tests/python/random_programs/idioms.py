"""Runs of statements that models have and that the compiler looks for, which chance would rarely put together."""

from random_programs.builder import EDGES, LONG, Builder, Variable
from random_programs.statements import weight


def tokens(g: Builder) -> Variable:
    if g.chance(0.4):
        return g.pick("f", 2, 3)
    return g.shaped(g.float_type, g.fixed(1) if g.chance(0.5) else g.size(), g.fixed(8, 16, 64, 72, 128, 256, 520))


def project(g: Builder, x: Variable, width: int) -> Variable:
    bias = g.shaped(x.dtype, g.fixed(width)) if g.chance(0.3) else None
    return g.let(f"nn.linear({x}, {g.shaped(x.dtype, g.fixed(width), x.shape[-1])}, {bias})")


def normed(g: Builder, x: Variable) -> Variable:
    name = g.word("rms_norm layer_norm")
    return g.let(f"nn.{name}({x}, {g.shaped(x.dtype, x.shape[-1])})") if g.chance(0.5) else x


def rotated(g: Builder, x: Variable) -> Variable:
    half = x.least(-1) // 2
    turned = g.let(f"xp.concat([xp.negative({x}[..., {half}:]), {x}[..., :{half}]], axis=-1)")
    cosine, sine = (g.shaped(x.dtype, *x.shape[-2:]) for _ in range(2))
    return g.let(f"xp.add(xp.multiply({x}, {cosine}), xp.multiply({turned}, {sine}))")


@weight(1.5)
def gated_layer(g: Builder) -> None:
    x, width = tokens(g), g.choice([4, 16, 24, 64])
    inner = normed(g, x)
    gate, up = project(g, inner, width), project(g, inner, width)
    mixed = g.let(f"xp.multiply(nn.{g.word('silu gelu relu')}({gate}), {up})")
    if g.chance(0.5):
        g.let(f"xp.add({x}, {project(g, mixed, x.least(-1))})")


@weight(2)
def cached_attention(g: Builder) -> None:
    x, heads, depth = normed(g, tokens(g)), g.choice([1, 2, 4]), g.choice([4, 8, 16, 32, 64])

    def split(count: int) -> Variable:
        y = project(g, x, count * depth)
        return g.let(f"xp.swapaxes(xp.reshape({y}, (*{y}.shape[:-1], {count}, {depth})), -2, -3)")

    shared = g.choice([1, heads])
    q, k, v = split(heads), split(shared), split(shared)
    if g.chance(0.5):
        q, k = rotated(g, q), rotated(g, k)
    if g.chance(0.6):
        used = g.choice([0, 1, 7, 63, 64, 130])
        start, length = g.input(str(used)), g.fixed(used + max(q.shape[-2]) + g.choice([0, 5]))
        end = f"{start} + {q}.shape[-2]"
        caches = [g.fresh(x.dtype, [*k.shape[:-2], length, k.shape[-1]]) for _ in range(2)]
        for cache, rows in zip(caches, (k, v), strict=True):
            g.run(f"{cache}[..., {start}:{end}, :] = {rows}")
        k, v = (g.let(f"{cache}[..., :{end}, :]") for cache in caches)
    mixed = g.let(f"xp.swapaxes(nn.attention({q}, {k}, {v}, None, {g.chance(0.7)}), -2, -3)")
    g.let(f"xp.reshape({mixed}, (*{mixed}.shape[:-2], {heads * depth}))")


@weight(1)
def long_sum(g: Builder) -> None:
    """Too few results to share out, so the sum is."""
    length, dtype = g.fixed(*LONG), g.float_type
    if g.chance(0.5):
        g.let(
            f"xp.matmul({g.shaped(dtype, g.fixed(1, 2, 8, 17), length)}, {g.shaped(dtype, length, g.fixed(2, 8, 16))})"
        )
        return
    depth = g.fixed(4, 8, 16)
    q, k = g.shaped(dtype, g.fixed(1, 2), g.fixed(1, 1, 3), depth), g.shaped(dtype, g.fixed(1), length, depth)
    g.let(f"nn.attention({q}, {k}, {g.shaped(dtype, *k.shape)}, None, {g.chance(0.5)})")


@weight(1)
def quantised_product(g: Builder) -> None:
    inner = g.fixed(*EDGES) if g.chance(0.5) else g.size()

    def widened(x: Variable) -> str:
        wide = f"xp.astype({x}, xp.int32)"
        return f"xp.subtract({wide}, {g.choice([3, 128, g.fresh('int32', [], 'whole')])})" if g.chance(0.5) else wide

    a, b = (g.fresh(g.word("int8 uint8"), shape, "extreme") for shape in ([g.size(), inner], [inner, g.size()]))
    total = g.let(f"xp.matmul({widened(a)}, {widened(b)})")
    g.let(f"xp.multiply(xp.astype({total}, xp.float32), 0.125)")


@weight(1.5)
def optimizer_step(g: Builder) -> None:
    slope = g.pick("f", 1)
    parameter, momentum = g.shaped(slope.dtype, *slope.shape), g.fresh(slope.dtype, slope.shape)
    if g.chance(0.4):
        slope = g.let(f"xp.multiply({slope}, xp.rsqrt(xp.add(xp.sum(xp.square({slope})), 1)))")
    g.run(f"{momentum}[...] = xp.add(xp.multiply({momentum}, 0.5), {slope})")
    g.run(f"{parameter} += xp.multiply({momentum}, {g.number(slope)})")


@weight(1)
def residual_block(g: Builder) -> None:
    channels = g.fixed(3, 8, 16, 32, 64)
    y = x = g.shaped(g.float_type, g.fixed(1, 2), channels, g.fixed(3, 7, 8), g.fixed(4, 7, 16))
    for _ in range(2):
        side, groups = g.choice([1, 3]), g.choice([1, 1, channels[0]])
        filters = g.fresh(x.dtype, [channels, g.fixed(channels[0] // groups), g.fixed(side), g.fixed(side)])
        y = g.let(f"nn.relu(nn.conv2d({y}, {filters}, {g.shaped(x.dtype, channels)}, 1, {side // 2}, 1, {groups}))")
    y = g.let(f"xp.add({x}, {y})")
    g.let(g.choice([f"nn.max_pool2d({y}, 3, 2, 1)", f"xp.mean({y}, axis=(2, 3))", f"nn.relu({y})"]))
