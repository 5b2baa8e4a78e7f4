"""Gradients against PyTorch and finite differences, and what the transforms promise."""

import re

import numpy as np
import pellucid as pel
import pytest
import torch
import torch.nn.functional as F
from op_cases import normal, put
from pellucid import nn

ROWS = np.array([2, 0, 2, -1])
PICKS = np.array([[0, 3], [1, 1], [-1, 3]])


def torch_put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def unary(names, argument="x"):
    return " + ".join(f"{i + 1} * xp.{name}({argument})" for i, name in enumerate(names.split()))


# Our expression, PyTorch's if it differs, and the shapes of x, y and z.
CASES = [
    (unary("exp expm1 sin cos tan tanh sinh cosh erf square negative abs"), None, [(7,)]),
    (unary("atan asinh floor ceil round trunc sign"), None, [(7,)]),
    (unary("log log2 log10 log1p sqrt rsqrt reciprocal acosh", "x * x + 1.5"), None, [(7,)]),
    (unary("asin acos atanh", "x / 4"), None, [(7,)]),
    (unary("atan2 hypot logaddexp maximum minimum copysign remainder divide subtract", "x, y"), None, [(2, 4), (4,)]),
    ("(x * x + 1) ** y + x**3 + 2**x + (y * y) ** 0.5", None, [(2, 4), (4,)]),
    (
        unary("add multiply pow floor_divide", "x * x + 1, y"),
        "x * x + 1 + y + 2 * (x * x + 1) * y + 3 * (x * x + 1) ** y + 4 * ((x * x + 1) // y).detach()",
        [(2, 4), (4,)],
    ),
    (
        unary("exp2 positive real conj") + " + xp.fma(x, y, x * x)",
        unary("exp2 positive real conj") + " + x * y + x * x",
        [(5,), (5,)],
    ),
    ("xp.nextafter(x, 9.0) + xp.astype(x, xp.float64) + xp.asarray(x)", "3 * x", [(5,)]),
    ("xp.where(x > 0, x * y, y) + xp.clip(x, -0.5, 0.5)", None, [(3, 4), (3, 1)]),
    (unary("relu sigmoid silu softplus gelu elu leaky_relu").replace("xp", "nn"), None, [(9,)]),
    ("nn.gelu(x, approximate='tanh') + nn.softmax(x, 0) + nn.log_softmax(x, -1)", None, [(3, 5)]),
    (unary("sum mean prod logsumexp", "x, axis=1"), None, [(3, 4)]),
    ("xp.max(x, axis=0) + xp.min(x) + xp.std(x, axis=0)", "x.amax(0) + x.min() + x.std(0, correction=0)", [(3, 4)]),
    ("xp.cumulative_sum(x, axis=0) + xp.cumulative_prod(x, axis=1)", "x.cumsum(0) + x.cumprod(1)", [(3, 4)]),
    ("xp.sort(x, axis=1)", "x.sort(1).values", [(3, 4)]),
    (
        "xp.topk(x, 2)[0] + xp.var(x, axis=1, keepdims=True)",
        "x.topk(2)[0] + x.var(1, correction=0, keepdim=True)",
        [(3, 4)],
    ),
    ("xp.pad(x, [(1, 0), (2, 1)], value=3) ** 2", "nn.pad(x, (2, 1, 1, 0), value=3) ** 2", [(2, 3)]),
    (
        "xp.roll(x, 2, axis=1) * xp.flip(x, axis=0) + xp.tril(x) + 2 * xp.triu(x, k=1)",
        "x.roll(2, 1) * x.flip(0) + x.tril() + 2 * x.triu(1)",
        [(3, 4)],
    ),
    ("xp.repeat(xp.diff(x, axis=0), 2, axis=1) ** 2", "x.diff(dim=0).repeat_interleave(2, 1) ** 2", [(3, 2)]),
    (
        "xp.stack(xp.unstack(x)[::-1], axis=1) * xp.split(y, 2)[1]",
        "xp.stack(x.unbind()[::-1], 1) * y.chunk(2)[1]",
        [(2, 3), (4,)],
    ),
    (
        "xp.moveaxis(x, 0, 2) * xp.swapaxes(xp.permute_dims(x, (2, 1, 0)), 0, 1) + xp.matrix_transpose(x)",
        "x.moveaxis(0, 2) * x.permute(2, 1, 0).swapaxes(0, 1) + x.mT",
        [(2, 2, 2)],
    ),
    (
        "xp.broadcast_to(xp.expand_dims(xp.squeeze(x, 0), axis=1), (3, 3)) * xp.broadcast_arrays(x, x.T)[0]"
        " + xp.meshgrid(x[0], x[0] ** 2)[1]",
        "x.T * x + x.T ** 2",
        [(1, 3)],
    ),
    (
        "xp.take(x, t(ROWS), axis=0) * nn.embedding(t(ROWS % 3), xp.reshape(y, (3, 2)))",
        "x[t(ROWS)] * y.reshape(3, 2)[t(ROWS)]",
        [(3, 2), (6,)],
    ),
    ("x[1:, ::2] + x[:2, 1:3] * x[0, -1]", None, [(3, 4)]),
    ("x[::-2, ::-1]", "x.flip(0, 1)[::2]", [(4, 3)]),
    ("xp.concat([x, y, x], axis=1).T + xp.tile(y, (1, 4)).reshape(8, 3)", None, [(3, 3), (3, 2)]),
    ("x[t(ROWS)] + x[:, t(ROWS)].T", None, [(3, 3)]),
    ("xp.take_along_axis(x, t(PICKS), axis=1)", "x.gather(1, t(PICKS % 4))", [(3, 4)]),
    ("put(x, (slice(1, None), slice(0, 4, 2)), y)", None, [(3, 4), (2,)]),
    ("put(x, t(ROWS), y)", "put(x, t(ROWS[[1, 3]]), y[[1, 3]])", [(3, 2), (4, 2)]),
    ("x @ y + x @ (y * y) + xp.einsum('bij,jk->ik', x, y)", None, [(2, 3, 4), (4, 2)]),
    (
        "xp.matmul(x, y) * xp.tensordot(x, y, axes=1) + xp.vecdot(x, y.T)",
        "(x @ y) ** 2 + (x * y.T).sum(-1)",
        [(3, 4), (4, 3)],
    ),
    ("nn.huber_loss(x, y, 'none', 0.75)", "nn.huber_loss(x, y, 'none', 0.75)", [(3, 4), (3, 4)]),
    ("nn.cross_entropy(x, nn.softmax(y, -1))", None, [(4, 5), (4, 5)]),
    ("nn.linear(x, y, z)", None, [(2, 3, 4), (5, 4), (5,)]),
    (
        "nn.layer_norm(x, y, z) + nn.rms_norm(x, y)",
        "nn.layer_norm(x, [5], y, z) + nn.rms_norm(x, [5], y, 1e-5)",
        [(3, 5), (5,), (5,)],
    ),
    ("nn.group_norm(x, 2, y, z) + nn.batch_norm(x, None, None, y, z, True)", None, [(2, 4, 3), (4,), (4,)]),
    ("nn.cross_entropy(x, t(ROWS), ignore_index=-1, label_smoothing=0.1)", None, [(4, 5)]),
    (
        "nn.mse_loss(x, y) + nn.l1_loss(x, y) + nn.binary_cross_entropy_with_logits(x, y.T.T / 9)",
        None,
        [(3, 4), (3, 4)],
    ),
    (
        "nn.attention(x, y, y * y, causal=True)",
        "nn.scaled_dot_product_attention(x, y, y * y, is_causal=True, enable_gqa=True)",
        [(1, 4, 3, 2), (1, 2, 3, 2)],
    ),
    ("nn.attention(x, y, y, z)", "nn.scaled_dot_product_attention(x, y, y, z)", [(2, 3, 4), (2, 5, 4), (3, 5)]),
    ("nn.conv1d(x, y, z, stride=3, padding=4, dilation=2)", None, [(2, 9), (3, 2, 2), (3,)]),
    ("nn.conv2d(x, y, z, padding=1)", None, [(2, 2, 4, 5), (3, 2, 3, 3), (3,)]),
    ("nn.conv2d(x, y, None, (2, 1), (1, 0), (1, 2), 2)", None, [(2, 4, 6, 5), (6, 2, 3, 2)]),
    ("nn.conv2d(x, y, stride=2, groups=3)", None, [(1, 3, 5, 4), (3, 1, 2, 1)]),
    ("nn.conv_transpose2d(x, y, z, (2, 1), (1, 3), (1, 0), 2, (1, 2))", None, [(2, 4, 3, 6), (4, 3, 3, 2), (6,)]),
    ("nn.max_pool2d(x, 2) + nn.avg_pool2d(x, 2)", None, [(2, 2, 5, 4)]),
    ("nn.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True)", None, [(1, 2, 6, 5)]),
    ("nn.avg_pool2d(x, 3, 2, 1, True) + 2 * nn.avg_pool2d(x, 3, 2, 1, True, False)", None, [(1, 2, 6, 5)]),
]


