"""Fine-tunes GPT-2 on a text file, and writes a folder that Pellucid and transformers load."""

import argparse
from pathlib import Path

import numpy as np
import pellucid as pel
from pellucid import nn, optim


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--bfloat16", action="store_true", help="compute products in bfloat16")
    options = parser.parse_args()

    model = pel.models.load(options.model, dtype=pel.float32)
    tokens = np.array(model.tokenizer.encode(options.text.read_text(encoding="utf-8")))
    if len(tokens) <= options.length:
        parser.error(f"the text has {len(tokens)} tokens, and needs more than {options.length}")
    optimizer = optim.AdamW(model)
    schedule = optim.cosine_decay(options.lr, options.steps)

    @pel.jit
    def step(ids: pel.Tensor) -> pel.Tensor:
        with pel.autocast(pel.bfloat16 if options.bfloat16 else None):
            loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(ids[:, :-1]), ids[:, 1:]))()
        optimizer.step(optim.clip_grad_norm(grads, 1.0)[0])
        return loss

    random = np.random.default_rng(0)
    for i in range(options.steps):
        starts = random.integers(len(tokens) - options.length, size=(options.batch, 1))
        optimizer.lr = schedule(i)
        loss = step(pel.asarray(tokens[starts + np.arange(options.length + 1)]))
        print(f"step {i + 1}: loss {loss.item():.3f}", flush=True)
    model.save(options.output)


if __name__ == "__main__":
    main()
