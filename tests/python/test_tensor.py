"""Tensors as values, their exchange with other libraries, random numbers and modules."""

import copy
import gc
import pickle
import subprocess
import sys
from typing import Any

import ml_dtypes
import numpy as np
import pellucid as pel
import pytest
import torch
from pellucid import nn


def test_a_write_changes_one_tensor_alone(device: str) -> None:
    source = np.arange(4, dtype=np.float32)
    x = pel.asarray(source, device=device)
    twin, part, array = pel.asarray(x), x[1:], x.numpy()
    x[1] = 9
    x += 1
    source[0] = array[0] = -1
    part[-1] = 7
    assert (x.tolist(), twin.tolist(), part.tolist()) == ([1, 10, 3, 4], [0, 1, 2, 3], [1, 2, 7])


def test_equal_constants_are_written_apart(device: str) -> None:
    a, b = pel.zeros(2, device=device), pel.zeros(2, device=device)
    pel.eval(a, b)
    a[0] = 1
    assert (a.tolist(), b.tolist()) == ([1, 0], [0, 0])


def test_an_assignment_reuses_the_memory() -> None:
    x = pel.asarray(np.zeros((4, 4), np.float32), device="cpu")
    address = np.from_dlpack(x).ctypes.data
    x[1] = 1
    x[2:, 1] = 5
    assert np.from_dlpack(x).ctypes.data == address
    assert x[:, 1].tolist() == [0, 1, 5, 5]


def test_a_formula_joins_the_device_that_it_meets() -> None:
    ones = pel.ones(2)
    assert ones.tolist() == [1, 1]
    assert [(ones + pel.ones(2, device=name)).device for name in ("interp", "cpu")] == ["INTERP", "CPU"]


@pytest.mark.parametrize("dtype", list(pel.DType), ids=str)
def test_every_type_goes_through_numpy_pickle_and_dlpack(dtype: pel.DType, device: str) -> None:
    array = np.arange(6).reshape(2, 3).astype(dtype.name).T
    x = pel.asarray(array, device=device)
    lent = torch.from_dlpack(x.to("cpu"))
    assert lent.dtype == getattr(torch, dtype.name)
    for back in (x, pickle.loads(pickle.dumps(x)), pel.from_dlpack(lent), pel.asarray(lent, device=device)):
        assert back.dtype == dtype
        np.testing.assert_array_equal(back.numpy(), array, strict=True)


def test_python_values_get_the_default_types() -> None:
    values = [1.5, 2, True, [1.5], [[2]], (True,), [], np.float64(1), np.array([1], ">i2"), range(2)]
    names = "float32 int64 bool float32 int64 bool float32 float64 int16 int64".split()
    assert [str(pel.asarray(value).dtype) for value in values] == names
    assert pel.asarray(np.array([258], ">i2")).item() == 258
    assert pel.asarray([0.1], dtype=pel.float64).item() == pel.asarray(0.1, dtype=np.float64).item() == 0.1
    assert pel.asarray(2**64 - 1).item() == 2**64 - 1


def test_a_tensor_follows_pythons_protocols() -> None:
    x = pel.asarray([[1, 2], [3, 4]], device="interp")
    assert repr(x) == "Tensor([[1, 2],\n        [3, 4]], dtype=int64, device='INTERP')"
    assert (len(x), [row.tolist() for row in x], [5, 6][x[0, 0]], f"{x[1, 1]:.1f}") == (2, [[1, 2], [3, 4]], 6, "4.0")
    assert (np.ones(2, np.int64) + x).tolist() == (x + [1, 1]).tolist() == (np.int8(1) + x).tolist() == [[2, 3], [4, 5]]
    assert x.__array_namespace__() is pel
    assert x != None  # noqa: E711


