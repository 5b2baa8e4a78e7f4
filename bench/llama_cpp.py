"""Decoding SmolLM2-135M with 16-bit weights on a CPU, beside llama.cpp, whose `llama-bench` must be on the PATH.

conda-forge's build 9222 for x86-64 has no AVX instruction, so a build for the processor is a far stronger peer.
"""

import json
import shutil
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import exports
import pellucid as pel
import torch
import transformers
from timing import OURS, Result

TOKENS = 16
ALIGNMENT = 32
# Each type's name, and its number in a GGUF file.
TYPES = {torch.bfloat16: ("bfloat16", 30), torch.float16: ("float16", 1)}
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: str | int | float) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + _text(value)
    return struct.pack("<II", 4, value) if isinstance(value, int) else struct.pack("<If", 6, value)


def _write_gguf(model: Any, path: Path) -> None:
    """Version 3, without a tokenizer. Norms are float32, as llama.cpp's own converter leaves them."""
    config = model.config
    fields: dict[str, str | int | float] = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "no_vocab",
        "llama.vocab_size": config.vocab_size,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.block_count": config.num_hidden_layers,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }
    tensors = {name: x.detach() if x.ndim == 2 else x.detach().float() for name, x in model.named_parameters()}
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(fields))
    head += b"".join(_text(key) + _value(value) for key, value in fields.items())
    offset = 0
    for name, x in tensors.items():
        for theirs, ours in NAMES.items():
            name = name.replace(theirs, ours)
        kind = TYPES[x.dtype][1] if x.ndim == 2 else 0
        head += _text(name) + struct.pack(f"<I{x.ndim}QIQ", x.ndim, *reversed(x.shape), kind, offset)
        offset += x.nbytes + -x.nbytes % ALIGNMENT
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        for data in (head, *(x.view(torch.uint8).numpy().tobytes() for x in tensors.values())):
            file.write(data + bytes(-len(data) % ALIGNMENT))
    partial.rename(path)


def checkpoint(dtype: torch.dtype) -> Path:
    """A folder with the same random weights for both, and the logits that transformers gives for the first 8 tokens."""
    folder = exports.FOLDER / f"smollm2_{TYPES[dtype][0]}"
    if (folder / "model.gguf").exists():
        return folder
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model: Any = transformers.LlamaForCausalLM(config)
    model.to(dtype).save_pretrained(folder)
    with torch.inference_mode():
        torch.save(model.float()(torch.arange(8)[None]).logits[0], folder / "logits.pt")
    _write_gguf(model.to(dtype), folder / "model.gguf")
    return folder


def _measure(dtype: torch.dtype, program: str) -> Result:
    """Our time includes choosing each token, which `llama-bench` leaves out."""
    folder = checkpoint(dtype)
    model = pel.models.load(folder, device="cpu")
    cache, want = model.new_cache(1, 8), torch.load(folder / "logits.pt")
    got = torch.cat([torch.from_dlpack(model(pel.asarray([i]), cache=cache)).float() for i in range(8)])
    if not (error := ((got - want).norm() / want.norm()).item()) < 5e-2:
        raise SystemExit(f"llama_cpp: our logits have a relative error of {error:.2g}")

    def ours() -> float:
        start = time.perf_counter()
        model.generate([1], TOKENS, stop_at_end_token=False)
        return time.perf_counter() - start

    def theirs() -> float:
        options = f"-p 0 -n {TOKENS} -r 1 -t {torch.get_num_threads()} -o json".split()
        output = subprocess.run(
            [program, "-m", folder / "model.gguf", *options], capture_output=True, check=True
        ).stdout
        return float(json.loads(output)[0]["avg_ns"]) / 1e9

    model.generate([1], 2)
    rounds = [(ours(), theirs()) for _ in range(3)]
    seconds = {name: statistics.median(each[i] for each in rounds) for i, name in enumerate((OURS, "llama.cpp"))}
    return Result("llama_cpp", f"SmolLM2-135M, {TYPES[dtype][0]}", seconds, TOKENS, "tokens/s")


def run() -> Iterator[Result]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    program = shutil.which("llama-bench")
    if program is None:
        print(
            "llama_cpp: skipped, since llama-bench is not on the PATH. conda-forge's llama.cpp has it.", file=sys.stderr
        )
        return
    for dtype in TYPES:
        yield _measure(dtype, program)
