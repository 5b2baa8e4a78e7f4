"""A whole training step of GPT-2 124M on a GPU, beside torch.compile."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import pellucid as pel
import torch
import torch.nn.functional as F
import transformers
from timing import OURS, Result, medians, repeat

BATCH, LENGTH, VOCABULARY = 16, 1024, 50304
STEPS = 50
# At 3e-4 without a warm-up both losses have a spike, whose height depends on every rounding.
RATE = 1e-4
SHAPE = f"GPT-2 124M, {BATCH}x{LENGTH} tokens"

Step = Callable[[Any], Any]


def save_model(folder: str) -> None:
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def batches(count: int) -> list[torch.Tensor]:
    """Tokens as unevenly frequent as words are, each often followed by the next, which a model can learn."""
    generator = torch.Generator().manual_seed(0)
    frequencies = 1 / torch.arange(1, VOCABULARY + 1)
    ids = torch.multinomial(frequencies, count * BATCH * (LENGTH + 1), True, generator=generator)
    ids[1::2] = (ids[:-1:2] + 1) % VOCABULARY
    return list(ids.view(count, BATCH, LENGTH + 1))


def our_step(folder: str) -> Step:
    model = pel.models.load(folder, device="cuda", dtype=pel.float32)
    optimizer = pel.optim.AdamW(model, lr=RATE)

    @pel.jit
    def step(ids: pel.Tensor) -> pel.Tensor:
        with pel.autocast(pel.bfloat16):
            loss, grads = pel.nn.value_and_grad(model, lambda: pel.nn.cross_entropy(model(ids[:, :-1]), ids[:, 1:]))()
        optimizer.step(grads)
        return loss

    return step


def their_step(folder: str) -> Step:
    """The forward pass is spelled out, as in nanoGPT, since transformers' own builds masks and breaks the graph."""
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).to("cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    body = model.transformer

    @torch.compile
    def loss_of(ids: torch.Tensor) -> torch.Tensor:
        x = body.wte(ids[:, :-1]) + body.wpe.weight
        for block in body.h:
            q, k, v = block.attn.c_attn(block.ln_1(x)).view(BATCH, LENGTH, 3, 12, 64).permute(2, 0, 3, 1, 4).unbind()
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.attn.c_proj(mixed.transpose(1, 2).reshape(x.shape))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))
        return F.cross_entropy(model.lm_head(body.ln_f(x)).flatten(0, 1), ids[:, 1:].flatten())

    def step(ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _train(name: str, folder: str) -> dict[str, Any]:
    """The first steps of one contender, which has this process to itself."""
    step = (our_step if name == OURS else their_step)(folder)
    data = [pel.asarray(ids, device="cuda") if name == OURS else ids.cuda() for ids in batches(STEPS)]
    start = time.perf_counter()
    losses = [step(data[0]).item()]
    first = time.perf_counter() - start
    losses += [step(ids).item() for ids in data[1:]]
    peak = pel.memory("cuda").peak if name == OURS else torch.cuda.max_memory_allocated()
    return {"first": first, "losses": losses, "peak": peak}


def _train_cold(name: str, folder: str) -> dict[str, Any]:
    caches = {
        switch: f"{folder}/{switch}" for switch in ("PELLUCID_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    }
    environment = os.environ | caches | {"CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, __file__, name, folder]
    result: dict[str, Any] = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    return result


def run(budget: float) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        runs = {name: _train_cold(name, folder) for name in (OURS, "torch.compile")}
        ours, theirs = (each["losses"] for each in runs.values())
        gap = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
        print(
            f"train: the loss goes from {ours[0]:.3f} to {ours[-1]:.3f}, within {gap:.2%} of PyTorch's", file=sys.stderr
        )
        if not gap < 0.02:
            raise SystemExit(f"train: the losses differ.\n{ours}\n{theirs}")
        yield Result("first_step", SHAPE, {name: each["first"] for name, each in runs.items()}, 0, "s")
        yield Result("train_memory", SHAPE, {name: each["peak"] / 2**30 for name, each in runs.items()}, 0, "GiB")

        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/TORCHINDUCTOR_CACHE_DIR"
        our, their = our_step(folder), their_step(folder)
        ids = batches(1)[0].cuda()
        our_ids = pel.asarray(ids, device="cuda")

        def measure(case: str, step: Step) -> Result:
            contenders = {
                OURS: repeat(lambda: step(our_ids), pel.eval),
                "torch.compile": repeat(lambda: their(ids), lambda _: torch.cuda.synchronize()),
            }
            seconds = medians(contenders, rounds=7, sample=0.2, pause=0)
            return Result(case, SHAPE, {name: 1000 * each for name, each in seconds.items()}, 0, "ms")

        yield measure("train", our)
        if budget:
            pel.tune(our, our_ids, budget=budget, progress=False)
            yield measure("train, tuned", our_step(folder))


if __name__ == "__main__":
    print(json.dumps(_train(*sys.argv[1:])))
