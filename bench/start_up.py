"""Fixed costs on a CPU: from the start of a process to GPT-2's first token, and one call of a jitted function."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import huggingface_hub
import numpy as np
import pellucid as pel
import torch
from timing import OURS, Result, medians, repeat

MODEL = "openai-community/gpt2"
PROMPT = "The meaning of life is"
ROUNDS = 3

SCRIPTS = {
    OURS: """
import sys
import pellucid as pel
model = pel.models.load(sys.argv[1], device="cpu")
print(next(model.stream(sys.argv[2])), flush=True)
""",
    "transformers": """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1]), flush=True)
""",
}


def _first_token(name: str, folder: str, cache: str) -> tuple[float, bytes]:
    command = [sys.executable, "-c", SCRIPTS[name], folder, PROMPT]
    environment = os.environ | {"PELLUCID_CACHE_DIR": cache, "TRANSFORMERS_VERBOSITY": "error", "TQDM_DISABLE": "1"}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        token = process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode != 0:
        raise SystemExit(f"first_token: the script of {name} failed")
    return seconds, token


def first_token() -> Iterator[Result]:
    """Both find the model's files on disk, and in the system's cache of pages."""
    folder = huggingface_hub.snapshot_download(
        MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )
    times: dict[str, list[float]] = {"cold": [], "warm": [], "transformers": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            runs = {kind: _first_token(kind if kind in SCRIPTS else OURS, folder, cache) for kind in times}
        if len({token for _, token in runs.values()}) != 1:
            raise SystemExit(f"first_token: the tokens differ: {runs}")
        for kind, (seconds, _) in runs.items():
            times[kind].append(seconds)
    middle = {kind: statistics.median(each) for kind, each in times.items()}
    for kind in ("cold", "warm"):
        yield Result(
            "first_token", f"GPT-2, {kind}", {OURS: middle[kind], "transformers": middle["transformers"]}, 0, "s"
        )


def call() -> Iterator[Result]:
    for name, ours, theirs, count in [("add", pel.add, torch.add, 2), ("tanh", pel.tanh, torch.tanh, 1)]:
        their_inputs = [torch.randn(64) for _ in range(count)]
        our_inputs = [pel.asarray(x, device="cpu") for x in their_inputs]
        jitted = pel.jit(ours)
        np.testing.assert_allclose(jitted(*our_inputs).numpy(), theirs(*their_inputs), atol=1e-6)
        contenders = {
            OURS: repeat(functools.partial(jitted, *our_inputs), pel.eval),
            "PyTorch": repeat(functools.partial(theirs, *their_inputs)),
        }
        seconds = medians(contenders, rounds=25, sample=0.02, pause=0)
        yield Result("call", f"{name} of 64 elements", {who: 1e6 * each for who, each in seconds.items()}, 0, "us")


CASES = {"first_token": first_token, "call": call}
