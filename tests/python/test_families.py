"""Each schedule family against PyTorch in float64, at sizes on both sides of its tiles' edges, for every target."""

import numpy as np
import pellucid as pel
import pytest
import torch
import torch.nn.functional as F

TYPES = {
    "float32": (torch.float32, 2e-5),
    "float64": (torch.float64, 1e-12),
    "bfloat16": (torch.bfloat16, 1e-2),
    "float16": (torch.float16, 2e-3),
}


def draw(dtype, *shapes):
    generator = torch.Generator().manual_seed(len(shapes) + sum(map(sum, shapes)))
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(TYPES[dtype][0]) for shape in shapes]


def upload(x, target):
    if x.dtype != torch.bfloat16:
        return pel.asarray(x.numpy(), device=target)
    result = pel.astype(pel.asarray(x.float().numpy(), device=target), pel.bfloat16)
    pel.eval(result)
    return result


def assert_close(ours, theirs, dtype):
    pel.eval(ours)
    for got, want in zip(*([x] if not isinstance(x, tuple) else x for x in (ours, theirs)), strict=True):
        values = np.array(got.tolist(), dtype=np.float64).reshape(got.shape)
        scale = want.abs().max().item() if want.numel() else 1
        np.testing.assert_allclose(values, want.numpy(), rtol=0, atol=TYPES[dtype][1] * scale, strict=False)


def check(target, dtype, ours, theirs, *shapes):
    inputs = draw(dtype, *shapes)
    assert_close(ours(*(upload(x, target) for x in inputs)), theirs(*(x.double() for x in inputs)), dtype)


def reference_attention(q, k, v, mask=None, causal=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        scores = scores.masked_fill(~visible, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("float32", (1, 1)),
        ("float32", (37, 3)),
        ("bfloat16", (19, 264)),
        ("float32", (5, 4099)),
        ("float64", (70, 33)),
        ("float16", (2, 40000)),
    ],
)
def test_rows_and_columns(target, dtype, shape):
    def ours(x, y, w):
        return (
            pel.nn.softmax(x, axis=1),
            pel.nn.softmax(y, axis=0),
            x + y,
            pel.nn.rms_norm(x + y, w, eps=1e-5),
            pel.sum(x, axis=0),
            pel.max(y, axis=1),
        )

    def theirs(x, y, w):
        return x.softmax(1), y.softmax(0), x + y, F.rms_norm(x + y, w.shape, w, eps=1e-5), x.sum(0), y.amax(1)

    check(target, dtype, ours, theirs, shape, shape, shape[1:])


@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", (2, 33, 70)), ("bfloat16", (1, 136, 72)), ("float64", (3, 9, 17))]
)
def test_transposes(target, dtype, shape):
    other = (shape[0], shape[2], shape[1])
    check(target, dtype, lambda x, y: (x.mT, x.mT * y), lambda x, y: (x.mT, x.mT * y), shape, other)


def test_a_long_sum_is_split_and_loses_nothing(target):
    x = np.random.default_rng(0).integers(-1000, 1000, 150001, dtype=np.int32)
    assert pel.sum(pel.asarray(x, device=target)).item() == x.sum()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("n", "k"), [(131, 520), (64, 33)])
def test_matrix_times_vector_in_both_layouts(target, dtype, n, k):
    def both(x, w, v, b):
        return x @ w.T + b, x @ v

    check(target, dtype, both, both, (1, k), (n, k), (k, n), (n,))


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"),
    [
        ("float32", 7, 19, 5),
        ("float32", 67, 131, 35),
        ("float64", 50, 21, 18),
        ("bfloat16", 136, 72, 200),
        ("float16", 33, 77, 45),
    ],
)
def test_products_in_every_layout(target, dtype, m, n, k):
    def products(a, at, b, bt):
        return a @ b, a @ bt.T, at.T @ b, at.T @ bt.T

    check(target, dtype, products, products, (m, k), (k, m), (k, n), (n, k))