# Functions whose results do not depend smoothly on a float, and those that are no array functions.
WITHOUT_GRADIENT = re.compile(
    r"all|any|arange|arg.*|bit.*|broadcast_shapes|can_cast|count_nonzero|(not_)?equal|empty.*|eye|[fi]info|from_dlpack"
    r"|full.*|greater.*|imag|is.*|less.*|linspace|logical_.*|nonzero|ones.*|result_type|searchsorted|signbit|unique_.*|zeros.*"
    r"|autocast|check.*|configuration|counters|.*decisions.*|devices?|eval|explain|export|forbid_compilation|jit|kernel"
    r"|.*grad.*|load|.*memory.*|numerics|pipeline_stats|.*_plans|.*profile|save|.*thread.*|tune|verify"
)


def test_the_table_has_every_differentiable_function():
    used = set(re.findall(r"(?:xp|nn)\.(\w+)\(", " ".join(case[0] for case in CASES))) | {"dropout"}
    public = [
        name
        for space in (pel, nn)
        for name in getattr(space, "__all__", dir(space))
        if name[0].islower() and callable(getattr(space, name))
    ]
    assert [name for name in public if name not in used and not WITHOUT_GRADIENT.fullmatch(name)] == []


def test_the_gradient_of_dropout_is_its_own_mask(device):
    x = pel.ones(200, device=device)
    gradient, y = pel.grad(lambda x: (pel.sum(y := nn.dropout(x, 0.5)), y), has_aux=True)(x)
    assert gradient.tolist() == y.tolist()
    assert set(y.tolist()) == {0, 2}


