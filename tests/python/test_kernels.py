"""Kernels that a user writes, on every device."""

import runpy
from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
import torch

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_kernels.py"))
RNG = np.random.default_rng(0)


def open_or_skip(name):
    try:
        pel.device(name)
    except pel.Error as error:
        pytest.skip(str(error))
    return name


@pytest.fixture(params=["interp", "cpu", "interp:sm_80", "cuda", "vulkan"])
def on(request):
    name = open_or_skip(request.param)
    return lambda x, dtype=None: pel.asarray(x, dtype=dtype, device=name)


def test_the_histogram_example_counts_as_numpy_does(on):
    data = RNG.integers(200, size=3001, dtype=np.uint8)
    np.testing.assert_array_equal(EXAMPLE["histogram"](on(data)).numpy(), np.bincount(data, minlength=256))


def test_the_matmul_example_trains_under_jit_at_any_height(on):
    b = RNG.standard_normal((19, 17), np.float32)
    loss = pel.value_and_grad(lambda a, b: pel.sum(pel.tanh(EXAMPLE["matmul"](a, b))), argnums=(0, 1))
    step = pel.jit(loss, dynamic={0: {0: pel.Dim("rows", min=1, max=64)}})
    for rows in (5, 18):
        a = RNG.standard_normal((rows, 19), np.float32)
        theirs = [torch.tensor(x, requires_grad=True) for x in (a, b)]
        expected = torch.tanh(theirs[0] @ theirs[1]).sum()
        expected.backward()
        value, gradients = step(on(a), on(b))
        assert value.item() == pytest.approx(expected.item(), abs=1e-4)
        for ours, x in zip(gradients, theirs, strict=True):
            np.testing.assert_allclose(ours.numpy(), x.grad, atol=1e-4)


@pel.kernel
def scale_and_add(k, x, factor, shift, y):
    i = k.block() * k.threads[0] + k.thread()
    with k.when(i < x.shape[0]):
        with k.when(x[i] > 0):
            y[i] += x[i] * factor
        with k.otherwise():
            y[i] = (i + shift).astype(pel.float32)


@pytest.mark.parametrize("dtype", [pel.float32, pel.float16])
def test_numbers_are_run_time_scalars_and_out_stays_as_it_was(on, dtype):
    x, y = (RNG.integers(-9, 9, 50).astype(np.float32) for _ in "xy")
    step = pel.jit(lambda x, y, factor, shift: scale_and_add(x, factor, shift, out=y, blocks=2, threads=32))
    ours = on(x, dtype), on(y, dtype)
    step(*ours, 1.0, 1)
    with pel.forbid_compilation():
        result = step(*ours, 0.5, 7)
    np.testing.assert_array_equal(result.numpy(), np.where(x > 0, y + x * 0.5, np.arange(50) + 7))
    np.testing.assert_array_equal(ours[1].numpy(), y)


def test_a_tensor_may_be_an_input_and_both_outputs(on):
    @pel.kernel
    def shuffle(k, x, reverse, double):
        reverse[k.thread()] = x[63 - k.thread()]
        double[k.thread()] *= 2

    def both(x):
        y = x + 1
        return shuffle(y, out=(y, y), threads=64)

    x = np.arange(64, dtype=np.int32)
    for function in (both, pel.jit(both)):
        assert [y.tolist() for y in function(on(x))] == [(x + 1)[::-1].tolist(), (2 * x + 2).tolist()]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("shared", [False, True])
def test_integer_atomics_agree_with_numpy(on, dtype, shared):
    ops = {"add": np.add, "min": np.minimum, "max": np.maximum}
    ops |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    x = RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 64, dtype) & ~dtype(2) | dtype(9)
    start = np.full(len(ops), 12, dtype)

    @pel.kernel
    def combine(k, x, totals):
        words = k.shared(len(ops), totals.dtype) if shared else totals
        for source, to, middle in ((totals, words, True), (words, totals, False)):
            with k.when(shared & (k.thread() < len(ops))):
                to[k.thread()] = source[k.thread()]
            k.barrier()
            for i, how in enumerate(ops if middle else []):
                words.atomic(how, i, x[k.thread()])
            k.barrier()

    expected = [op.reduce(np.append(x, start[0]), dtype=dtype) for op in ops.values()]
    assert combine(on(x), out=on(start), threads=64).tolist() == expected


