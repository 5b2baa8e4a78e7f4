"""Layers, optimizers and whole training steps against PyTorch."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
import torch
import transformers
from checkpoints import PROGRAM, write_small_model
from op_cases import integers, normal
from pellucid import nn, optim

EXAMPLES = Path(__file__).parents[2] / "examples"


def arrays(module):
    return {name: value.numpy().copy() for name, value in module.state_dict().items()}


def assert_same_state(ours, theirs):
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for name, value in ours.state_dict().items():
        np.testing.assert_allclose(np.asarray(value), theirs.state_dict()[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("Conv1d", (4, 6, 3, 2, 1, 1, 2), (2, 4, 7)),
        ("Conv2d", (4, 2, (3, 2), 1, 1, 2, 1, False), (2, 4, 5, 5)),
        ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), (2, 4, 3, 3)),
        ("MaxPool2d", (3, 2, 1), (2, 1, 5, 5)),
        ("AvgPool2d", (2,), (2, 1, 5, 5)),
        ("BatchNorm2d", (4,), (2, 4, 3, 3)),
        ("GroupNorm", (2, 4), (2, 4, 3)),
    ],
)
def test_layers_interchange_with_pytorch(name, arguments, shape):
    ours, theirs = getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
    ours.load_state_dict(arrays(theirs))
    x = normal(*shape)
    for training in (True, False):
        expected = theirs.train(training)(torch.tensor(x)).detach()
        np.testing.assert_allclose(np.asarray(ours.train(training)(pel.asarray(x))), expected, atol=1e-5)
    assert_same_state(ours, theirs)


def test_a_sequence_of_layers_interchanges_with_pytorch():
    ours = nn.Sequential(nn.Linear(5, 4), nn.relu, nn.Sequential(nn.LayerNorm(4), pel.tanh), nn.Linear(4, 2))
    inner = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.Tanh())
    theirs = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.ReLU(), inner, torch.nn.Linear(4, 2))
    ours.load_state_dict(arrays(theirs))
    x = normal(3, 5)
    np.testing.assert_allclose(np.asarray(ours(pel.asarray(x))), theirs(torch.tensor(x)).detach(), atol=1e-5)
    assert (len(ours), ours[-1].weight.shape) == (4, (2, 4))


def test_multihead_attention_interchanges_with_pytorch():
    ours, theirs = nn.MultiheadAttention(8, 2), torch.nn.MultiheadAttention(8, 2, batch_first=True)
    torch.nn.init.normal_(theirs.in_proj_bias)
    ours.load_state_dict(arrays(theirs))
    inputs = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 8)[::-1].copy()
    expected = theirs(*map(torch.tensor, inputs))[0].detach()
    np.testing.assert_allclose(np.asarray(ours(*map(pel.asarray, inputs))), expected, atol=1e-5)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("AdamW", {"betas": (0.0, 0.9)}),
    ],
)
def test_optimizers_follow_pytorch_while_the_rate_changes(name, options, jitted):
    ours, theirs = nn.Linear(5, 3), torch.nn.Linear(5, 3)
    ours.load_state_dict(arrays(theirs))
    mine, reference = getattr(optim, name)(ours, **options), getattr(torch.optim, name)(theirs.parameters(), **options)
    x = normal(4, 5)

    def step(x):
        _, gradients = nn.value_and_grad(ours, lambda: pel.sum(ours(x) ** 2))()
        gradients, norm = optim.clip_grad_norm(gradients, 2.0)
        mine.step(gradients)
        return norm

    step = pel.jit(step) if jitted else step

    def run(i):
        mine.lr = reference.param_groups[0]["lr"] = 0.1 / (i + 1)
        reference.zero_grad()
        theirs(torch.tensor(x)).square().sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 2.0)
        reference.step()
        assert step(pel.asarray(x)).item() == pytest.approx(norm.item(), rel=1e-4)

    run(0)
    run(1)
    run(2)
    with pel.forbid_compilation():
        run(3)
        run(4)
    assert_same_state(ours, theirs)


@pytest.mark.parametrize("jitted", [False, True])
def test_accumulated_gradients_are_pytorchs(jitted):
    ours, theirs = nn.Linear(5, 3), torch.nn.Linear(5, 3)
    ours.load_state_dict(arrays(theirs))

    def add(total, x):
        return optim.accumulate(total, nn.value_and_grad(ours, lambda: pel.sum(ours(x) ** 2))()[1], 1 / 3)

    add, total = pel.jit(add) if jitted else add, {}
    for x in normal(3, 4, 5):
        total = add(total, pel.asarray(x))
        (theirs(torch.tensor(x)).square().sum() / 3).backward()
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(np.asarray(total[name]), parameter.grad, rtol=1e-4, atol=1e-6)
    with pytest.raises(pel.ValueError, match="bias has the shape"):
        optim.accumulate(total, {"bias": pel.ones(1)})
    assert optim.accumulate({}, {"w": pel.ones(2, dtype=pel.bfloat16)})["w"].dtype == pel.float32


def test_a_bad_gradient_changes_nothing():
    model = nn.Linear(2, 2)
    before = model.bias.tolist()
    with pytest.raises(pel.ValueError, match="weight has the shape"):
        optim.SGD(model).step({"bias": pel.ones(2), "weight": pel.ones(3)})
    assert model.bias.tolist() == before


def test_schedules():
    schedule = optim.join_schedules([optim.linear_schedule(0, 1, 2), optim.cosine_decay(1, 4, 0.5)], [2])
    assert [schedule(i) for i in (0, 1, 2, 4, 6, 9)] == pytest.approx([0, 0.5, 1, 0.75, 0.5, 0.5])
    assert [optim.step_decay(8, 0.5, 2)(i) for i in range(5)] == [8, 8, 4, 4, 2]


def test_gpt2_follows_pytorch_for_50_steps(tmp_path):
    theirs = write_small_model(tmp_path / "start", "gpt2", n_layer=1, initializer_range=0.02)
    ours = pel.models.load(tmp_path / "start", dtype=pel.float32)
    mine, reference = optim.AdamW(ours, lr=3e-3), torch.optim.AdamW(theirs.parameters(), lr=3e-3)

    @pel.jit
    def step(ids):
        loss, gradients = nn.value_and_grad(ours, lambda: nn.cross_entropy(ours(ids[:, :-1]), ids[:, 1:]))()
        mine.step(gradients)
        return loss

    losses = []
    for ids in np.tile(integers(5, 4, 17, low=0, high=256, dtype=np.int64), (10, 1, 1)):
        expected = theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss
        reference.zero_grad()
        expected.backward()
        reference.step()
        losses.append(step(pel.asarray(ids)).item())
        assert losses[-1] == pytest.approx(expected.item(), abs=1e-3)
    assert losses[-1] < losses[0] - 1

    ours.save(tmp_path / "trained")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained")
    np.testing.assert_array_equal(
        loaded.lm_head.weight.detach(), np.asarray(ours.state_dict()["transformer.wte.weight"])
    )


def run_example(name, *arguments):
    """The lines that an example prints. One in C++ is built beside the program."""
    command = [sys.executable, EXAMPLES / name] if name.endswith(".py") else [Path(PROGRAM).parent / "examples" / name]
    if not command[-1].exists():
        pytest.skip(f"{command[-1]} is not built")
    return subprocess.check_output([*command, *map(str, arguments)], text=True).splitlines()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("finetune_gpt2.py", "--model ./start --steps 20 --length 16 --lr 0.01 --bfloat16"),
        ("finetune_gpt2", "./start 20 0.01"),
    ],
)
def test_the_fine_tuning_example_lowers_the_loss(tmp_path, monkeypatch, name, options):
    write_small_model(tmp_path / "start", "gpt2", n_layer=1, initializer_range=0.02)
    (tmp_path / "text").write_text("to and fro " * 20)
    monkeypatch.chdir(tmp_path)
    losses = [float(line.split()[-1]) for line in run_example(name, "text", "tuned", *options.split())]
    assert losses[-1] < losses[0] / 2
    assert (tmp_path / "tuned/model.safetensors").exists()


class Net(nn.Module):
    def __init__(self):
        self.convolution = nn.Conv2d(1, 2, 3)
        self.norm = nn.BatchNorm(2)
        self.dropout = nn.Dropout(0.25)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.dropout(nn.max_pool2d(nn.relu(self.norm(self.convolution(x))), 2).reshape(-1, 8)))


def new_run(seed, jitted=True):
    pel.random.seed(seed)
    model = Net()
    optimizer = optim.AdamW(model, lr=0.01)
    x, labels = pel.asarray(normal(4, 1, 6, 6)), pel.asarray([0, 1, 2, 1])

    def step():
        loss, gradients = nn.value_and_grad(model, lambda: nn.cross_entropy(model(x), labels))()
        optimizer.step(gradients)
        return loss

    return model, optimizer, pel.jit(step) if jitted else step


@pel.numerics(deterministic=True)
def test_a_resumed_run_continues_bit_for_bit(tmp_path):
    path = tmp_path / "run.safetensors"
    model, optimizer, step = new_run(1)
    for _ in range(3):
        step()
    optimizer.lr = 0.003
    pel.save(path, {"model": model, "optimizer": optimizer.state_dict(), "random": pel.random.get_state()})
    expected = [step().item() for _ in range(4)]

    model, optimizer, step = new_run(2)
    saved = pel.load(path)
    for prefix, owner in (("model.", model), ("optimizer.", optimizer)):
        owner.load_state_dict({name.removeprefix(prefix): x for name, x in saved.items() if name.startswith(prefix)})
    pel.random.set_state(saved["random"])
    assert [step().item() for _ in range(4)] == expected
    assert model.norm.num_batches_tracked.item() == 7


def test_a_jitted_step_follows_the_plain_one_call_after_call():
    runs = []
    for jitted in (False, True):
        model, optimizer, step = new_run(3, jitted)
        losses = []
        for i in range(8):
            optimizer.lr = 0.01 / (i + 1)
            model.train(i != 4)
            if i == 6:
                model.head.bias = model.head.bias + losses[0]
            losses.append(step())
        runs.append(([loss.item() for loss in losses], model.norm.running_var.tolist(), model.head.bias.tolist()))
    for plain, replayed in zip(*runs, strict=True):
        assert replayed == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize("jitted", [False, True])
def test_memory_is_flat_while_losses_are_added_up_unread(jitted):
    _, _, step = new_run(1, jitted)
    total = pel.zeros(())
    used = []
    for _ in range(3000 if jitted else 1000):
        total = total + step()
        used.append(pel.memory().active)
    third = len(used) // 3
    assert max(used[2 * third :]) <= max(used[third : 2 * third]) <= used[5] + 65536
    assert np.isfinite(total.item())


@pytest.mark.parametrize(("name", "options"), [("fashion_mnist.py", "--data . --epochs 2"), ("fashion_mnist", ". 2")])
def test_the_fashion_mnist_example_learns(tmp_path, monkeypatch, name, options):
    """On stripes whose place is the label."""
    labels = integers(1000, low=0, high=10, dtype=np.uint8)
    images = 200 * (np.arange(28)[:, None] // 2 == labels[:, None, None]) + integers(1000, 28, 28, low=0, high=50)
    for part in ("train", "t10k"):
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(bytes(16) + images.astype(np.uint8).tobytes(), 1)
        )
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    monkeypatch.chdir(tmp_path)
    assert float(run_example(name, *options.split())[-1].split()[-1].rstrip("%")) > 90


@pytest.mark.parametrize("target", ["cpu", "cuda", "vulkan"], indirect=True)
@pytest.mark.parametrize("jitted", ["nothing", "the step", "its halves"])
@pytest.mark.parametrize(("ids", "targets"), [([0, 1, 2, 9], [0, 1, 2, 0]), ([0, 1, 2, 3], [0, 1, 2, 9])])
def test_a_step_with_a_bad_index_changes_nothing(target, jitted, ids, targets):
    model = nn.Sequential(nn.Embedding(5, 4096), nn.Dropout(0.1), nn.Linear(4096, 3)).to(target)
    optimizer = optim.AdamW(model)

    def differentiate(ids, targets):
        return nn.value_and_grad(model, lambda: nn.cross_entropy(model(ids), targets))()

    halves = [pel.jit(f) if jitted == "its halves" else f for f in (differentiate, optimizer.step)]

    def step(ids, targets):
        loss, gradients = halves[0](ids, targets)
        halves[1](gradients)
        return loss

    def state():
        return {name: x.tolist() for name, x in (model.state_dict() | optimizer.state_dict()).items()}

    step = pel.jit(step) if jitted == "the step" else step
    good = pel.asarray([0, 1, 2, 0], device=target)
    step(good, good)
    before = state()
    with pytest.raises(IndexError):
        step(pel.asarray(ids, device=target), pel.asarray(targets, device=target)).item()
    assert state() == before
    step(good, good)
    assert state() != before


@pytest.mark.parametrize("jitted", [False, True])
def test_a_step_that_lacks_memory_changes_nothing(jitted):
    model, x = nn.Linear(64, 64).to("cpu"), pel.asarray(np.ones((4096, 64), np.float32), device="cpu")
    optimizer = optim.AdamW(model)

    def step():
        optimizer.step(nn.value_and_grad(model, lambda: pel.sum(pel.tanh(model(x))))()[1])

    def state():
        return {name: x.tolist() for name, x in (model.state_dict() | optimizer.state_dict()).items()}

    step = pel.jit(step) if jitted else step
    step()
    before = state()
    pel.set_memory_limit(pel.memory("cpu").active + (256 << 10), "cpu")
    try:
        with pytest.raises(MemoryError):
            step()
    finally:
        pel.set_memory_limit(None, "cpu")
    assert state() == before
    step()
    assert state() != before
