"""Tensors on several devices of one process, against NumPy, PyTorch and one device."""

import contextlib

import numpy as np
import pellucid as pel
import pytest
import torch
import torch.nn.functional as F
from checkpoints import greedy_tokens, write_small_model
from op_cases import GROUPS, integers, normal, put
from pellucid import nn, optim
from pellucid.distributed import pieces, place_like, replicate, shard, sharding_of
from test_ops import assert_all_match

CPUS = ["cpu:0", "cpu:1"]
ORACLES = ["interp:0", "interp:1", "interp:2"]
TWO = ORACLES[:2]


@pytest.fixture(params=["cpu", "cuda"])
def pair(request):
    """Two devices that compile. One GPU is enough, since a group may mix kinds."""
    try:
        return CPUS if request.param == "cpu" else [pel.device("cuda").name, "cpu"]
    except pel.Error as error:
        pytest.skip(str(error))


@pytest.fixture
def moves():
    """Gives what has been decided about moving data since it was last asked."""

    def since():
        found = [each for each in pel.decisions() if each.site == "sharding"]
        pel.record_decisions(4096)
        return sorted(each.chose for each in found)

    pel.record_decisions(4096)
    yield since
    pel.stop_recording_decisions()


def spread(x, devices, axis):
    x = pel.asarray(x, device=devices[0])
    return replicate(x, devices) if axis is None else shard(x, devices, axis)


def along_nth_axis(x, devices, n):
    """Sharded along the nth of the axes that divide, counting round through them and through none."""
    axes = [axis for axis, extent in enumerate(x.shape) if extent % len(devices) == 0] + [None]
    return spread(x, devices, axes[n % len(axes)])


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_each_device_holds_its_piece(axis):
    data = normal(6, 3, 9)
    x = spread(data, ORACLES, axis)
    assert (x.shape, x.device) == (data.shape, "INTERP,INTERP:1,INTERP:2")
    assert sharding_of(x).axis == (None if axis is None else axis % 3)
    assert [piece.device for piece in pieces(x)] == sharding_of(x).devices == ["INTERP", "INTERP:1", "INTERP:2"]
    for piece, expected in zip(pieces(x), [data] * 3 if axis is None else np.split(data, 3, axis), strict=True):
        np.testing.assert_array_equal(piece.numpy(), expected)
    np.testing.assert_array_equal(x.numpy(), data)
    np.testing.assert_array_equal(x.to("cpu").numpy(), data)
    np.testing.assert_array_equal(shard(x, TWO, 0).numpy(), data)
    np.testing.assert_array_equal(pieces(shard(x, ORACLES, 2))[1].numpy(), data[:, :, 3:6])


def test_a_device_holds_only_its_own_bytes():
    devices = ["cpu:7", "cpu:8"]
    x = shard(pel.asarray(np.ones((512, 512), np.float32), device="cpu"), devices, 1)
    assert [pel.memory(name).active for name in devices] == [512 * 512 * 2] * 2
    del x
    assert [pel.memory(name).active for name in devices] == [0, 0]


def test_bad_placements_are_refused():
    x = pel.zeros((3, 4), device="interp")
    for call, message in {
        lambda: shard(x, TWO): r"axis 0 of \[3, 4\] does not divide among 2",
        lambda: shard(x, TWO, 2): "axis 2",
        lambda: replicate(x, []): "at least one device",
        lambda: replicate(x, ["cpu", "cpu:0"]): "has CPU twice",
        lambda: replicate(x, ["cpu", "nothing"]): "no device",
        lambda: replicate(x, ["cpu", "cpu:01"]): "cannot open",
        lambda: replicate(x, TWO) + replicate(x, CPUS): "Move one with to",
        lambda: place_like(x, x.T): "differ",
        lambda: pel.jit(sharding_of)(replicate(x, TWO)): "captured before",
        lambda: pel.jit(lambda y: shard(y, TWO, 1), dynamic={0: {1: pel.Dim("n", max=8)}})(x): "multiple_of",
    }.items():
        with pytest.raises(pel.Error, match=message):
            call()
    with pytest.raises(BufferError, match="cannot share memory"):
        replicate(x, CPUS).__dlpack__()
    assert shard(x, ["interp:1"]).device == "INTERP:1"


@pytest.mark.parametrize(
    "group", "movement reading writing reductions-float32 sorting-float32 products-float16 layers-float32".split()
)
@pytest.mark.parametrize(("devices", "first"), [(TWO, 0), (TWO, 1), (ORACLES, 0)])
def test_ops_agree_with_numpy_and_pytorch_when_sharded(group, devices, first):
    cases = list(GROUPS[group]())
    results = [case.ours(*(along_nth_axis(x, devices, first) for x in case.inputs)) for case in cases]
    assert_all_match(cases, results)