@pytest.mark.parametrize("join", ["concat", "stack"])
def test_a_sequence_may_make_its_tensors_when_asked(join):
    rows = np.arange(600, dtype=np.float32).reshape(100, 2, 3)
    np.testing.assert_array_equal(getattr(pel, join)(pel.asarray(rows)), getattr(np, join)(rows))


def test_a_value_that_does_not_convert_is_a_type_error():
    with pytest.raises(pel.TypeError, match="not taken"):
        pel.verify(lambda x: x, pel.ones(2), **{"\ud800": 1})
    with pytest.raises(TypeError), pytest.warns(RuntimeWarning, match="uninitialized"):
        repr(pel.Verdict.__new__(pel.Verdict))


def test_type_facts_agree_with_numpy() -> None:
    for dtype in pel.DType:
        if pel.isdtype(dtype, "real floating"):
            for fact in ("bits", "eps", "max", "min", "smallest_normal"):
                assert getattr(pel.finfo(dtype), fact) == float(getattr(ml_dtypes.finfo(np.dtype(dtype.name)), fact))
        elif pel.isdtype(dtype, "integral"):
            assert pel.iinfo(dtype)[1:3] == (np.iinfo(dtype.name).max, np.iinfo(dtype.name).min)
    assert pel.result_type(pel.int8, pel.uint8, 3) == pel.int16
    assert pel.can_cast(pel.uint8, pel.int16) and not pel.can_cast(pel.int8, pel.float32)


def test_the_namespace_has_every_function_of_the_standard() -> None:
    names = """abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype atan atan2 atanh
        bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_arrays
        broadcast_to can_cast ceil clip concat conj copysign cos cosh count_nonzero cumulative_prod cumulative_sum diff
        divide e empty empty_like equal exp expand_dims expm1 eye finfo flip floor floor_divide from_dlpack full
        full_like greater greater_equal hypot iinfo imag inf isdtype isfinite isinf isnan less less_equal linspace log
        log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor matmul matrix_transpose max maximum
        mean meshgrid min minimum moveaxis multiply nan negative newaxis nextafter nonzero not_equal ones ones_like
        permute_dims pi positive pow prod real reciprocal remainder repeat reshape result_type roll round searchsorted
        sign signbit sin sinh sort sqrt square squeeze stack std subtract sum take take_along_axis tan tanh tensordot
        tile tril triu trunc unique_all unique_counts unique_inverse unique_values unstack var vecdot where zeros
        zeros_like __array_namespace_info__""".split()
    assert [name for name in names if not hasattr(pel, name) or not hasattr(np, name)] == []


def test_importing_leaves_numpy_for_later() -> None:
    subprocess.run([sys.executable, "-c", "import sys, pellucid; assert 'numpy' not in sys.modules"], check=True)


def test_dlpack_shares_memory_both_ways() -> None:
    theirs = torch.arange(4.0)
    ours = pel.from_dlpack(theirs)
    snapshot = pel.asarray(ours)
    theirs[0] = 7
    assert (ours.tolist(), snapshot.tolist()) == ([7, 1, 2, 3], [0, 1, 2, 3])
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
    ours[1] = 9
    assert (ours.tolist(), theirs.tolist()) == ([7, 9, 2, 3], [7, 1, 2, 3])

    earlier = ours * 1
    shared, copied = torch.from_dlpack(ours), np.from_dlpack(ours, copy=True)
    shared[3] = -1
    assert (ours.tolist(), earlier.tolist(), copied.tolist()) == ([7, 9, 2, -1], [7, 9, 2, 3], [7, 9, 2, 3])
    del ours
    gc.collect()
    assert shared.tolist() == [7, 9, 2, -1]


@pytest.mark.parametrize(
    "view", ["x.T", "x[1:]", "x[::-1, ::2]", "x[:0]", "x[1, 1, ...]", "np.broadcast_to(x, (2, 3, 4))"]
)
def test_dlpack_takes_any_strides(view: str) -> None:
    array = eval(view, {"np": np, "x": np.arange(12.0).reshape(3, 4)})
    np.testing.assert_array_equal(pel.from_dlpack(array).numpy(), array, strict=True)


