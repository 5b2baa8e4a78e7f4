"""The training steps of both examples on a CPU, beside the same steps in eager PyTorch."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pellucid as pel
import torch
import torch.nn.functional as F
import transformers
from timing import OURS, Result, medians, repeat

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist  # noqa: E402

Step = Callable[..., Any]


def _measure(name: str, shape: str, ours: Step, theirs: Step, batch: list[np.ndarray], rounds: int) -> Result:
    """Both start from the same weights, so their first losses must agree. Every step is handed its batch as arrays."""

    def our_step() -> Any:
        return ours(*map(pel.asarray, batch))

    def their_step() -> Any:
        return theirs(*map(torch.from_numpy, batch))

    for _ in range(2):
        got, want = our_step().item(), their_step().item()
        if not abs(got / want - 1) < 1e-3:
            raise SystemExit(f"{name}: the loss is {got}, and PyTorch's {want}")
    contenders = {OURS: repeat(our_step, pel.eval), "PyTorch": repeat(their_step)}
    return Result(name, shape, medians(contenders, rounds=rounds, sample=0.2, pause=0.1), 1, "steps/s")


class _TheirNet(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = torch.nn.ModuleList(torch.nn.Conv2d(*each, 3, padding=1) for each in [(1, 16), (16, 32)])
        self.hidden = torch.nn.Linear(32 * 7 * 7, 128)
        self.head = torch.nn.Linear(128, 10)

    def forward(self, pixels: torch.Tensor) -> Any:
        x = pixels / 64 - 1
        for convolution in self.convolutions:
            x = F.relu(F.max_pool2d(convolution(x), 2))
        return self.head(F.relu(self.hidden(x.flatten(1))))


def fashion_steps() -> tuple[Step, Step, list[np.ndarray]]:
    model, peer = fashion_mnist.Net(), _TheirNet()
    peer.load_state_dict({name: torch.tensor(x.numpy()) for name, x in model.state_dict().items()})
    optimizer, their_optimizer = pel.optim.AdamW(model, lr=1e-4), torch.optim.AdamW(peer.parameters(), 1e-4, fused=True)

    @pel.jit
    def ours(x: pel.Tensor, y: pel.Tensor) -> pel.Tensor:
        loss, grads = pel.nn.value_and_grad(model, lambda: pel.nn.cross_entropy(model(x), y))()
        optimizer.step(grads)
        return loss

    def theirs(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(peer(x), y)
        loss.backward()
        their_optimizer.step()
        their_optimizer.zero_grad()
        return loss

    rng = np.random.default_rng(0)
    size = fashion_mnist.BATCH
    return ours, theirs, [rng.integers(256, size=(size, 1, 28, 28), dtype=np.uint8), rng.integers(10, size=size)]


def gpt2_steps() -> tuple[Step, Step, list[np.ndarray]]:
    """The weights are random, and there is no dropout, as in the example."""
    config = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    peer = transformers.GPT2LMHeadModel(config)
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        model = pel.models.load(folder, device="cpu", dtype=pel.float32, mmap=False)
    optimizer, their_optimizer = pel.optim.AdamW(model, lr=1e-5), torch.optim.AdamW(peer.parameters(), 1e-5, fused=True)

    @pel.jit
    def ours(ids: pel.Tensor) -> pel.Tensor:
        loss, grads = pel.nn.value_and_grad(model, lambda: pel.nn.cross_entropy(model(ids[:, :-1]), ids[:, 1:]))()
        optimizer.step(pel.optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    def theirs(ids: torch.Tensor) -> torch.Tensor:
        loss = F.cross_entropy(peer(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        their_optimizer.step()
        their_optimizer.zero_grad()
        return loss

    return ours, theirs, [np.random.default_rng(0).integers(config.vocab_size, size=(4, 65))]


def _fashion() -> Iterator[Result]:
    yield _measure("train_convnet", f"Fashion-MNIST, batch {fashion_mnist.BATCH}", *fashion_steps(), rounds=7)


def _gpt2() -> Iterator[Result]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    yield _measure("train_gpt2", "GPT-2 124M, 4x64 tokens", *gpt2_steps(), rounds=3)


CASES = {"train_convnet": _fashion, "train_gpt2": _gpt2}