ROWS = np.array([2, 0, 2, 3])
PICKS = np.array([[0, 3], [1, 1], [2, 3], [0, 0]])

# Our expression, PyTorch's if it differs, and the shapes of x and y.
EXPRESSIONS = [
    ("x * y + xp.exp(x)", None, [(4, 6), (6,)]),
    ("x @ y", None, [(2, 4, 6), (6, 4)]),
    ("x.reshape(4, 12) + y.reshape(3, 16).reshape(4, 12)", None, [(2, 4, 6), (6, 8)]),
    ("xp.max(x, axis=0) * xp.prod(y, axis=1) + xp.mean(x)", "x.amax(0) * y.prod(1) + x.mean()", [(4, 6), (6, 2)]),
    ("xp.concat([x[1:, ::2], y], axis=1)", None, [(5, 4), (4, 2)]),
    ("xp.cumulative_sum(x, axis=0) + xp.sort(y)", "x.cumsum(0) + y.sort().values", [(4, 6), (4, 6)]),
    ("x[t(ROWS)] * y", None, [(4, 6), (4, 6)]),
    ("xp.take_along_axis(x, t(PICKS), axis=1) * y", "x.gather(1, t(PICKS)) * y", [(4, 6), (4, 2)]),
    ("put(x, slice(1, 3), y)", None, [(4, 6), (2, 6)]),
    (
        "nn.cross_entropy(nn.layer_norm(x, y), t(ROWS))",
        "nn.cross_entropy(nn.layer_norm(x, [6], y), t(ROWS))",
        [(4, 6), (6,)],
    ),
    (
        "nn.attention(x, y, y * y, causal=True)",
        "nn.scaled_dot_product_attention(x, y, y * y, is_causal=True, enable_gqa=True)",
        [(2, 4, 4, 2), (2, 2, 4, 2)],
    ),
    ("nn.max_pool2d(nn.conv2d(x, y, padding=1), 2)", None, [(2, 2, 4, 3), (4, 2, 3, 3)]),
    ("nn.conv2d(x, y, stride=2, groups=2)", None, [(2, 4, 3, 5), (4, 2, 1, 3)]),
]


def torch_put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


@pytest.mark.parametrize(("ours", "theirs", "shapes"), EXPRESSIONS)
def test_gradients_agree_with_pytorch_under_every_pair_of_shardings(ours, theirs, shapes):
    data = [normal(*shape) * scale for shape, scale in zip(shapes, (1, -0.5), strict=True)]
    x, y = (torch.tensor(each, requires_grad=True) for each in data)
    names = {"ROWS": ROWS, "PICKS": PICKS, "x": x, "y": y}
    expected = eval(theirs or ours, names | {"xp": torch, "nn": F, "t": torch.tensor, "put": torch_put})
    weights = np.asarray(normal(*expected.shape))
    (expected * torch.tensor(weights)).sum().backward()

    def loss(x, y):
        given = {"xp": pel, "nn": nn, "t": lambda ids: spread(ids, TWO, 0), "put": put, "x": x, "y": y}
        result = eval(ours, names | given)
        return pel.sum(result * pel.asarray(weights, device=TWO[1])), result

    axes = [[None, *(axis for axis, extent in enumerate(shape) if extent % 2 == 0)] for shape in shapes]
    for first in axes[0]:
        for second in axes[1]:
            inputs = spread(data[0], TWO, first), spread(data[1], TWO, second)
            gradients, result = pel.grad(loss, argnums=(0, 1), has_aux=True)(*inputs)
            for actual, wanted in zip((result, *gradients), (expected.detach(), x.grad, y.grad), strict=True):
                close(actual, wanted, 2e-5)
            assert [sharding_of(each).axis for each in gradients] == [first, second]


def test_ops_carry_the_sharding_along_and_move_nothing(moves):
    x, weight = spread(normal(4, 6, 8), TWO, 1), spread(normal(8, 2), TWO, None)
    moves()
    for result, axis, blocks in [
        (nn.softmax(x * 2 + pel.arange(8)), 1, 1),
        (x @ weight, 1, 1),
        (pel.sum(x, axis=0).T, 1, 1),
        (x.reshape(4, 2, 3, 8)[1:], 1, 1),
        (x.reshape(24, 8) + 1, 0, 4),
        (nn.attention(*[pel.expand_dims(x, axis=-1)] * 3), 1, 1),
        (nn.dropout(x, 0.5), 1, 1),
        (pel.zeros_like(x), 1, 1),
    ]:
        assert (sharding_of(result).axis, sharding_of(result).blocks) == (axis, blocks)
        pel.eval(result)
        assert (sharding_of(result).axis, sharding_of(result).blocks) == (axis, blocks)
    assert moves() == []


