"""One token of a model of Llama-3.2-1B's shape, beside torch.compile with a CUDA graph."""

import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import pellucid as pel
import torch
import torch.nn.functional as F
import transformers
from timing import OURS, Result

SLOTS, PROMPT, HEAD = 256, 8, 64
CONFIG: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def random_model() -> Any:
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**CONFIG), dtype=torch.bfloat16
        ).eval()


def their_step(model: Any) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Spelled out with a static cache and one product for queries, keys and values, as gpt-fast has it."""
    body = model.model
    joined = [
        torch.cat([each.self_attn.q_proj.weight, each.self_attn.k_proj.weight, each.self_attn.v_proj.weight])
        for each in body.layers
    ]
    caches = [[torch.zeros(1, 8, SLOTS, HEAD, device="cuda", dtype=torch.bfloat16) for _ in "kv"] for _ in body.layers]
    slots = torch.arange(SLOTS, device="cuda")
    cosines, sines = body.rotary_emb(joined[0], slots[None])

    def step(token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        def rotated(x: torch.Tensor) -> torch.Tensor:
            swapped = torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)
            return x * cosines[:, position] + swapped * sines[:, position]

        x = body.embed_tokens(token)
        for layer, weight, (keys, values) in zip(body.layers, joined, caches, strict=True):
            q, k, v = F.linear(layer.input_layernorm(x), weight).view(1, -1, 1, HEAD).split([32, 8, 8], 1)
            keys[:, :, position], values[:, :, position] = rotated(k), v
            scores = rotated(q).view(1, 8, 4, 1, HEAD).float() * keys[:, :, None]
            weights = torch.where(slots <= position, scores.sum(-1) * HEAD**-0.5, -torch.inf).softmax(-1)
            mixed = (weights[..., None] * values[:, :, None]).sum(-2).to(x.dtype)
            x = x + layer.self_attn.o_proj(mixed.view(x.shape))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        position.add_(1)
        logits: torch.Tensor = model.lm_head(body.norm(x))
        token.copy_(logits.argmax(-1))
        return logits

    return torch.compile(step, fullgraph=True, options={"coordinate_descent_tuning": True})


def our_seconds(model: Any) -> float:
    """For each token after the first, all of which reach the host."""
    tokens = model.stream(list(range(PROMPT)), max_tokens=SLOTS - PROMPT, stop_at_end_token=False)
    next(tokens)
    start = time.perf_counter()
    count = sum(1 for _ in tokens)
    return (time.perf_counter() - start) / count


@torch.no_grad()
def run() -> Iterator[Result]:
    model = random_model()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        ours = pel.models.load(folder, device="cuda")
    step, cache = their_step(model), ours.new_cache(1, SLOTS)
    token = torch.zeros(1, 1, dtype=torch.int64, device="cuda")
    position = torch.zeros(1, dtype=torch.int64, device="cuda")
    for number in range(PROMPT):
        got = torch.from_dlpack(ours(pel.asarray([[number]], device="cuda"), cache=cache)).float()
        want = step(token.fill_(number), position).float()
        error = ((got - want).norm() / want.norm()).item()
        if not error < 3e-2:
            raise SystemExit(f"llama_decode: the logits have a relative error of {error:.2g}")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(token, position)

    def their_seconds() -> float:
        position.fill_(PROMPT)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(SLOTS - PROMPT):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / (SLOTS - PROMPT)

    rounds = [(our_seconds(ours), their_seconds()) for _ in range(6)][1:]
    medians = {
        name: 1000 * sorted(times)[2]
        for name, times in zip((OURS, "torch.compile"), zip(*rounds, strict=True), strict=True)
    }
    yield Result("llama_decode", f"Llama-3.2-1B's shape, {SLOTS} slots", medians, 0, "ms")