def test_a_product_deeper_than_the_cache():
    check("cpu", "float32", pel.matmul, torch.matmul, (8, 9000), (9000, 40))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_batched_products_and_epilogues(target, dtype):
    def ours(x, w, bias, rest, y):
        hidden = pel.nn.gelu(pel.nn.linear(x, w, bias)) + rest
        return hidden, pel.permute_dims(pel.reshape(x @ y, (3, 24, 2, 8)), (0, 2, 1, 3)), (x[0] @ y).mT

    def theirs(x, w, bias, rest, y):
        return F.gelu(F.linear(x, w, bias)) + rest, (x @ y).reshape(3, 24, 2, 8).permute(0, 2, 1, 3), (x[0] @ y).mT

    check(target, dtype, ours, theirs, (3, 24, 40), (72, 40), (72,), (3, 24, 72), (3, 40, 16))


@pytest.mark.parametrize(
    ("dtype", "heads", "shared", "queries", "keys", "size", "causal"),
    [
        ("float32", 2, 2, 37, 101, 20, True),
        ("float32", 4, 2, 1, 1100, 24, False),
        ("float64", 1, 1, 9, 5, 8, True),
        ("bfloat16", 2, 1, 140, 270, 64, True),
        ("bfloat16", 1, 1, 256, 256, 128, True),
        ("bfloat16", 2, 2, 1, 70, 64, False),
        ("float16", 1, 1, 30, 50, 20, False),
    ],
)
def test_attention(target, dtype, heads, shared, queries, keys, size, causal):
    shapes = (1, heads, queries, size), (1, shared, keys, size), (1, shared, keys, size)
    check(
        target,
        dtype,
        lambda *x: pel.nn.attention(*x, causal=causal),
        lambda *x: reference_attention(*x, causal=causal),
        *shapes,
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_with_masks_that_hide_whole_rows(target, dtype):
    q, k, v, bias = draw(dtype, (1, 2, 20, 16), (1, 2, 70, 16), (1, 2, 70, 16), (20, 70))
    keep = bias > 0
    keep[3] = False
    bias[5] = torch.finfo(bias.dtype).min
    ours = tuple(pel.nn.attention(*(upload(x, target) for x in (q, k, v, mask))) for mask in (keep, bias))
    theirs = tuple(reference_attention(q.double(), k.double(), v.double(), mask) for mask in (keep, bias.double()))
    assert_close(ours, theirs, dtype)


def our_gradients(function, *inputs):
    """Of the sum of the result times the last input, by the others."""
    *inputs, seed = inputs
    return tuple(pel.grad(lambda *x: pel.sum(function(*x) * seed), argnums=tuple(range(len(inputs))))(*inputs))


def their_gradients(function, *inputs):
    *inputs, seed = inputs
    inputs = [x.double().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*inputs), inputs, seed.double())