def test_atomics_give_the_old_value(on):
    @pel.kernel
    def queue(k, words, tickets, swapped, total):
        i = k.block() * 32 + k.thread()
        ticket = words.atomic("add", 0, 1)
        k.barrier()
        tickets[ticket] = i
        swapped[i] = words.exchange(1, i + 1)
        with k.when(words.compare_exchange(2, 0, i + 1) == 0):
            words.atomic("add", 3, 1)
        total.atomic("add", (), i.astype(pel.float32))

    out = [on(np.zeros(size, np.int32)) for size in (4, 96, 96)] + [on(np.float32(0))]
    words, tickets, swapped, total = (x.tolist() for x in queue(out=out, blocks=3, threads=32))
    assert (words[0], words[3], total) == (96, 1, sum(range(96)))
    assert sorted(tickets) == list(range(96)) and sorted([*swapped, words[1]]) == list(range(97))


def test_subgroups_reduce_scan_and_shuffle(on):
    sizes = []

    @pel.kernel
    def lanes(k, x, y):
        sizes.append(k.subgroup_size)
        i = k.subgroup() * k.subgroup_size + k.lane()
        y[0, i] = k.subgroup_reduce("max", x[i])
        y[1, i] = k.subgroup_scan("add", x[i])
        y[2, i] = k.shuffle(x[i], k.lane() + 1)
        y[3, i] = k.subgroup_reduce("or", x[i] == 3).astype(pel.float32)

    x = RNG.integers(40, size=128).astype(np.float32)
    y = lanes(on(x), out=pel.zeros((4, 128)), threads=128).numpy().reshape(4, -1, sizes[0])
    rows = x.reshape(-1, sizes[0])
    expected = rows.max(1, keepdims=True), rows.cumsum(1), np.roll(rows, -1, 1), (rows == 3).any(1, keepdims=True)
    np.testing.assert_array_equal(y, np.broadcast_arrays(*expected))


