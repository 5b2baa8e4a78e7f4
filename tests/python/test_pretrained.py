"""GPT-2 and SmolLM2 with their real weights, on the CPU."""

import json

import numpy as np
import pellucid as pel
import pytest
import torch
import transformers
from checkpoints import GPT2, SMOLLM2, greedy_tokens, run_program

PROMPT = "The meaning of life is"
# Not the greedy continuation: where GPT-2 repeats itself, transformers' own float32 is 3e-3 from its float64.
TEXT = (
    "The ferry left the harbour at seven, an hour before the fog lifted. Most of the passengers slept, but the "
    "engineer stayed below with a torch and a notebook, listening to a bearing that had begun to complain. By "
    "noon the island was in sight, and she had worked out that the spare part would cost 1,250 euros and take three "
    "weeks to arrive."
)


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_float32_logits_and_greedy_tokens_match_transformers(name: str) -> None:
    model = pel.models.load(name, device="cpu", dtype=pel.float32)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.encode(PROMPT)
    expected = greedy_tokens(reference, prompt, 40)
    assert model.generate(prompt, max_tokens=40, stop_at_end_token=False) == expected

    ids = tokenizer.encode(TEXT)
    with torch.no_grad():
        logits = reference(torch.tensor([ids])).logits.numpy()
    np.testing.assert_allclose(model([ids]).numpy(), logits, rtol=0, atol=1e-3)
    cache = model.new_cache(1, len(ids))
    one_by_one = np.concatenate([model([[id]], cache=cache).numpy() for id in ids], axis=1)
    np.testing.assert_allclose(one_by_one, logits, rtol=0, atol=1e-3)

    end = expected.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in expected else 40
    result = run_program("generate", name, "--prompt", PROMPT, "--max-tokens", 40, "--device=cpu", "--dtype=float32")
    assert (result.returncode, result.stdout) == (0, tokenizer.decode(expected[:end]) + "\n")


def test_a_gpt2_decode_step_is_at_most_8_kernels_a_layer_and_allocates_nothing(device: str) -> None:
    if device.upper().startswith("INTERP"):
        pytest.skip("the interpreter launches no kernels")
    model = pel.models.load(GPT2, device=device)
    tokens = model.stream(model.tokenizer.encode(PROMPT), max_tokens=140, stop_at_end_token=False)
    next(tokens), next(tokens)
    before = pel.counters()
    steps = len(list(tokens))
    change = {name: count - before[name] for name, count in pel.counters().items()}
    assert (steps, change["allocations"], change["graphs_compiled"]) == (138, 0, 0)

    # Outside the layers: the embedding, the last norm, the logits, and two reductions for their argmax.
    assert 0 < change["kernels_launched"] <= steps * (8 * model.config.layers + 5)


@pytest.mark.parametrize(("name", "dtype"), [(GPT2, "float32"), (SMOLLM2, "float32"), (SMOLLM2, "bfloat16")])
def test_peak_resident_memory_is_under_1_3_times_the_weights_plus_the_cache(name: str, dtype: str) -> None:
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    key_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    cache = 2 * config.num_hidden_layers * key_heads * (config.hidden_size // config.num_attention_heads) * 129

    result = run_program("bench", name, "--device=cpu", "--dtype", dtype, "--seconds=0", "--json")
    assert result.returncode == 0, result.stderr
    elements = json.loads(result.stdout)["peak_resident_bytes"] / getattr(torch, dtype).itemsize
    assert weights < elements < 1.3 * weights + cache
