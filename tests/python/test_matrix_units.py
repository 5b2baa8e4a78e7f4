"""Products and attention on the matrix units of subgroup scope. PELLUCID_CUDA_TARGET=sm_80 runs them on Hopper too."""

import itertools

import numpy as np
import pellucid as pel
import pytest
import torch
import torch.nn.functional as F
from conftest import opened
from test_families import assert_close, check, draw, our_gradients, reference_attention, their_gradients, upload


@pytest.fixture(params=["interp:sm_80", "interp:metal", "cuda"])
def unit(request):
    return opened(request).name


@pytest.fixture
def nvidia(unit):
    if unit == "INTERP:metal":
        pytest.skip("Metal has no such instruction")
    return unit


@pytest.fixture(params=["interp:sm_80", "interp:metal", "interp:vulkan", "cuda", "vulkan"])
def any_unit(request):
    """Also the units of Vulkan, whose table has float16 alone. A driver may have none, or too few registers."""
    return opened(request).name


def instructions_of(function, *arguments):
    """The result, and the matrix instructions that its kernels were compiled for."""
    pel.record_decisions()
    try:
        result = function(*arguments).numpy()
        return result, {decision.chose for decision in pel.decisions() if decision.site == "matrix"}
    finally:
        pel.stop_recording_decisions()


def decided(site, function):
    """What was chosen at that site while the function's results were computed."""
    pel.record_decisions()
    try:
        pel.eval(function())
        return [decision.chose for decision in pel.decisions() if decision.site == site]
    finally:
        pel.stop_recording_decisions()


def on_a_unit(chosen):
    return bool(chosen) and "fma" not in chosen


def has_matrices(name, dtype):
    """A Vulkan driver may list no product of that type."""
    sums = {pel.int8: pel.int32, pel.uint8: pel.uint32}.get(dtype, pel.float32)
    shapes = itertools.product((8, 16), (8, 16), (8, 16, 32))
    configs = (pel.MatrixConfig(*shape, dtype, dtype, sums, sums) for shape in shapes)
    return name != "VULKAN" or any(pel.device(name).matrix_verdict(config).permits for config in configs)


def every_layout(a, at, b, bt):
    return a @ b, a @ bt.T, at.T @ b, at.T @ bt.T


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k"), [("bfloat16", 40, 72, 200), ("float16", 33, 21, 45), ("float16", 18, 12, 70)]
)
def test_products_in_every_layout(any_unit, dtype, m, n, k):
    check(any_unit, dtype, every_layout, every_layout, (m, k), (k, m), (k, n), (n, k))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(("m", "n", "k"), [(48, 32, 160), (19, 23, 37)])
@pytest.mark.parametrize("any_unit", ["interp:sm_80", "interp:vulkan", "cuda", "vulkan"], indirect=True)
def test_bytes_are_multiplied_exactly(any_unit, dtype, m, n, k):
    rng = np.random.default_rng(k)
    arrays = [rng.integers(0, 256, shape).astype(dtype) for shape in ((m, k), (k, m), (k, n), (n, k))]
    ours = [pel.asarray(x, device=any_unit) for x in arrays]
    wide = every_layout(*(pel.astype(x, pel.int32) for x in ours))
    for got, want in zip(wide, every_layout(*(x.astype(np.int32) for x in arrays)), strict=True):
        values, used = instructions_of(lambda x: x, got)
        np.testing.assert_array_equal(values, want)
        assert on_a_unit(used) or not has_matrices(any_unit, ours[0].dtype)
    np.testing.assert_array_equal((ours[0] @ ours[2]).numpy(), arrays[0] @ arrays[2])


def test_tf32_is_opt_in_and_rounds_to_nearest(nvidia):
    x = pel.asarray(np.full((24, 40), 1 + 3 * 2**-12, dtype=np.float32), device=nvidia)
    identity = pel.asarray(np.eye(40, dtype=np.float32), device=nvidia)
    exact, used = instructions_of(pel.matmul, x, identity)
    assert (exact == 1 + 3 * 2**-12).all() and used == {"fma"}
    with pel.numerics(tf32=True):
        rounded, used = instructions_of(pel.matmul, x, identity)
    assert (rounded == 1 + 2**-10).all() and used == {"mma.sync"}


@pytest.mark.parametrize(
    ("dtype", "policy"), [(np.float32, {"tf32": True}), (np.float16, {"fp16_accumulate": "narrow"})]
)
def test_the_oracle_allows_what_the_policy_does(unit, dtype, policy):
    rng = np.random.default_rng(1)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in ((24, 56), (56, 24), (56, 40), (40, 56))]
    ours = [pel.asarray(x, device=unit) for x in arrays]
    with pel.numerics(**policy):
        assert pel.verify(every_layout, *ours).ok
        results = every_layout(*ours)
    for got, want in zip(results, every_layout(*(torch.from_numpy(x).double() for x in arrays)), strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=0, atol=0.06)


