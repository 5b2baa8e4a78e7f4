"""Work on the tensors that a jitted function captures is done once, and again when they change."""

import numpy as np
import pellucid as pel
import pytest
from pellucid import nn


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def assert_product(got, x, weight):
    np.testing.assert_allclose(got.numpy(), x.astype(np.float64) @ weight.T, rtol=0, atol=2e-5 * weight.shape[1] ** 0.5)


def launches_of(work):
    before = pel.counters()["kernels_launched"]
    pel.eval(work())
    return pel.counters()["kernels_launched"] - before


@pytest.mark.parametrize(("columns", "depth"), [(5, 30), (70, 1100), (400, 600)])
def test_a_packed_weight_serves_every_number_of_rows(target, columns, depth):
    if target.startswith("interp") and depth > 100:
        pytest.skip("the interpreter is too slow for this size")
    weight = floats(columns, depth)
    captured = pel.asarray(weight, device=target)
    layer = pel.jit(lambda x: nn.linear(x, captured), dynamic={0: {0: pel.Dim("rows")}})
    for rows in (1, 4, 5, 16, 200):
        x = floats(rows, depth)
        assert_product(layer(pel.asarray(x, device=target)), x, weight)


def test_captures_share_what_is_computed_once():
    weight, scale = pel.asarray(floats(48, 32)), pel.asarray(floats(48))
    layer = pel.jit(lambda x: nn.linear(x, weight) * pel.exp(scale))
    x, y = pel.asarray(floats(12, 32)), pel.asarray(floats(24, 32))
    assert [launches_of(lambda each=each: layer(each)) for each in (x, x, y)] == [3, 1, 1]


def test_every_kind_of_write_reaches_the_next_call():
    x, values = floats(12, 32), floats(48, 32)
    weight = pel.asarray(values)
    layer = pel.jit(lambda x: nn.linear(x, weight))

    @pel.jit
    def negate():
        weight[...] = -weight

    def assign_row():
        weight[3] = 1.0

    def write_outside():
        np.from_dlpack(weight)[5] = 0.5

    for write in (lambda: None, negate, negate, assign_row, write_outside):
        write()
        assert_product(layer(pel.asarray(x)), x, np.array(weight.tolist()))
    view = np.from_dlpack(weight)
    for value in (2, 3):
        view[7] = value
        assert_product(layer(pel.asarray(x)), x, view)


def test_a_weight_that_changes_before_every_call_stops_being_packed():
    x, values = floats(12, 32), floats(48, 32)
    weight = pel.asarray(values)
    layer = pel.jit(lambda x: nn.linear(x, weight))
    counts = []
    for _ in range(10):
        weight[...] = -weight
        values = -values
        pel.eval(weight)
        counts.append(launches_of(lambda: layer(pel.asarray(x))))
    assert (counts[0], counts[-1]) == (2, 1)
    assert_product(layer(pel.asarray(x)), x, values)


def test_a_weight_that_is_also_read_as_it_is_is_not_copied():
    table = pel.asarray(floats(48, 32))
    tied = pel.jit(lambda ids: nn.linear(pel.take(table, ids, axis=0), table))
    ids = pel.asarray(np.arange(12))
    assert launches_of(lambda: tied(ids)) == launches_of(lambda: tied(ids))


def test_a_function_of_constants_alone_runs_in_every_call():
    a = pel.asarray(floats(32, 32))
    square = pel.jit(lambda: a @ a)
    assert [launches_of(square), launches_of(square)] == [1, 1]


def test_rows_of_unknown_number_are_shared_among_the_threads():
    """The rows lie in two axes with the heads between them, as they do after attention."""
    weight, threads = floats(48, 64), pel.thread_count()
    captured = pel.asarray(weight, device="cpu")
    layer = pel.jit(
        lambda x: nn.linear(pel.permute_dims(x, (0, 2, 1, 3)).reshape(x.shape[0], x.shape[2], 64), captured),
        dynamic={0: {0: pel.Dim("batch"), 2: pel.Dim("length")}},
    )
    pel.set_threads(4)
    try:
        for batch, length in [(1, 3), (5, 1), (3, 67), (2, 9001)]:
            x = floats(batch, 2, length, 32)
            with pel.profile() as profile:
                got = layer(pel.asarray(x, device="cpu"))
                assert_product(got, x.transpose(0, 2, 1, 3).reshape(batch, length, 64), weight)
            (blocks,) = (launch.blocks for launch in profile if launch.kernel.startswith("matmul"))
            assert blocks == 1 if batch * length < 8 else blocks >= 4
    finally:
        pel.set_threads(threads)
