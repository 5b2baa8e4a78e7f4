"""Greedy generation, one token at a time with a key-value cache, beside transformers."""

import tempfile
from collections.abc import Iterator

import pellucid as pel
import torch
import transformers
from timing import OURS, Result, medians, repeat

PROMPT_TOKENS = 8
NEW_TOKENS = 64


def _measure(name: str, config: transformers.PretrainedConfig, device: str) -> Result:
    """The weights are random, since speed does not depend on them and a download is not always possible."""
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    with tempfile.TemporaryDirectory() as folder:
        theirs = theirs.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
        theirs.save_pretrained(folder)
        ours = pel.models.load(folder, device=device)
        prompt = torch.randint(config.vocab_size, (1, PROMPT_TOKENS), device=device)
        our_prompt = pel.asarray(prompt, device=device)
        with torch.inference_mode():
            want = theirs(prompt).logits.float()
        error = ((torch.from_dlpack(ours(our_prompt)).float() - want).norm() / want.norm()).item()
        if not error < (3e-2 if device == "cuda" else 1e-4):
            raise SystemExit(f"{name}: the logits have a relative error of {error:.2g}")

        def our_tokens() -> object:
            cache, ids = ours.new_cache(1, PROMPT_TOKENS + NEW_TOKENS), our_prompt
            for _ in range(NEW_TOKENS):
                ids = pel.argmax(ours(ids, cache=cache)[:, -1:], axis=-1)
                ids.item()
            return ids

        @torch.inference_mode()
        def their_tokens() -> object:
            cache, ids = transformers.DynamicCache(config=config), prompt
            for _ in range(NEW_TOKENS):
                ids = theirs(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
                ids.item()
            return ids

        contenders = {OURS: repeat(our_tokens), "transformers": repeat(their_tokens)}
        seconds = medians(contenders, rounds=5, sample=0.1, pause=0.25)
    return Result("decode", f"{name}, {PROMPT_TOKENS} + {NEW_TOKENS} tokens", seconds, NEW_TOKENS, "tokens/s")


def run(device: str) -> Iterator[Result]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    yield _measure("GPT-2 124M", transformers.GPT2Config(), device)