@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "keys", "size", "causal"),
    [("float16", 1, 70, 150, 32, True), ("float16", 1, 40, 24, 128, True), ("float16", 1, 30, 50, 21, False)],
)
def test_attention(any_unit, dtype, heads, queries, keys, size, causal):
    inputs = draw(dtype, (1, heads, queries, size), (1, 1, keys, size), (1, 1, keys, size))
    result = pel.nn.attention(*(upload(x, any_unit) for x in inputs), causal=causal)
    _, used = instructions_of(pel.astype, result, pel.float32)
    assert on_a_unit(used) or any_unit == "VULKAN"
    assert_close(result, reference_attention(*(x.double() for x in inputs), causal=causal), dtype)


def test_attention_with_a_mask_that_hides_a_whole_row(nvidia):
    q, k, v, bias = draw("bfloat16", (1, 1, 20, 16), (1, 1, 16, 70), (1, 1, 16, 70), (20, 70))
    keep = bias > 0
    keep[3] = False
    ours = pel.nn.attention(upload(q, nvidia), upload(k, nvidia).mT, upload(v, nvidia).mT, upload(keep, nvidia))
    assert_close(ours, reference_attention(q.double(), k.double().mT, v.double().mT, keep), "bfloat16")


@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "keys", "depth", "width", "causal"),
    [("float16", 1, 72, 80, 16, 16, True), ("float16", 2, 30, 45, 21, 40, False)],
)
def test_attention_gradients(any_unit, dtype, heads, queries, keys, depth, width, causal):
    inputs = draw(
        dtype, (1, heads, queries, depth), (1, 1, keys, depth), (1, 1, keys, width), (1, heads, queries, width)
    )

    def ours():
        gradients = our_gradients(
            lambda *x: pel.nn.attention(*x, causal=causal), *(upload(x, any_unit) for x in inputs)
        )
        assert_close(gradients, their_gradients(lambda *x: reference_attention(*x, causal=causal), *inputs), dtype)
        return gradients

    assert on_a_unit(decided("matrix", ours)) or any_unit == "VULKAN"


def test_attention_and_its_gradients_at_any_length_under_a_bias(nvidia):
    def ours(q, k, seed, bias):
        return our_gradients(lambda q, k: pel.nn.attention(q, k.mT, k.mT, bias, causal=True), q, k, seed)

    length = pel.Dim("length", min=1, max=200)
    jitted = pel.jit(ours, dynamic={0: {2: length}, 1: {3: length}, 2: {2: length}, 3: {0: length, 1: length}})
    for n in (3, 70):
        q, k, seed, bias = draw("bfloat16", (1, 1, n, 16), (1, 1, 16, n), (1, 1, n, 16), (n, n))

        def theirs(q, k, bias=bias):
            return reference_attention(q, k.mT, k.mT, bias.double(), causal=True)

        result = jitted(*(upload(x, nvidia) for x in (q, k, seed, bias)))
        assert_close(result, their_gradients(theirs, q, k, seed), "bfloat16")


def test_a_deep_product_is_split_and_keeps_its_epilogue(any_unit):
    x, w, bias = draw("float16", (18, 2048), (20, 2048), (20,))

    def ours():
        result = pel.nn.relu(pel.nn.linear(*(upload(each, any_unit) for each in (x, w, bias))))
        assert_close(result, F.linear(x.double(), w.double(), bias.double()).relu(), "float16")
        return result

    assert decided("split", ours) or any_unit == "CUDA"


def test_whole_vectors_of_narrow_results_meet_their_own_bias_and_residual(nvidia):
    def ours(x, w, bias, rest):
        return pel.nn.linear(x, w, bias) + rest

    def theirs(x, w, bias, rest):
        return F.linear(x, w, bias) + rest

    # Enough tiles that each subgroup gets four fragments side by side, and edges on both axes.
    check(nvidia, "bfloat16", ours, theirs, (9, 122, 32), (488, 32), (488,), (9, 122, 488))


def test_two_results_leave_one_product(unit):
    def ours(x, w, rest):
        hidden = pel.nn.linear(x, w)
        return hidden, pel.nn.gelu(hidden) + rest

    def theirs(x, w, rest):
        return F.linear(x, w), F.gelu(F.linear(x, w)) + rest

    check(unit, "bfloat16", ours, theirs, (2, 19, 40), (24, 40), (2, 19, 24))


def test_a_padded_convolution(any_unit):
    x, w = draw("float16", (1, 8, 7, 7), (16, 8, 3, 3))

    def ours():
        result = pel.nn.conv2d(upload(x, any_unit), upload(w, any_unit), padding=1)
        assert_close(result, F.conv2d(x.double(), w.double(), padding=1), "float16")
        return result

    assert on_a_unit(decided("matrix", ours)) or not has_matrices(any_unit, pel.float16)