def our_function(source, device):
    names = {"xp": pel, "nn": nn, "put": put, "t": lambda x: pel.asarray(x, device=device)}
    return lambda *values: eval(source, globals() | names | dict(zip("xyz", values, strict=False)))


def torch_function(source):
    names = {"xp": torch, "nn": F, "put": torch_put, "t": torch.as_tensor}
    return lambda *values: eval(source, globals() | names | dict(zip("xyz", values, strict=False)))


@pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES, ids=[case[0][:50] for case in CASES])
def test_gradients_agree(ours, theirs, shapes, device):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in shapes]
    directions = [random.standard_normal(shape) for shape in shapes]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = torch_function(theirs or ours)(*leaves)
    weights = random.standard_normal(expected.shape)
    gradients = torch.autograd.grad(expected, leaves, torch.tensor(weights))

    def tensors(values):
        return [pel.asarray(value, device=device) for value in values]

    def loss(inputs):
        result = our_function(ours, device)(*inputs)
        return pel.sum(result * pel.asarray(weights, device=device)), result

    (_, result), found = pel.value_and_grad(loss, has_aux=True)(tensors(arrays))
    np.testing.assert_allclose(np.asarray(result), expected.detach(), rtol=1e-9, atol=1e-11)
    for mine, reference in zip(found, gradients, strict=True):
        np.testing.assert_allclose(np.asarray(mine), reference, rtol=1e-9, atol=1e-11)
    if device.lower() != "interp":
        return

    def slope(inputs):
        pairs = zip(pel.grad(loss, has_aux=True)(inputs)[0], tensors(directions), strict=True)
        return sum(pel.sum(gradient * direction) for gradient, direction in pairs)

    def difference(function):
        ends = [tensors([a + h * d for a, d in zip(arrays, directions, strict=True)]) for h in (1e-6, -1e-6)]
        return (function(ends[0]).item() - function(ends[1]).item()) / 2e-6

    first, second = pel.value_and_grad(slope)(tensors(arrays))
    assert first.item() == pytest.approx(difference(lambda inputs: loss(inputs)[0]), rel=1e-5, abs=1e-6)
    curvature = sum(np.sum(np.asarray(each) * direction) for each, direction in zip(second, directions, strict=True))
    assert curvature == pytest.approx(difference(slope), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("source", "at", "expected"),
    [
        ("xp.where(x > 0, xp.sqrt(xp.where(x > 0, x, 1)), 3 * x)", [-9, 16], [3, 0.125]),
        ("nn.softplus(x)", [-300, 0, 300], [0, 0.5, 1]),
        ("nn.sigmoid(x)", [-300, 0, 300], [0, 0.25, 0]),
        ("nn.silu(x) + nn.elu(x)", [-300, 0, 300], [0, 1.5, 2]),
        ("nn.gelu(x, 'tanh')", [-25, 25], [0, 1]),
        ("xp.take(x, t([3, 1, 3, 3])) * t([1, 2, 4, 8])", [0, 0, 0, 0], [0, 2, 0, 13]),
        ("nn.relu(x) + xp.abs(x) + xp.sign(x) + xp.maximum(x, 0) + 2 * xp.clip(x, 0, 1)", [0], [2.5]),
        ("xp.expm1(x) + xp.log1p(x) + xp.atan(x) + xp.asinh(x) + xp.sinh(x) + xp.log2(x + 1) * 0", [0], [5]),
        ("xp.max(x)", [2, 1, 2], [0.5, 0, 0.5]),
        ("nn.max_pool2d(x.reshape(1, 2, 2), 2)", [1, 2, 2, 2], [0, 1, 0, 0]),
        ("xp.prod(x)", [2, 0, 3], [0, 6, 0]),
        ("xp.cumulative_prod(x)", [2, 0, 3, 0], [1, 8, 0, 0]),
        ("x * xp.stop_gradient(x)", [3], [3]),
        (
            "nn.attention(*[x.reshape(2, 1) * s for s in (0, 0, 1)], t([[True, True], [False, False]]))",
            [2, 6],
            [0.5, 0.5],
        ),
    ],
)
def test_gradients_at_edges(source, at, expected, device):
    function = our_function(source, device)
    found = pel.grad(lambda x: pel.sum(function(x)))(pel.asarray(at, dtype=pel.float32, device=device))
    np.testing.assert_allclose(np.asarray(found), expected, atol=1e-6)