def test_each_transfer_is_a_decision(moves):
    data = normal(4, 10)
    x = spread(data, TWO, 0)
    assert moves() == ["a copy of each piece to its device"]
    close(pel.sum(x, axis=0), data.sum(0))
    assert moves() == ["an all-reduce"]
    close(shard(pel.sum(x, axis=0), TWO), data.sum(0))
    assert moves() == ["a reduce-scatter"]
    close(x @ pel.asarray(data.T, device=TWO[0]), data @ data.T)
    assert moves() == ["a copy to each device"]
    close(pel.flip(x, axis=0), data[::-1])
    assert [each.slow_path for each in pel.decisions() if each.chose == "an all-gather"] == [True]


def test_random_numbers_do_not_depend_on_the_sharding():
    results = []
    for x in pel.ones((6, 8), device="interp"), spread(np.ones((6, 8), np.float32), TWO, 1):
        pel.random.seed(3)
        results.append(nn.dropout(x, 0.5).numpy())
    np.testing.assert_array_equal(*results)


def test_a_write_in_place_changes_no_other_tensor():
    data = normal(4, 6)
    x = spread(data, CPUS, 1)

    @pel.jit
    def clear_first_row():
        x[0] = 0

    held, same = pieces(x), pel.jit(lambda y: y)(x)
    clear_first_row()
    np.testing.assert_array_equal(np.concatenate([piece.numpy() for piece in held], 1), data)
    np.testing.assert_array_equal(same.numpy(), data)
    np.testing.assert_array_equal(x.numpy(), put(data, 0, 0))
    assert sharding_of(x).axis == 1


@pytest.mark.parametrize("multiple", [1, 2])
def test_a_sharded_axis_may_be_dynamic(multiple):
    weight = spread(normal(6, 4), TWO, None)
    dim = pel.Dim("rows", max=64, multiple_of=multiple)
    f = pel.jit(lambda x: (pel.tanh(x @ weight).reshape(-1, 4), pel.mean(x)), dynamic={0: {1: dim}})
    for rows in (2, 10, 0):
        data = normal(3, rows, 6)
        result, mean = f(spread(data, TWO, 1))
        close(result, np.tanh(data @ normal(6, 4)).reshape(-1, 4))
        close(mean, data.mean() if rows else np.nan)


def test_an_index_out_of_range_on_any_device_is_an_error(pair):
    table = spread(normal(5, 4), pair, None)
    for ids in ([0, 1, 2, 9], [9, 1, 2, 0]):
        with pytest.raises(IndexError):
            pel.eval(table[spread(np.array(ids), pair, 0)])


def test_a_write_that_only_some_devices_made_cannot_be_read():
    x, table = spread(normal(4, 3), CPUS, 0), spread(normal(5), CPUS, None)

    @pel.jit
    def fill(ids):
        # The scan is a kernel of its own, so each device finds a bad index before it writes.
        x[:, :2] = pel.cumulative_sum(table[ids], axis=1)

    with pytest.raises(IndexError):
        fill(spread(np.array([[0, 1], [1, 2], [2, 3], [3, 9]]), CPUS, 0))
    with pytest.raises(IndexError):
        x.numpy()


def test_a_model_trains_with_its_batch_sharded(tmp_path, moves):
    theirs = write_small_model(tmp_path, "llama", num_hidden_layers=1, hidden_size=16, intermediate_size=8)
    ours = pel.models.load(tmp_path, dtype=pel.float32, device=",".join(TWO))
    ids = integers(2, 5, low=0, high=256, dtype=np.int64)
    expected = theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss
    expected.backward()
    step = pel.jit(nn.value_and_grad(ours, lambda x: nn.cross_entropy(ours(x[:, :-1]), x[:, 1:])))
    loss, gradients = step(spread(ids, TWO, 0))
    assert "an all-gather" not in moves()
    close(loss, expected.item())
    for name, parameter in theirs.named_parameters():
        close(gradients[name], parameter.grad)


def test_a_tensor_parallel_model_generates_the_same_tokens(tmp_path, moves):
    theirs = write_small_model(tmp_path, "llama", num_hidden_layers=1, hidden_size=16, intermediate_size=8)
    ours = pel.models.load(tmp_path, dtype=pel.float32, device=",".join(TWO))
    for name, parameter in ours.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.assign(shard(parameter, TWO, 1 if "o_proj" in name or "down_proj" in name else 0))
    assert ours.generate([1, 2, 3], max_tokens=4) == greedy_tokens(theirs, [1, 2, 3], 4)
    assert set(moves()) == {"an all-reduce"}


def test_a_gradient_passes_through_placements_inside_jit():
    x, weight = normal(4, 6), normal(6, 2)
    f = pel.jit(pel.grad(lambda x, w: pel.sum((shard(x, TWO) @ w.to("interp,interp:1")) ** 2), argnums=(0, 1)))
    of_x, of_weight = f(pel.asarray(x, device="interp"), pel.asarray(weight, device="interp"))
    close(of_x, 2 * x @ weight @ weight.T)
    close(of_weight, 2 * x.T @ x @ weight)


