import collections
import concurrent.futures
import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pellucid as pel
import pytest
from pellucid import Dim, nn


class Counted:
    """A jitted function that counts its captures."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.captures = 0

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.captures += 1
            return function(*args, **kwargs)

        self.jitted = pel.jit(counted, **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.jitted(*args, **kwargs)


def ramp(*shape: int, device: str = "interp") -> pel.Tensor:
    return pel.asarray(np.arange(np.prod(shape), dtype=np.float32).reshape(shape), device=device)


def address_of(x: pel.Tensor) -> int:
    return int(np.from_dlpack(x).ctypes.data)


def test_each_signature_is_captured_once() -> None:
    f = Counted(lambda x, scale, offset, negate: (-x if negate else x) * scale + offset)
    for scale, offset in ((2.0, 1), (0.5, 7)):
        assert f(ramp(3), scale, offset, False).tolist() == [i * scale + offset for i in range(3)]
    assert f.captures == 1
    assert f(ramp(2), 1.0, 0, False).tolist() == [0, 1]
    assert f(ramp(3), 1.0, 0, True).tolist() == [0, -1, -2]
    assert f(ramp(3).astype(pel.float64), 1.0, 0, True).dtype == pel.float64
    assert f(ramp(3, device="cpu"), 1.0, 0, True).device == "CPU"
    f(ramp(3), 3.0, 3, False)
    assert f.captures == 5


def test_scalars_take_the_type_of_the_tensor(device: str) -> None:
    f = pel.jit(lambda x, s, n: (x * (s**n / 2), s + 1, n * 2, n / 4))
    scaled, *numbers = f(ramp(2, device=device).astype(pel.float16), 3.0, 2)
    assert (scaled.dtype, scaled.tolist(), numbers) == (pel.float16, [0, 4.5], [4.0, 4, 0.5])


def test_an_int_that_a_type_cannot_hold_is_refused() -> None:
    f = pel.jit(lambda x, n: x + n)
    x = pel.asarray([1], pel.uint8, "interp")
    assert f(x, 7).tolist() == [8]
    with pytest.raises(pel.ValueError, match="does not fit in uint8"):
        f(x, 256)
    assert [f(x.astype(pel.int64), n).item() for n in (-5, 2**40, 2**63 - 2)] == [-4, 2**40 + 1, 2**63 - 1]


def test_static_arguments_go_by_position_or_name() -> None:
    @pel.jit(static=["axis", 2])
    def total(x: pel.Tensor, axis: int, shape: tuple[int, ...] = (-1,)) -> pel.Tensor:
        return pel.sum(x, axis=axis).reshape(shape)

    assert total(ramp(2, 3), 0).tolist() == [3, 5, 7]
    assert total(ramp(2, 3), axis=1).tolist() == [3, 12]
    assert total(ramp(2, 3), 1, shape=(2, 1)).tolist() == [[3], [12]]
    with pytest.raises(pel.ValueError, match="no argument 'axes'"):
        pel.jit(lambda axis: axis, static=["axes"])
    with pytest.raises(pel.ValueError, match="static"):
        pel.jit(lambda x, n: [x for _ in range(n)])(ramp(2), 2)
    with pytest.raises(pel.TypeError, match="hashable"):
        pel.jit(lambda options: None)({1})


def test_an_error_says_which_argument_a_run_time_integer_comes_from():
    head = pel.jit(lambda x, scale, count: x[:count] * scale + ramp(3))
    with pytest.raises(pel.ValueError, match=r"\[(_n\d)\] and \[3\].*\n\1 is .* the argument 'count'[^\n]*$"):
        head(ramp(8), 2, 3)
    assert pel.jit(head.__wrapped__, static=["count"])(ramp(8), 2, 3).tolist() == [0, 3, 6]


@pytest.mark.parametrize("axes", [{0: "batch"}, {"rows": pel.Dim("n", max=4)}, [0], 0])
def test_dynamic_takes_only_dims(axes):
    with pytest.raises(pel.TypeError, match="dynamic takes"):
        pel.jit(lambda x: x, dynamic={"x": axes})


def test_a_dynamic_axis_may_be_a_numpy_integer():
    double = pel.jit(lambda x: x * 2, dynamic={"x": {np.int64(0): pel.Dim("n", max=4)}})
    assert double(ramp(3)).tolist() == [0, 2, 4]


def test_arguments_and_results_nest() -> None:
    Pair = collections.namedtuple("Pair", "first second")
    f = Counted(lambda tree, *, name: {name: Pair(tree["a"][0] + tree["b"].second, None), "n": [tree["a"][1], "text"]})
    for i in range(2):
        result = f({"a": [ramp(2), i], "b": Pair(None, np.float32([i, i]))}, name="sum")
        assert (result["sum"].first.tolist(), result["sum"].second, result["n"]) == ([i, i + 1], None, [i, "text"])
    assert f.captures == 1
    with pytest.raises(pel.TypeError, match="not a object"):
        pel.jit(object)()


def test_a_dynamic_axis_is_never_specialised(device: str) -> None:
    def features(xp: Any, x: Any) -> Any:
        steps = x[:, 1:] - x[:, :-1] + x[:, -1:] * x[:1, :1]
        return xp.concat(
            [
                xp.mean(x, axis=1),
                xp.sort(x)[:, 0],
                x[:, -1],
                xp.reshape(steps, (-1,)),
                xp.arange(x.shape[1], dtype=x.dtype),
            ]
        )

    f = Counted(lambda x: features(pel, x), dynamic={0: {0: Dim("batch", max=4), 1: Dim("seq", max=40)}})
    for shape in ((2, 5), (1, 1), (4, 40), (3, 17)):
        x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
        np.testing.assert_allclose(f(pel.asarray(x, device=device)), features(np, x), atol=1e-6)
    assert f.captures == 1
    assert f(ramp(0, 2, device=device)).tolist() == [0, 1]
    with pytest.raises(pel.ValueError, match=r"seq is 41, outside its bounds \[0, 40\]"):
        f(ramp(1, 41, device=device))
    with pytest.raises(pel.IndexError, match="out of range for an axis of extent 0"):
        f(ramp(1, 0, device=device))


def test_sizes_are_checked_at_each_call() -> None:
    n = Dim("n", max=8, multiple_of=2)
    add = pel.jit(pel.add, dynamic={0: {0: n}, 1: {0: n}})
    assert add(ramp(2), ramp(2)).tolist() == [0, 2]
    with pytest.raises(pel.ValueError, match="n is both 2 and 4"):
        add(ramp(2), ramp(4))
    with pytest.raises(pel.ValueError, match="not a multiple of 2"):
        add(ramp(3), ramp(3))
    loose = pel.jit(lambda a, b: a + b, dynamic={"a": {0: n}, "b": {0: Dim("m")}})
    assert loose(ramp(2), ramp(2)).tolist() == [0, 2]
    with pytest.raises(pel.ValueError, match="must be equal"):
        loose(ramp(2), ramp(3))
    with pytest.raises(pel.ValueError, match=r"shapes \[n\] and \[2\] do not broadcast"):
        pel.jit(lambda a: a + ramp(2), dynamic={0: {0: n}})(ramp(2))
    with pytest.raises(pel.ValueError, match="no value while"):
        pel.jit(lambda a: a if a.shape[0] > 2 else -a, dynamic={0: {0: n}})(ramp(2))
    assert pel.jit(lambda a: a.shape[0] < 9 and a.shape, dynamic={0: {0: n}})(ramp(4)) == (4,)


def test_a_cache_is_written_at_a_run_time_position(device: str) -> None:
    def append(cache: pel.Tensor, rows: pel.Tensor, position: int) -> pel.Tensor:
        end = position + rows.shape[0]
        cache[position:end] = rows
        return nn.attention(rows, cache[:end], cache[:end], causal=True)

    f = Counted(append, dynamic={1: {0: Dim("n", min=1, max=8)}, 2: Dim("position", max=7)})
    x = pel.asarray(np.random.default_rng(0).standard_normal((8, 4)), pel.float32, device)
    cache = pel.full((8, 4), np.nan, device=device)
    parts = [f(cache, x[start:end], start) for start, end in ((0, 3), (3, 4), (4, 5), (5, 8))]
    np.testing.assert_allclose(pel.concat(parts), nn.attention(x, x, x, causal=True), atol=1e-6)
    assert f.captures == 1
    with pytest.raises(pel.IndexError, match="out of range"):
        f(cache, x[:2], 7)
    np.testing.assert_array_equal(cache, x)


def test_a_run_time_position_may_count_from_the_end(device: str) -> None:
    f = pel.jit(lambda x, i: (x[i], x[i:], x[:i]))
    for i in (0, 3, -1, -4):
        values = [0, 1, 2, 3]
        assert [part.tolist() for part in f(ramp(4, device=device), i)] == [values[i], values[i:], values[:i]]


def test_a_write_is_in_place_unless_something_holds_the_old_value() -> None:
    x = ramp(4, device="cpu")
    clear = pel.jit(lambda i: x.__setitem__(i, -1))
    before = address_of(x)
    clear(0)
    assert address_of(x) == before
    for hold in (pel.asarray, lambda old: old + 0, lambda old: old.reshape(2, 2), np.from_dlpack):
        x[...] = ramp(4, device="cpu")
        pel.eval(x)
        held = hold(x)
        clear(1)
        assert (x.tolist(), np.ravel(held).tolist()) == ([0, -1, 2, 3], [0, 1, 2, 3])


def test_captured_tensors_are_read_and_written_by_each_call(device: str) -> None:
    weight, total = ramp(2, device=device), pel.zeros(2)

    def step(x: pel.Tensor) -> pel.Tensor:
        before = +total
        total[:] = total + x * weight
        return before

    f = Counted(step)
    first = f(ramp(2, device=device))
    weight[0] = 10
    results = [first] + [f(pel.ones(2, device=device)) for _ in range(2)]
    assert ([each.tolist() for each in results], total.tolist()) == ([[0, 0], [0, 1], [10, 2]], [20, 3])
    assert f.captures == 1
    weight.assign(ramp(1, device=device) + 5)
    f(pel.ones(2, device=device))
    assert total.tolist() == [25, 8]


def test_writes_swap_without_seeing_each_other(device: str) -> None:
    @pel.jit
    def swap(a: pel.Tensor, b: pel.Tensor) -> None:
        old = pel.asarray(a)
        a[:] = b
        b[:] = old[::-1]

    a, b = ramp(3, device=device), -ramp(3, device=device)
    swap(a, b)
    swap(a, b)
    assert (a.tolist(), b.tolist()) == ([2, 1, 0], [-2, -1, 0])


def test_one_tensor_under_two_names_acts_as_in_the_plain_function() -> None:
    x = ramp(2)

    @pel.jit
    def bump(a: pel.Tensor, b: pel.Tensor) -> pel.Tensor:
        a += 1
        return b + x

    assert bump(ramp(2), ramp(2)).tolist() == [0, 2]
    y = ramp(2)
    assert bump(y, y).tolist() == [1, 3]
    assert bump(x, ramp(2)).tolist() == [1, 3]


def test_items_that_are_set_in_an_argument_reach_the_caller() -> None:
    @pel.jit
    def step(state: dict[str, Any]) -> None:
        state["weights"][0] = state["weights"][0] * 2
        state["steps"] += 1

    first = ramp(2)
    state: dict[str, Any] = {"weights": [first], "steps": 0}
    for _ in range(3):
        step(state)
    assert (state["weights"][0].tolist(), state["steps"], first.tolist()) == ([0, 8], 3, [0, 1])
    with pytest.raises(pel.ValueError, match="resize"):
        pel.jit(lambda items: items.append(1))([])


def test_a_name_that_is_bound_anew_is_captured_anew() -> None:
    total = first = ramp(2)

    @pel.jit
    def add(x: pel.Tensor) -> None:
        nonlocal total
        total = total + x

    for _ in range(3):
        add(ramp(2))
    assert (total.tolist(), first.tolist()) == ([0, 4], [0, 1])


def test_state_that_the_first_call_makes_is_carried_on() -> None:
    state: dict[str, pel.Tensor] = {}

    def add(x: pel.Tensor) -> None:
        garbage: list[Any] = [x * 2]
        garbage.append(garbage)
        if not state:
            state["total"] = pel.zeros_like(x)
        state["total"] += x

    f = Counted(add)
    for _ in range(4):
        f(ramp(2))
    assert (state["total"].tolist(), f.captures) == ([0, 4], 2)


def test_a_tensor_that_escapes_has_the_value_of_that_call() -> None:
    kept: list[pel.Tensor] = []
    pel.jit(lambda x, s: kept.append(x[1:] * s), dynamic={0: {0: Dim("n")}})(ramp(3), 2.0)
    assert kept[0].tolist() == [2, 4]

    def failing(x: pel.Tensor) -> None:
        kept.append(x + 1)
        kept[0][0] = 9
        raise KeyError

    with pytest.raises(KeyError):
        pel.jit(failing)(ramp(3))
    assert kept[0].tolist() == [2, 4]
    with pytest.raises(pel.ValueError, match="has no value"):
        kept[1].numpy()


@pytest.mark.parametrize("read", [float, pel.eval, pel.Tensor.numpy, pel.nonzero, lambda x: x.to("cpu")])
def test_reading_a_value_during_capture_is_an_error(read: Callable[[pel.Tensor], Any]) -> None:
    captured = ramp(1)
    for f in (read, lambda x: read(captured)):
        with pytest.raises(pel.ValueError, match="no value while a jitted function is captured"):
            pel.jit(f)(ramp(1))


def test_jitted_functions_nest_and_make_constants(device: str) -> None:
    inner = pel.jit(lambda x: x[pel.asarray([True, False, True])] + pel.asarray([10.0, 20.0]))
    outer = pel.jit(lambda x: inner(x) * 2)
    assert [outer(ramp(3, device=device) + i).tolist() for i in range(2)] == [[20, 44], [22, 46]]


def test_compile_runs_nothing() -> None:
    x = ramp(2)
    f = Counted(lambda: x.__iadd__(1))
    f.jitted.compile()
    assert x.tolist() == [0, 1]
    assert (f().tolist(), x.tolist(), f.captures) == ([1, 2], [1, 2], 1)


def test_the_numerics_policy_is_part_of_the_signature() -> None:
    f = Counted(lambda x: x + 1)
    f(ramp(2))
    with pel.numerics(tf32=True):
        f(ramp(2))
        with pel.numerics(deterministic=False):
            f(ramp(2))
    f(ramp(2))
    assert f.captures == 2


def test_a_jitted_method_does_not_keep_its_object() -> None:
    class Scaler(nn.Module):
        def __init__(self, factor: float) -> None:
            self.factor = pel.asarray(factor, device="interp")

        @pel.jit
        def forward(self, x: pel.Tensor) -> pel.Tensor:
            return x * self.factor

    double, triple = Scaler(2), Scaler(3)
    assert [model(ramp(2)).tolist() for model in (double, triple, double)] == [[0, 2], [0, 3], [0, 2]]
    alive = weakref.ref(double)
    del double
    gc.collect()
    assert alive() is None


def test_threads_call_one_function(device: str) -> None:
    weight = ramp(8, device=device) + 1
    calls = pel.zeros((), pel.int32, device)

    def step(x: pel.Tensor) -> pel.Tensor:
        calls[...] = calls + 1
        return pel.sum(x) * weight

    f = Counted(step, dynamic={0: {0: Dim("n", max=200)}})
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: f(ramp(n, device=device)).tolist(), range(1, 201)))
    assert results == [[n * (n - 1) // 2 * (i + 1) for i in range(8)] for n in range(1, 201)]
    assert (calls.item(), f.captures) == (200, 1)


def test_a_bad_index_spares_the_random_state(device: str) -> None:
    table = pel.asarray([1.0, 2.0], device=device)
    noisy = pel.jit(lambda ids: table[ids] + pel.random.uniform((1,), device=device))
    with pytest.raises(IndexError):
        noisy(pel.asarray([2], device=device)).item()
    assert 2 <= noisy(pel.asarray([1], device=device)).item() <= 3