def test_dlpack_shares_cuda_memory() -> None:
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    theirs = torch.arange(1 << 20, device="cuda") * 2
    ours = pel.from_dlpack(theirs)
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()
    assert torch.equal(torch.from_dlpack(ours + 1), theirs + 1)
    assert pel.from_dlpack(theirs[1:3]).tolist() == [2, 4]


def philox(counter: list[int], key: list[int]) -> list[int]:
    """Philox 4x32-10."""
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * counter[0], 2**32), divmod(0xCD9E8D57 * counter[2], 2**32)
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def test_random_numbers_are_philox(device: str) -> None:
    # The known answer for a counter and a key of zeros.
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    pel.random.seed(5 << 32 | 7)
    for draw in range(2):
        expected = [(philox([i, 0, draw, 0], [7, 5])[0] >> 8) / 2**24 for i in range(6)]
        assert pel.random.uniform((2, 3), device=device).reshape(6).tolist() == expected


def test_draws_have_their_distributions(device: str) -> None:
    pel.random.seed(1)
    count = 20000
    margin = 4 / count**0.5
    normal = np.sort(pel.random.normal(count, device=device).numpy())
    assert np.abs(torch.special.ndtr(torch.as_tensor(normal)).numpy() - np.arange(count) / count).max() < margin / 2
    for dtype in (pel.bfloat16, pel.float64):
        uniform = pel.random.uniform(count, dtype, device).numpy().astype(float)
        assert 0 <= uniform.min() and uniform.max() < 1 and abs(uniform.mean() - 0.5) < margin / 2
    dice = pel.random.randint(-2, 3, count, device=device).numpy()
    np.testing.assert_allclose(np.bincount(dice + 2) / count, [0.2] * 5, atol=margin / 2)
    chances = [0.1, 0.0, 0.6, 0.3]
    logits = pel.broadcast_to(pel.log(pel.asarray(chances, device=device)), (count, 4))
    np.testing.assert_allclose(np.bincount(pel.random.categorical(logits).numpy()) / count, chances, atol=margin / 2)
    dropped = nn.dropout(pel.ones(count, device=device), 0.75).numpy()
    assert set(dropped) == {0, 4} and abs(dropped.mean() - 1) < 2 * margin


def test_replays_continue_the_random_sequence(device: str) -> None:
    def draw() -> pel.Tensor:
        return pel.concat([pel.random.uniform(2, device=device), pel.random.randint(0, 99, 2, device=device)])

    pel.random.seed(3)
    plain = [draw().tolist() for _ in range(4)]
    jitted = pel.jit(draw)
    pel.random.seed(3)
    assert [f().tolist() for f in (jitted, jitted)] == plain[:2]
    state = pel.random.get_state(device)
    assert [f().tolist() for f in (draw, jitted)] == plain[2:]
    pel.random.set_state(state)
    assert jitted().tolist() == plain[2]
    own = pel.random.new_state(3, device)
    assert (pel.random.uniform(2, state=own).tolist(), own.tolist()) == (plain[0][:2], [3, 1])