class Mlp(nn.Module):
    def __init__(self):
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.down(nn.gelu(self.up(x)))


def losses_of(model, batches, place, jit=pel.jit):
    optimizer = optim.AdamW(model, lr=0.01)

    @jit
    def step(x, y):
        loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(x), y))()
        optimizer.step(optim.clip_grad_norm(grads, 0.5)[0])
        return loss

    placed = [[place(x) for x in batch] for batch in batches]
    if jit is pel.jit:
        step.compile(*placed[0])
    with pel.forbid_compilation() if jit is pel.jit else contextlib.nullcontext():
        return [step(*batch).item() for batch in placed]


def pytorch_losses(model, batches):
    weights = {name: torch.tensor(value.numpy(), requires_grad=True) for name, value in model.state_dict().items()}
    optimizer = torch.optim.AdamW(weights.values(), lr=0.01)
    losses = []
    for x, y in batches:
        hidden = F.gelu(F.linear(torch.tensor(x), weights["up.weight"], weights["up.bias"]))
        loss = F.cross_entropy(F.linear(hidden, weights["down.weight"], weights["down.bias"]), torch.tensor(y))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return losses, {name: value.detach() for name, value in weights.items()}


BATCHES = list(zip(normal(4, 12, 8), integers(4, 12, low=0, high=4, dtype=np.int64), strict=True))


def test_data_parallel_training_equals_one_device(pair, moves):
    model = Mlp()
    expected, weights = pytorch_losses(model, BATCHES)
    model.to(",".join(pair))
    close(losses_of(model, BATCHES, lambda x: spread(x, pair, 0)), expected)
    assert not {"an all-gather", "a reduce-scatter"} & set(moves())
    for name, value in model.state_dict().items():
        for piece in pieces(value):
            close(piece, weights[name])


TENSOR_PARALLEL = {"up.weight": 0, "up.bias": 0, "down.weight": 1, "down.bias": None}


def place_parameters(model, devices, axes):
    for name, parameter in model.named_parameters():
        parameter.assign(spread(parameter.numpy(), devices, axes[name]))


def test_a_tensor_parallel_mlp_equals_one_device_with_one_all_reduce(pair, moves):
    model = Mlp()
    expected, weights = pytorch_losses(model, BATCHES)
    place_parameters(model, pair, TENSOR_PARALLEL)
    x = spread(BATCHES[0][0], pair, None)
    moves()
    pel.eval(pel.jit(model)(x))
    assert moves() == ["an all-reduce"]
    close(losses_of(model, BATCHES, lambda x: pel.asarray(x, device=",".join(pair))), expected)
    assert "an all-gather" not in moves()
    for name, value in model.state_dict().items():
        close(value, weights[name])
        assert sharding_of(value).axis == TENSOR_PARALLEL[name]


@pytest.mark.parametrize("jit", [pel.jit, lambda function: function])
def test_parameters_and_batch_may_both_be_sharded_and_a_checkpoint_keeps_that(jit, tmp_path):
    model = Mlp()
    expected, weights = pytorch_losses(model, BATCHES)
    place_parameters(model, TWO, dict.fromkeys(TENSOR_PARALLEL, 0))
    close(losses_of(model, BATCHES, lambda x: spread(x, TWO, 0), jit), expected)
    pel.save(tmp_path / "model.safetensors", model)
    model.load_state_dict(pel.load(tmp_path / "model.safetensors"))
    for name, value in model.state_dict().items():
        close(value, weights[name])
        assert sharding_of(value).axis == 0


def test_attention_and_convolution_stay_whole_kernels_on_each_device(moves):
    def loss(x, weight):
        heads = pel.checkpoint(lambda y: nn.conv2d(y, weight, padding=1))(x)
        return pel.mean(nn.attention(heads, heads, heads, causal=True) ** 2)

    data = normal(2, 2, 16, 16), normal(2, 2, 3, 3) / 4
    x, weight = (torch.tensor(each, requires_grad=True) for each in data)
    heads = F.conv2d(x, weight, padding=1)
    (F.scaled_dot_product_attention(heads, heads, heads, is_causal=True) ** 2).mean().backward()
    f = pel.jit(pel.grad(loss, argnums=(0, 1)))
    inputs = spread(data[0], CPUS, 0), spread(data[1], CPUS, None)
    moves()
    for actual, expected in zip(f(*inputs), (x.grad, weight.grad), strict=True):
        close(actual, expected)
    assert moves() == ["an all-reduce"]
    assert any(
        "attention_key_gradient" in kernel.ops
        for kernel in pel.explain(f, *inputs, repeats=1, measure_peaks=False).kernels
    )