@pel.kernel
def multiply(k, a, b, c):
    """`b` is stored transposed."""
    left, right, sums = k.matrices(16, 16, 32, a.dtype, c.dtype)
    row, column = k.block(0) * 16, k.block(1) * 16
    with k.when(k.subgroup() == 0):
        sums.load(c, (row, column))
        with k.loop(a.shape[1] // 32) as step:
            left.load(a, (row, step * 32))
            right.load(b, (column, step * 32), transposed=True)
            sums.add_product(left, right)
        sums.store(c, (row, column))


@pytest.mark.parametrize("name", ["interp", "interp:sm_80", "interp:vulkan", "cpu", "cuda", "vulkan"])
def test_a_cooperative_product_is_exact_on_all_pairs_of_bytes(name):
    # Row i of a starts with i and row j of b with j, so the products hold all 65536 pairs.
    a, b = RNG.integers(256, size=(2, 256, 32), dtype=np.uint8)
    a[:, 0] = b[:, 0] = np.arange(256)
    pel.record_decisions()
    # The sums start below zero and end on both sides of it, also where the unit's are unsigned.
    start = np.full((256, 256), -500000, np.int32)
    *operands, out = (pel.asarray(x, device=open_or_skip(name)) for x in (a, b, start))
    c = multiply(*operands, out=out, blocks=(16, 16), threads=32)
    np.testing.assert_array_equal(c.numpy(), start + a.astype(np.int32) @ b.astype(np.int32).T)
    (chosen,) = [d for d in pel.decisions() if d.site == "matrix"]
    pel.stop_recording_decisions()
    has_unit = c.device != "CPU" and (c.device != "VULKAN" or any(has_matrices(c.device)))
    assert chosen.slow_path != has_unit


def has_matrices(device):
    for shape in ((8, 8, 8), (16, 16, 32)):
        for sums in (pel.int32, pel.uint32):
            yield pel.device(device).matrix_verdict(pel.MatrixConfig(*shape, pel.uint8, pel.uint8, sums, sums)).permits


@pytest.mark.parametrize("name", ["interp", "interp:sm_80", "cpu", "cuda", "vulkan"])
def test_the_float_twin_is_refused_by_the_strict_interpreter_alone(name):
    a, b = RNG.standard_normal((2, 32, 64)).astype(np.float16)
    c = pel.asarray(np.ones((32, 32), np.float32), device=open_or_skip(name))
    operands = [pel.asarray(x, device=name) for x in (a, b)]

    @pel.jit
    def accumulate(a, b):
        c[...] = multiply(a, b, out=c, blocks=(2, 2), threads=32)

    if name == "interp":
        with pytest.raises(pel.DeviceError, match="order of addition"):
            accumulate(*operands)
        np.testing.assert_array_equal(c.numpy(), 1)
        return
    assert pel.verify(accumulate, *operands).ok
    accumulate(*operands)
    np.testing.assert_allclose(c.numpy(), 1 + a.astype(np.float64) @ b.astype(np.float64).T, atol=1e-4)


@pytest.mark.parametrize("index", [-1, 8, 1 << 40])
@pytest.mark.parametrize("access", ["load", "store", "atomic"])
def test_an_index_outside_its_axis_is_an_error(on, index, access):
    @pel.kernel
    def stray(k, at, y):
        if access == "atomic":
            y.atomic("add", (0, at[0]), 1)
        else:
            y[0, at[0] if access == "store" else 0] = y[1, at[0] if access == "load" else 0]

    with pytest.raises(IndexError):
        stray(on([index]), out=pel.zeros((2, 8), dtype=pel.int32)).numpy()


def no_barrier(k, y):
    words = k.shared(32, pel.int32)
    words[k.thread()] = 1
    y[k.thread()] = words[31 - k.thread()]


def read_beside_atomics(k, y):
    y.atomic("add", 0, 1)
    with k.when(k.thread() == 31):
        y[1] = y[0]


def divergent_barrier(k, y):
    with k.when(k.thread() < 5):
        k.barrier()
    y[k.thread()] = 1


def one_word_for_all(k, y):
    y[0] = k.thread()


@pytest.mark.parametrize("name", ["interp", "interp:sm_80"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (no_barrier, "unwritten"),
        (read_beside_atomics, "race"),
        (divergent_barrier, "deadlock"),
        (one_word_for_all, "race"),
    ],
)
def test_the_interpreter_finds_what_a_device_would_hide(name, body, message):
    with pytest.raises(pel.Error, match=message):
        pel.kernel(body)(out=pel.zeros(32, dtype=pel.int32, device=name), threads=32).numpy()


def test_verify_allows_float_atomics_any_order_and_determinism_refuses_them():
    add = pel.kernel(add_one)
    x = pel.asarray(RNG.standard_normal(500, np.float32), device="cpu")
    report = pel.verify(lambda x: add(x * 3, out=pel.zeros(1), blocks=500), x)
    assert [check.status for check in report.kernels] == ["right"] * 3
    with pel.numerics(deterministic=True), pytest.raises(ValueError, match="no fixed order"):
        add(x, out=pel.zeros(1), blocks=500)


def add_one(k, x, y):
    y.atomic("add", 0, x[k.block()])


def leak(k, x, y):
    with k.loop(3) as i:
        value = x[i]
    y[0] = value


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (leak, ValueError, "after the loop"),
        (lambda k, x, y: x.__setitem__(0, 1), ValueError, "cannot write to an input"),
        (lambda k, x, y: y.__setitem__(0, k.thread()), TypeError, "takes float32, and got index"),
        (lambda k, x, y: x[0] + x[0].astype(pel.int32), TypeError, "float32 and int32"),
        (lambda k, x, y: k.exp(k.thread()), TypeError, "exp does not take index"),
        (lambda k, x, y: x[0, 0], IndexError, "an index for each axis"),
        (lambda k, x, y: 1 if x[0] > 0 else 2, TypeError, "k.when"),
        (lambda k, x, y: k.otherwise().__enter__(), ValueError, "directly follow"),
        (lambda k, x, y: y.atomic("max", 0, 1), TypeError, "atomics take"),
        (lambda k, x, y: k.lane(), ValueError, "subgroups, which have 32"),
        (lambda k, x, y: k.registers(1 << 20, pel.int8), ValueError, "fixed shape"),
        (lambda k, x, y: x[0], TypeError, "returns nothing"),
    ],
)
def test_misuse_is_named(body, error, message):
    x = pel.ones(4, device="interp")
    with pytest.raises(error, match=message):
        pel.kernel(body)(x, out=x, threads=4)


def test_the_gate_refuses_too_much_shared_memory():
    @pel.kernel
    def greedy(k, y):
        words = k.shared(1 << 20, pel.float32)
        words[0] = 1
        y[0] = words[0]

    with pytest.raises(pel.DeviceError, match="shared memory"):
        greedy(out=pel.zeros(1, device="interp:sm_80")).numpy()


def test_a_gradient_through_a_kernel_needs_a_rule():
    with pytest.raises(TypeError, match="custom_gradient"):
        pel.grad(lambda a: pel.sum(EXAMPLE["product"](a, a)))(pel.ones((2, 2)))


def test_a_computed_operand_reaches_a_kernel_on_a_target_with_few_buffers():
    @pel.kernel
    def doubled(k, x, y):
        y[k.thread()] = x[k.thread()] * 2

    a, b = RNG.standard_normal((2, 4), np.float32)
    x, y = (pel.asarray(each, device="interp:metal") for each in (a, b))
    np.testing.assert_array_equal(doubled(x + y, out=pel.zeros_like(x), threads=4).numpy(), (a + b) * 2)
