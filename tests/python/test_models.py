"""Small language models with random weights, on every device, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pellucid as pel
import pytest
import safetensors.torch
import torch
import transformers
from checkpoints import END, byte_tokenizer, edit_json, greedy_tokens, small_model, write_small_model

ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("gpt2", {}),
    "gpt2 variants": (
        "gpt2",
        {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
    "grouped queries": ("llama", {}),
    "one key head, biases, tied": (
        "llama",
        {
            "num_key_value_heads": 1,
            "head_dim": 24,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "llama3 rope": (
        "llama",
        {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ROPE}},
    ),
    "yarn rope": ("llama", {"rope_parameters": {"rope_type": "yarn", "beta_fast": 2.0, "beta_slow": 0.2, **ROPE}}),
    "mistral window": ("mistral", {"sliding_window": 5}),
    "qwen2 window": ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}
IDS = np.random.default_rng(0).integers(0, END, (2, 21))
PROMPT = IDS[0, :9].tolist()


def expected_logits(reference: Any, ids: np.ndarray, **options: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return reference(torch.tensor(ids), **{name: torch.tensor(x) for name, x in options.items()}).logits.numpy()


def assert_close(actual: pel.Tensor, expected: np.ndarray) -> None:
    np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=2e-4, strict=True)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory: pytest.TempPathFactory) -> tuple[Path, Any]:
    folder = tmp_path_factory.mktemp("gpt2")
    return folder, write_small_model(folder, "gpt2")


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_whole_and_through_the_cache(name: str, device: str, tmp_path: Path) -> None:
    kind, settings = MODELS[name]
    reference = small_model(kind, **settings)
    reference.save_pretrained(tmp_path)
    expected = expected_logits(reference, IDS)
    model = pel.models.load(tmp_path, device=device)

    cache = model.new_cache(2, 30)
    for start, end in [(0, 13), (13, 14), (14, 15), (15, 21)]:
        assert_close(model(IDS[:, start:end], cache=cache), expected[:, start:end])
        assert cache.length == end
    if name in ("gpt2", "grouped queries", "mistral window"):
        assert_close(model(IDS), expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_padded_batch_takes_a_mask_and_positions(kind: str, device: str, tmp_path: Path) -> None:
    reference = write_small_model(tmp_path, kind)
    mask = np.ones_like(IDS)
    mask[1, :6] = 0
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
    expected = expected_logits(reference, IDS, attention_mask=mask, position_ids=positions)

    model = pel.models.load(tmp_path, device=device)
    cache = model.new_cache(2, 21)
    prompt = model(IDS[:, :20], cache=cache, mask=mask[:, :20], positions=positions[:, :20]).numpy()
    last = model(IDS[:, 20:], cache=cache, mask=mask, positions=positions[:, 20:]).numpy()
    logits = np.concatenate([prompt, last], axis=1)
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(logits[mask == 1], expected[mask == 1], rtol=0, atol=2e-4)


def test_a_truncated_cache_forgets_and_a_copy_is_independent(gpt2: tuple[Path, Any], device: str) -> None:
    model = pel.models.load(gpt2[0], device=device)
    cache = model.new_cache(1, 40)
    model(IDS[:1, :12], cache=cache)
    branch = cache.copy()
    cache.truncate(5)
    joined = np.concatenate([IDS[:1, :5], IDS[1:]], axis=1)
    assert_close(model(IDS[1:], cache=cache), expected_logits(gpt2[1], joined)[:, 5:])
    assert_close(model(IDS[0, 12:], cache=branch), expected_logits(gpt2[1], IDS[:1])[0, 12:])


def test_a_jitted_function_says_where_its_tokens_go(gpt2: tuple[Path, Any]) -> None:
    model = pel.models.load(gpt2[0])
    cache = model.new_cache(1, 8)
    step = pel.jit(lambda ids, start: model(ids, cache=cache, start=start))
    expected = expected_logits(gpt2[1], IDS[:1, :3])
    for at in range(3):
        assert_close(step(pel.asarray(IDS[:1, at : at + 1]), at), expected[:, at : at + 1])
    with pytest.raises(ValueError, match="a replay cannot advance a cache"):
        pel.jit(lambda ids: model(ids, cache=cache))(pel.asarray(IDS[:1, :1]))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_one_set_of_kernels_generates_from_every_prompt(kind: str, device: str, tmp_path: Path) -> None:
    reference = write_small_model(tmp_path, kind)
    model = pel.models.load(tmp_path, device=device)
    model.generate(PROMPT, max_tokens=2, stop_at_end_token=False)
    for length, count in [(1, 5), (2, 1), (9, 12), (21, 30)]:
        prompt = IDS[1, :length].tolist()
        before = pel.counters()["graphs_compiled"]
        tokens = model.generate(prompt, max_tokens=count, stop_at_end_token=False)
        assert pel.counters()["graphs_compiled"] == before
        assert tokens == greedy_tokens(reference, prompt, count)


def test_a_long_prompt_is_read_in_pieces(tmp_path: Path) -> None:
    reference = write_small_model(tmp_path, "llama", max_position_embeddings=2100)
    prompt = np.random.default_rng(1).integers(0, END, 2049).tolist()
    tokens = pel.models.load(tmp_path).generate(prompt, max_tokens=3, stop_at_end_token=False)
    assert tokens == greedy_tokens(reference, prompt, 3)


def test_generation_stops_at_an_end_token_and_at_the_context_length(tmp_path: Path) -> None:
    reference = write_small_model(tmp_path, "llama")
    stream = pel.models.load(tmp_path).stream(PROMPT, max_tokens=10**15, stop_at_end_token=False)
    expected = greedy_tokens(reference, PROMPT, 64 - len(PROMPT) + 1)
    assert (list(stream), stream.stop_reason) == (expected, "context_length")

    edit_json(tmp_path / "generation_config.json", eos_token_id=[260, expected[4]])
    stream = pel.models.load(tmp_path).stream(PROMPT)
    assert (list(stream), stream.stop_reason) == (expected[: expected.index(expected[4]) + 1], "end_token")


def test_text_comes_in_whole_characters(gpt2: tuple[Path, Any]) -> None:
    model, theirs = pel.models.load(gpt2[0]), byte_tokenizer()
    joined = 0
    for seed in range(20):
        options = {"max_tokens": 50, "temperature": 100.0, "seed": seed, "stop_at_end_token": False}
        whole = theirs.decode(model.generate(theirs.encode("é").ids, **options))
        # Python would refuse a piece that is not UTF-8.
        text = "".join(model.stream("é", **options))
        assert whole in (text, text + "\ufffd")
        joined += sum(character > "\x7f" and character != "\ufffd" for character in text)
    assert joined > 0
    assert model.generate("", max_tokens=3) == model.generate("<|end|>", max_tokens=3)


@pytest.mark.parametrize(
    "options", [{"temperature": 0.7}, {"top_k": 4}, {"temperature": 1.2, "top_k": 9, "top_p": 0.6}]
)
def test_sampling_follows_the_distribution_of_transformers(options: dict[str, Any], gpt2: tuple[Path, Any]) -> None:
    scores = torch.tensor(expected_logits(gpt2[1], np.array([PROMPT]))[:, -1]) / options.get("temperature", 1)
    scores = transformers.TopKLogitsWarper(options.get("top_k", 1000))(None, scores)
    expected = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores).softmax(-1)[0].numpy()

    model, draws = pel.models.load(gpt2[0]), 1500
    tokens = [model.generate(PROMPT, max_tokens=1, seed=seed, **options)[0] for seed in range(draws)]
    counts = np.bincount(tokens, minlength=expected.size)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - draws * expected) <= 5 * np.sqrt(draws * expected) + 2).all()


def test_one_seed_gives_the_same_tokens_on_every_device(gpt2: tuple[Path, Any], device: str) -> None:
    model, oracle = pel.models.load(gpt2[0], device=device), pel.models.load(gpt2[0], device="interp")
    options = {"max_tokens": 12, "temperature": 5.0, "top_k": 50, "top_p": 0.9, "stop_at_end_token": False}
    tokens = model.generate(PROMPT, seed=7, **options)
    assert tokens == oracle.generate(PROMPT, seed=7, **options)
    assert len(set(tokens)) > 6
    assert tokens != model.generate(PROMPT, seed=8, **options)

    pel.random.seed(3)
    first, second = model.generate(PROMPT, **options), model.generate(PROMPT, **options)
    pel.random.seed(3)
    assert model.generate(PROMPT, **options) == first != second


def test_threads_share_one_model(gpt2: tuple[Path, Any]) -> None:
    model = pel.models.load(gpt2[0])
    prompts = [IDS[0, :length].tolist() for length in range(1, 17)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda ids: model.generate(ids, max_tokens=8, stop_at_end_token=False), prompts))
    assert results == [greedy_tokens(gpt2[1], prompt, 8) for prompt in prompts]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_transformers_loads_what_save_writes(kind: str, tmp_path: Path) -> None:
    reference = write_small_model(tmp_path / "in", kind)
    model = pel.models.load(tmp_path / "in", dtype=pel.bfloat16)
    assert model.state_dict().keys() == dict(reference.named_parameters()).keys()
    model.save(tmp_path / "new" / "out")
    written = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "new" / "out")
    torch.testing.assert_close(written.state_dict(), reference.bfloat16().state_dict(), rtol=0, atol=0)
    assert pel.models.load(tmp_path / "new" / "out").tokenizer.size == 257


def test_a_call_sees_new_weights(gpt2: tuple[Path, Any]) -> None:
    model = pel.models.load(gpt2[0])
    expected = expected_logits(gpt2[1], IDS)
    assert_close(model(IDS), expected)
    model.load_state_dict({name: 2 * x if ".ln_f." in name else x for name, x in model.state_dict().items()})
    assert_close(model(IDS) / 2, expected)


def test_a_sharded_checkpoint_with_a_config_of_transformers_4(tmp_path: Path) -> None:
    reference = small_model("llama", **MODELS["yarn rope"][1])
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    rope["type"] = rope.pop("rope_type")
    del config["head_dim"]
    text = json.dumps({**config, "rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}, indent=2)
    (tmp_path / "config.json").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert_close(pel.models.load(tmp_path)(IDS), expected_logits(reference, IDS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tie_word_embeddings": False}, 'has no tensor "lm_head.weight"'),
        ({"num_hidden_layers": 3}, 'has no tensor "model.layers.2.input_layernorm.weight"'),
        ({"intermediate_size": 80}, r"gate_proj.weight\" has the shape \[88, 64\], but config.json implies \[80, 64\]"),
        ({"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ({"hidden_size": "64"}, '"hidden_size" must be an integer'),
        ({"hidden_act": "mish"}, '"hidden_act" is "mish"'),
        ({"rope_scaling": {"rope_type": "longrope"}}, 'is "longrope". Supported are'),
        ({"quantization_config": {"bits": 4}}, "quantised weights are not supported"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(changes: dict[str, Any], message: str, tmp_path: Path) -> None:
    write_small_model(tmp_path, "llama", tie_word_embeddings=True)
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "model.safetensors")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(pel.Error, match=message):
        pel.models.load(tmp_path)


def test_a_bad_call_is_refused_and_loses_nothing(gpt2: tuple[Path, Any]) -> None:
    model = pel.models.load(gpt2[0])
    cache = model.new_cache(2, 21)
    model(IDS[:, :10], cache=cache)
    for error, message, call in [
        (ValueError, "31 tokens do not fit", lambda: model(IDS, cache=cache)),
        (ValueError, "a batch of 1", lambda: model(IDS[:1, :2], cache=cache)),
        (ValueError, r"mask must have the shape \[2, 12\]", lambda: model(IDS[:, :2], cache=cache, mask=IDS[:, :2])),
        (ValueError, "positions must have", lambda: model(IDS, positions=IDS[:, :2])),
        (ValueError, "past the context length of 64", lambda: model(np.zeros((1, 65), np.int64))),
        (ValueError, "hold a token", lambda: model(IDS[:, :0])),
        (TypeError, "ids must be integers", lambda: model(IDS / 2)),
        (IndexError, "out of range", lambda: model(IDS[:, :3] + 1000, cache=cache).numpy()),
        (ValueError, "cannot keep 11", lambda: cache.truncate(11)),
        (ValueError, "context length of 64", lambda: model.new_cache(1, 65)),
        (ValueError, "the prompt has 65 tokens", lambda: model.stream([0] * 65)),
        (IndexError, "outside the model's vocabulary", lambda: model.generate([261])),
        (ValueError, "temperature", lambda: model.generate("a", temperature=float("nan"))),
        (ValueError, "top_p", lambda: model.generate("a", top_p=0.0)),
        (ValueError, "max_tokens", lambda: model.generate("a", max_tokens=-1)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert_close(model(IDS[:, 10:], cache=cache), expected_logits(gpt2[1], IDS)[:, 10:])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_bfloat16_on_a_gpu_is_as_close_to_float32_as_that_of_transformers(kind: str, tmp_path: Path) -> None:
    if "CUDA" not in pel.devices():
        pytest.skip("there is no CUDA device")
    # GPT-2's own configuration, and that of Llama-3.2-1B with fewer layers.
    llama = {
        **{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072},
        "tie_word_embeddings": True,
        "rope_parameters": {
            **{"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, "low_freq_factor": 1.0},
            **{"high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
        },
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(llama if kind == "llama" else {}))
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(0, config.vocab_size, (1, 208))

    def their_logits(dtype: torch.dtype) -> np.ndarray:
        place = "cuda" if torch.cuda.is_available() else "cpu"
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).to(place)
        with torch.no_grad():
            return reference(torch.tensor(ids, device=place)).logits.float().cpu().numpy()

    model = pel.models.load(tmp_path, device="cuda")
    assert model.dtype == pel.bfloat16
    cache = model.new_cache(1, 208)
    pieces = [model(piece, cache=cache) for piece in np.split(ids, range(200, 208), axis=1)]
    ours = np.concatenate([pel.astype(piece, pel.float32).numpy() for piece in pieces], axis=1)
    exact, theirs = their_logits(torch.float32), their_logits(torch.bfloat16)
    # Equally good roundings differ by chance, in a mean over this many logits by a few percent.
    for part in (np.s_[:, :200], np.s_[:, 200:]):
        assert np.abs(ours - exact)[part].mean() <= 1.05 * np.abs(theirs - exact)[part].mean()
