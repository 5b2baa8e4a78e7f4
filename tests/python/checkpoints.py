"""Small models with random weights, written by transformers, and the program under test."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = os.environ.get("PELLUCID_PROGRAM") or str(Path(__file__).parents[2] / "build/release/pellucid")

# One token for each byte, and END for the end of a text.
END = 256
COMMON = {"vocab_size": 261, "bos_token_id": END, "eos_token_id": END, "initializer_range": 0.2}
SMALL_GPT2 = {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_positions": 64}
SMALL_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 64,
}


def byte_tokenizer() -> tokenizers.Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


def small_model(kind: str, **settings: Any) -> Any:
    sizes = SMALL_GPT2 if kind == "gpt2" else SMALL_LLAMA
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**COMMON, **sizes, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # Biases start at 0 and norms at 1, which would hide their being left out.
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def write_small_model(folder: Path, kind: str, **settings: Any) -> Any:
    model = small_model(kind, **settings)
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def edit_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def greedy_tokens(reference: Any, prompt: list[int], count: int) -> list[int]:
    """What transformers' model gives, past any end token."""
    tokens: list[int] = []
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(reference(torch.tensor([prompt + tokens]), logits_to_keep=1).logits[0, -1].argmax()))
    return tokens


def run_program(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, encoding="utf-8", timeout=600)