def test_arguments_with_one_value_stay_apart():
    x = pel.asarray(3.0)
    found = pel.grad(lambda a, b: a * a * b["b"] * x, argnums=(0, 1))(x, {"b": x})
    assert (found[0].item(), found[1]["b"].item()) == (54, 27)
    assert pel.grad(lambda a: a * pel.grad(lambda b: a + b)(a))(x).item() == 1
    assert pel.grad(pel.grad(pel.grad(lambda a: a**4)))(2.0).item() == 48


def test_reading_a_value_does_not_cut_the_gradient():
    def function(x):
        y = x * x
        pel.eval(y)
        return y * 2 if y.item() > 1 and (y + 1).item() > 1 else y

    assert pel.grad(function)(3.0).item() == 12


def test_grad_and_jit_nest_both_ways():
    x = pel.asarray([1.0, 2.0, 3.0])
    cubes = pel.jit(lambda x: pel.sum(x[1:] ** 3))
    cubes(x)
    assert pel.grad(cubes)(x).tolist() == [0, 12, 27]
    dynamic = pel.jit(pel.grad(cubes), dynamic={0: {0: pel.Dim("n", max=8)}})
    assert dynamic(x).tolist() == [0, 12, 27]
    with pel.forbid_compilation():
        assert dynamic(pel.asarray([1.0, 4.0])).tolist() == [0, 48]