def network(library: Any, **place: Any) -> Any:
    class Network(library.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table = library.Embedding(7, 4, **place)
            blocks = [library.Linear(4, 4, **place), library.LayerNorm(4, **place), library.RMSNorm(4, 1e-5, **place)]
            self.blocks = getattr(library, "ModuleList", list)([*blocks, library.Dropout(0.5)])
            self.head = library.Linear(4, 7, bias=False, **place)

        def forward(self, ids: Any) -> Any:
            x = self.table(ids)
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    return Network()


def test_state_dicts_interchange_with_pytorch(device: str) -> None:
    ours, theirs = network(nn, device=device), network(torch.nn).eval()
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    ids = np.array([[1, 6, 3]])
    forward = pel.jit(ours)
    assert forward(pel.asarray(ids, device=device)).tolist() != forward(pel.asarray(ids, device=device)).tolist()
    ours.load_state_dict(theirs.state_dict())
    ours.eval()
    expected = theirs(torch.as_tensor(ids)).detach()
    np.testing.assert_allclose(forward(pel.asarray(ids, device=device)), expected, atol=1e-5)
    np.testing.assert_allclose(copy.deepcopy(ours)(pel.asarray(ids, device=device)), expected, atol=1e-5)


def test_a_refused_state_dict_changes_nothing() -> None:
    layer = nn.Linear(2, 3, device="interp")
    before = layer.weight.tolist()
    assert 0.1 < np.abs(before).max() <= 2**-0.5
    good = {"weight": np.ones((3, 2)), "bias": np.ones(3)}
    for state, words in (
        ({"weight": good["weight"]}, "missing bias"),
        (good | {"extra": 1.0}, "has no extra"),
        (good | {"bias": np.ones(2)}, r"bias has the shape \[2\]"),
    ):
        with pytest.raises(pel.ValueError, match=words):
            layer.load_state_dict(state)
    assert layer.weight.tolist() == before
    assert layer.load_state_dict({"weight": good["weight"], "extra": 1.0}, strict=False) == (["bias"], ["extra"])
    assert (layer.weight.dtype, layer.weight.device) == (pel.float32, "INTERP")
    assert layer.to(pel.float16).to("cpu").bias.dtype == pel.float16 and layer.bias.device == "CPU"


def test_tied_parameters_stay_tied() -> None:
    model = network(nn, device="interp")
    corner = pel.jit(lambda: model.head.weight[0, 0] * 1)
    corner()
    model.tie("head.weight", "table.weight")
    assert "head.weight" not in dict(model.named_parameters())
    state = model.state_dict()
    del state["head.weight"]
    model.load_state_dict(state | {"table.weight": np.full((7, 4), 2.0)})
    assert corner().item() == 2
    model.parameters()[0][0] = 5
    assert corner().item() == 5


def test_the_copy_of_a_module_keeps_its_ties_as_pytorchs_does() -> None:
    model = nn.Sequential(nn.Embedding(3, 2, device="interp"), nn.Linear(2, 3, bias=False, device="interp"))
    model.tie("1.weight", "0.weight")
    before = model[1].weight.tolist()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert [name for name, _ in twin.named_parameters()] == ["0.weight"]
        assert twin[1].weight.tolist() == before
        twin[0].weight[:] = 7
        assert twin[1].weight.tolist() == [[7, 7]] * 3
    assert model[1].weight.tolist() == before


def test_a_replay_sees_attributes_that_are_bound_anew() -> None:
    class Counter(nn.Module):
        def __init__(self) -> None:
            self.step = pel.ones((), device="interp")
            self.register_buffer("count", pel.zeros((), device="interp"))

        def forward(self) -> None:
            self.count = self.count + self.step

    counter = Counter()
    tick, old = pel.jit(counter), counter.step
    tick()
    tick()
    counter.step = old * 10
    tick()
    assert (counter.count.item(), len(counter.parameters()), sorted(counter.state_dict())) == (12, 1, ["count", "step"])


def test_dlpack_orders_cuda_streams_both_ways():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    theirs, square = torch.zeros(1 << 20, device="cuda"), pel.full((2048, 2048), 1 / 2048, device="cuda")
    slow = pel.jit(lambda x, a: x + pel.round((a @ a @ a @ a @ a @ a)[0, 0] * 2048 + pel.sum(a @ a @ a @ a @ a) * 0))
    pel.eval(square)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(5):
            torch.cuda._sleep(20_000_000)
            theirs.fill_(step)
            ours = pel.from_dlpack(theirs)
            assert torch.from_dlpack(slow(ours, square)).unique().tolist() == [step + 1]
