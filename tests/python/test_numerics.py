"""Inputs that other systems got wrong."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pellucid as pel
import pytest
from pellucid import nn

inf, nan = np.inf, np.nan
Make = Callable[..., pel.Tensor]


@pytest.fixture
def array(device: str) -> Make:
    return lambda values, dtype=pel.float32: pel.asarray(values, dtype, device)


@pytest.fixture(params=["stored", "fused"])
def given(array: Make, request: pytest.FixtureRequest) -> Make:
    """Makes an input that is in memory, or one that is still to be computed by the kernel that uses it."""
    if request.param == "stored":
        return array
    return lambda values, dtype=pel.float32: pel.flip(array(np.flip(np.asarray(values)), dtype)) * 1


def assert_equal(actual: Any, expected: Any) -> None:
    pel.eval(actual)
    for ours, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours.numpy(), wanted)


def test_nan_wins_every_extreme(given: Make) -> None:
    few = given([2, 8, nan, -1, nan])
    many = given(np.where(np.arange(1000) == 777, nan, 0))
    functions = (pel.max, pel.min, pel.argmax, pel.argmin)
    assert_equal([f(x) for x in (few, many) for f in functions], [nan, nan, 2, 2, nan, nan, 777, 777])


@pytest.mark.parametrize("length", [2, 64, 5000])
def test_a_sum_of_negative_zeros_is_positive(array: Make, length: int) -> None:
    zeros = np.full((3, length), -0.0, np.float32)
    assert_equal([pel.signbit(pel.sum(array(zeros), axis=1))], [np.signbit(zeros.sum(axis=1))])


def test_activations_survive_large_inputs(given: Make) -> None:
    x = given([-300, 0, 300])
    np.testing.assert_allclose(nn.softplus(x), [0, 0.6931472, 300], rtol=1e-7)
    assert_equal([nn.sigmoid(x), nn.gelu(given([-25, 25]), approximate="tanh")], [[0, 0.5, 1], [0, 25]])


def test_gradients_stay_finite_and_add_up(given: Make, array: Make) -> None:
    def slope(function: Make, at: list[float]) -> pel.Tensor:
        return pel.grad(lambda x: pel.sum(function(x)))(given(at))

    rows, weights = array([3, 1, 3, 3], pel.int64), given([1, 2, 4, 8])
    found = [
        slope(lambda x: pel.where(x > 0, pel.sqrt(pel.where(x > 0, x, 1)), 3 * x), [-9, 16]),
        slope(nn.softplus, [-300, 0, 300]),
        slope(nn.sigmoid, [-300, 0, 300]),
        slope(lambda x: nn.gelu(x, approximate="tanh"), [-25, 25]),
        slope(lambda x: pel.take(x, rows) * weights, [5, 6, 7, 8]),
    ]
    assert_equal(found, [[3, 0.125], [0, 0.5, 1], [0, 0.25, 0], [0, 1], [0, 2, 0, 13]])


def test_softmax_of_minus_infinity(given: Make) -> None:
    rows = [nn.softmax(given([-inf] * length)) for length in (3, 64, 65)]
    assert_equal([*rows, nn.softmax(given([-inf, 2, 2]))], [nan, nan, nan, [0, 0.5, 0.5]])


def test_a_query_without_keys_gives_zeros(given: Make, array: Make) -> None:
    zeros, v = given(np.zeros((1, 1, 2, 2))), given([[[[2, 4], [6, 12]]]])
    keep = array([[1, 1], [0, 0]], pel.bool)
    masks = (keep, pel.where(keep, 0, -inf))
    assert_equal([nn.attention(zeros, zeros, v, mask)[0, 0] for mask in masks], [[[4, 8], [0, 0]]] * 2)
    assert_equal([nn.attention(zeros, zeros[:, :, :0], v[:, :, :0])], [0])
    spelled_out = nn.softmax(pel.where(keep, zeros @ zeros.mT, -inf)) @ v
    assert_equal([spelled_out[0, 0]], [[[4, 8], [nan, nan]]])
    slopes = pel.grad(lambda *qkv: pel.sum(nn.attention(*qkv, keep)), argnums=(0, 1, 2))(zeros, zeros, v)
    assert_equal(slopes, [0, 0, 0.5])


@pytest.mark.parametrize("dtype", [pel.int32, pel.float32], ids=str)
def test_division_rounds_down(given: Make, dtype: pel.DType) -> None:
    a, b = given([-9, 9, -9, 9, -8], dtype), given([4, -4, -4, 4, 4], dtype)
    assert_equal([a // b, a % b], [[-3, -3, 2, 2, -2], [3, -3, -1, 1, 0]])


@pytest.mark.parametrize("dtype", [pel.float32, pel.float64], ids=str)
def test_a_quotient_with_a_constant_zero(array: Make, dtype: pel.DType) -> None:
    x = array([0, 2, -2, nan], dtype)
    assert_equal([x / 0, 0 / x, 1 / (0 / x)], [[nan, inf, -inf, nan], [nan, 0, 0, nan], [nan, inf, -inf, nan]])


def test_sine_of_a_large_angle(given: Make) -> None:
    x = given([2.0**30])
    np.testing.assert_allclose(pel.concat([pel.sin(x), pel.cos(x)]), [-0.6173264, 0.7867071], rtol=2e-7)


def test_float16_accumulates_in_float32(given: Make) -> None:
    dot = given([200] * 4, pel.float16) @ given([250, 250, -250, -249], pel.float16)
    assert_equal([pel.mean(given([400] * 512, pel.float16)), dot], [400, 200])


def test_a_float32_product_keeps_every_bit(given: Make) -> None:
    assert_equal([given(np.full((128, 128), 1 + 2**-12)) @ given(np.eye(128))], [1.000244140625])


def test_a_cast_that_the_user_wrote_rounds(given: Make) -> None:
    assert_equal([given([1.003, 259, 3.14159]).astype(pel.bfloat16).astype(pel.float32) * 2], [[2, 520, 6.28125]])


def test_a_constant_keeps_its_bits(given: Make) -> None:
    assert pel.jit(lambda x: x * (1 / 7))(given([1])).numpy().view(np.uint32).tolist() == [0x3E124925]


@pytest.mark.parametrize("count", [6, 2**21])
def test_a_shift_reads_nothing_that_it_overwrote(array: Make, count: int) -> None:
    values = np.arange(count, dtype=np.float32) * 2 + 3
    x = array(values)
    x[2:] = x[:-2]
    assert_equal([x], [np.concatenate([values[:2], values[:-2]])])


@pytest.mark.parametrize("first", ["x", "y"])
def test_a_write_leaves_lazy_results_alone(array: Make, first: str) -> None:
    x = array([4, 5, 6])
    y = 2 * x
    x[1] = 100
    pel.eval(x if first == "x" else y)
    assert (x.tolist(), y.tolist()) == ([4, 100, 6], [8, 10, 12])


def test_a_filter_may_be_a_view(given: Make) -> None:
    image, filters = given(np.arange(1, 10).reshape(1, 1, 3, 3)), given(np.arange(1, 9).reshape(1, 1, 2, 4))
    assert_equal([nn.conv2d(image, filters[..., 1::2])[0, 0]], [[[74, 94], [134, 154]]])


def test_results_of_earlier_replays_stay(given: Make) -> None:
    triple = pel.jit(lambda x: 3 * x)
    assert_equal([triple(given([i])) for i in range(1, 6)], [[3], [6], [9], [12], [15]])


def test_a_host_scalar_is_read_by_each_call(given: Make) -> None:
    f = pel.jit(lambda x, s: pel.minimum(x, s) * s)
    assert_equal([f(given([1, 10]), s) for s in (2, 3, 5, 0.5)], [[2, 4], [3, 9], [5, 25], [0.25, 0.25]])


def test_kernels_of_different_types_are_not_confused(given: Make) -> None:
    for values, dtype in (([200, 3], pel.uint8), ([-56, 3], pel.int8), ([700, 3], pel.uint16)):
        assert (given(values, dtype).astype(pel.int32) * 2).tolist() == [2 * value for value in values]


def test_more_elements_than_32_bits_count(device: str) -> None:
    if device == "INTERP":
        pytest.skip("the interpreter holds 8 bytes for each element of each node")
    x = pel.ones(2**31 + 8, pel.uint8, device)
    x[-1] = 5
    pel.eval(x)
    assert_equal([pel.sum(x, dtype=pel.int64), pel.argmax(x)], [2147483660, 2147483655])


def test_more_batches_than_a_grid_axis_holds(given: Make) -> None:
    b = np.arange(70000)
    assert_equal([(given(np.stack([b, b * 0 + 1], 1)[:, None]) @ given([[2], [1]]))[:, 0, 0]], [2 * b + 1])


def test_forty_inputs(given: Make) -> None:
    parts = [given([i]) for i in range(40)]
    assert_equal([pel.concat(parts), sum(parts)], [np.arange(40), [780]])


def test_a_long_lazy_chain(array: Make) -> None:
    def chain(x: pel.Tensor) -> pel.Tensor:
        for _ in range(300000):
            x = x + 1
        return x

    dropped = chain(array([0]))
    del dropped
    assert chain(array([0])).tolist() == [300000]
    assert pel.grad(lambda x: pel.sum(chain(x)))(array([0])).tolist() == [1]


def test_a_16_bit_argmax_finds_a_value_that_was_rounded(given: Make) -> None:
    x = given(np.linspace(0, 1, 3000), pel.bfloat16) * 1.001
    position = pel.argmax(x).item()
    assert position == np.argmax(x.numpy().astype(np.float32))