@pytest.mark.parametrize(
    ("dtype", "heads", "shared", "queries", "keys", "depth", "width", "causal"),
    [
        ("float32", 2, 1, 37, 101, 20, 12, True),
        ("float32", 1, 1, 1, 9, 3, 1, False),
        ("float64", 1, 1, 9, 5, 8, 8, True),
        ("bfloat16", 2, 2, 140, 270, 64, 64, True),
        ("bfloat16", 1, 1, 130, 130, 128, 128, True),
        ("float16", 2, 1, 30, 50, 20, 136, False),
    ],
)
def test_attention_gradients(target, dtype, heads, shared, queries, keys, depth, width, causal):
    shapes = (1, heads, queries, depth), (1, shared, keys, depth), (1, shared, keys, width), (1, heads, queries, width)

    def theirs(q, k, v):
        # The queries that see no key would make the reference's gradients NaN.
        blind = max(queries - keys, 0)
        return F.pad(reference_attention(q[:, :, blind:], k, v, causal=causal), (0, 0, blind, 0))

    check(
        target,
        dtype,
        lambda *x: our_gradients(lambda *y: pel.nn.attention(*y, causal=causal), *x),
        lambda *x: their_gradients(theirs, *x),
        *shapes,
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_gradients_under_a_bias_as_low_as_a_float_goes(target, dtype):
    *inputs, bias = draw(dtype, (1, 2, 20, 16), (1, 2, 70, 16), (1, 2, 70, 16), (1, 2, 20, 16), (20, 70))
    bias[5] = torch.finfo(bias.dtype).min
    ours = our_gradients(lambda *x: pel.nn.attention(*x, upload(bias, target)), *(upload(x, target) for x in inputs))
    assert_close(ours, their_gradients(lambda *x: reference_attention(*x, bias.double()), *inputs), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_compilation_serves_every_length(target, dtype):
    def ours(x, w):
        heads = pel.permute_dims(
            pel.reshape(pel.nn.linear(pel.nn.layer_norm(x), w), (1, x.shape[0], 2, 16)), (0, 2, 1, 3)
        )
        return pel.nn.attention(heads, heads, heads, causal=True), pel.nn.softmax(x.T, axis=1), x.T @ x

    def theirs(x, w):
        heads = F.linear(F.layer_norm(x, (24,)), w).reshape(1, len(x), 2, 16).permute(0, 2, 1, 3)
        return reference_attention(heads, heads, heads, causal=True), x.T.softmax(1), x.T @ x

    jitted = pel.jit(ours, dynamic={0: {0: pel.Dim("n", max=300)}})
    for length in (1, 0, 17, 130):
        x, w = draw(dtype, (length, 24), (32, 24))
        inputs = upload(x, target), upload(w / 8, target)
        if length <= 1:  # An empty axis has a capture of its own.
            jitted.compile(*inputs)
        with pel.forbid_compilation():
            result = jitted(*inputs)
        assert_close(result, theirs(x.double(), (w / 8).double()), dtype)


@pytest.mark.parametrize("length", [1, 2, 37, 600])
def test_scan_sort_and_scatter(target, length):
    x = np.random.default_rng(length).integers(-20, 20, (2, length), dtype=np.int32)
    ours = pel.asarray(x, device=target)
    table = pel.zeros((20, 2), dtype=pel.int32, device=target)
    table[ours[0]] = ours.T
    expected = np.zeros((20, 2), dtype=np.int32)
    expected[x[0]] = x.T
    np.testing.assert_array_equal(pel.cumulative_sum(ours, axis=1).numpy(), x.cumsum(1))
    np.testing.assert_array_equal(pel.argsort(ours, axis=1).numpy(), x.argsort(1, kind="stable"))
    np.testing.assert_array_equal(table.numpy(), expected)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf"])
def test_functions_are_within_three_units_in_the_last_place(target, name):
    if target.startswith("interp"):
        pytest.skip("the interpreter evaluates a GPU's functions exactly")
    every_binade = np.arange(0, 2**32, 9973, dtype=np.uint64).astype(np.uint32).view(np.float32)
    x = np.concatenate(
        [every_binade, np.linspace(-105, 90, 200001, dtype=np.float32), np.float32([np.inf, -np.inf, -0.0])]
    )
    if not pel.device(target).feature_verdict("subnormals").permits:
        # Vulkan lets such a driver take a subnormal for zero, as an operand and as a result.
        pair = np.abs([x, getattr(torch, name)(torch.from_numpy(x).double()).numpy()])
        x = x[~((pair > 0) & (pair < np.finfo(np.float32).smallest_normal)).any(axis=0)]
    exact = getattr(torch, name)(torch.from_numpy(x).double())
    rounded = exact.float().numpy()
    got = getattr(pel, name)(pel.asarray(x, device=target)).numpy()
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert (np.abs(got[finite] - exact.numpy()[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= 3


def test_rows_at_computed_positions_are_not_prefetched():
    [table] = draw("float32", (64, 768))
    rows = pel.jit(lambda x: pel.nn.layer_norm(x[pel.arange(48, device="cpu") + 3]))
    want = F.layer_norm(table[3:51].double(), (768,))
    np.testing.assert_allclose(rows(pel.asarray(table, device="cpu")).numpy(), want, atol=2e-5)