def test_a_custom_gradient_replaces_the_definition():
    rounded = pel.custom_gradient(lambda x, y: pel.round(x) * y, lambda inputs, output, seed: (seed * inputs[1], None))
    gradient = pel.grad(lambda x, y: rounded(x, y) * 2, argnums=(0, 1))
    x, y = pel.asarray(1.25), pel.asarray(5.0)
    assert rounded(x, y).item() == 5
    assert [g.item() for g in gradient(x, y)] == [g.item() for g in pel.jit(gradient)(x, y)] == [10, 0]
    with pytest.raises(pel.ValueError, match="has the shape"):
        pel.grad(pel.custom_gradient(pel.sum, lambda inputs, output, seed: seed))(pel.ones(3))
    with pytest.raises(pel.TypeError, match="a tuple, not one tensor"):
        pel.custom_gradient(lambda x: (x, x), lambda inputs, output, seed: seed)(pel.ones(3))


def test_autocast_rounds_products_and_keeps_float32_gradients(target):
    x, weight = normal(1, 1, 16, 64), normal(64, 64) / 8

    def loss(weight):
        y = nn.linear(pel.asarray(x, device=target), weight)
        return nn.mse_loss(nn.attention(y, y, y, causal=True), y * 0), y

    step = pel.jit(pel.grad(loss, has_aux=True))
    with pel.autocast(pel.bfloat16):
        found, y = step(pel.asarray(weight, device=target))
    leaf = torch.tensor(weight, requires_grad=True)
    z = F.linear(torch.tensor(x), leaf)
    F.scaled_dot_product_attention(z, z, z, is_causal=True).square().mean().backward()
    assert (found.dtype, y.dtype) == (pel.float32, pel.bfloat16)
    assert np.linalg.norm(np.asarray(found) - leaf.grad.numpy()) < 0.02 * np.linalg.norm(leaf.grad)


def test_each_of_many_joined_parts_gets_its_own_piece():
    ends = np.cumsum([1 + i % 3 for i in range(100)])
    weights = np.arange(ends[-1], dtype=np.float32)
    pieces = np.split(weights, ends[:-1])
    parts = [pel.zeros(piece.shape, device="interp") for piece in pieces]
    slopes = pel.grad(lambda parts: pel.sum(pel.concat(parts) * pel.asarray(weights, device="interp")))(parts)
    for slope, piece in zip(slopes, pieces, strict=True):
        np.testing.assert_array_equal(slope.numpy(), piece)


def test_autocast_is_part_of_a_signature():
    x = pel.ones((2, 2))
    product = pel.jit(lambda x: x @ x)
    with pel.autocast(pel.bfloat16):
        assert product(x).dtype == pel.bfloat16
    assert product(x).dtype == pel.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pel.grad(lambda x: x)(pel.ones(2)), "one number"),
        (lambda: pel.grad(pel.sum)(pel.arange(2)), "only floats"),
        (lambda: pel.grad(lambda x: 1.0)(1.0), "return a tensor"),
        (lambda: pel.grad(pel.sum, argnums=1)(1.0), "argnums"),
        (lambda: pel.grad(lambda x: x.to("interp"))(pel.ones((), device="cpu")), "cannot pass"),
        (lambda: nn.conv2d(pel.ones((1, 2, 4, 4)), pel.ones((1, 3, 2, 2))), "in / groups"),
        (lambda: nn.conv2d(pel.ones((1, 1, 2, 2)), pel.ones((1, 1, 3, 3))), "does not fit"),
        (lambda: nn.max_pool2d(pel.ones((1, 1, 2, 2)), 2, stride=0), "stride"),
        (lambda: pel.autocast(pel.float32).__enter__(), "bfloat16 or float16"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(pel.Error, match=message):
        call()
