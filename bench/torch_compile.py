"""Whole models under torch.compile, beside its default back end: the first call with empty caches, and later ones."""

import argparse
import contextlib
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

from timing import OURS, Result, medians, repeat

PEER = "inductor"
MODELS = ("gpt2", "bert", "llama", "resnet50")
MODES = ("infer", "train")


def _build(name: str, device: str) -> tuple[object, Callable, str]:
    """The model with random weights, a function from it to its (loss, output), and the shape of the input."""
    import torch

    torch.manual_seed(0)
    on_gpu = device == "cuda"
    if name == "resnet50":
        import torchvision

        x = torch.randn(64 if on_gpu else 2, 3, 224, 224, device=device)
        labels = torch.randint(1000, x.shape[:1], device=device)

        def classify(model: torch.nn.Module) -> tuple:
            logits = model(x)
            return torch.nn.functional.cross_entropy(logits, labels) if model.training else None, logits

        with torch.device(device):
            return torchvision.models.resnet50(), classify, f"{len(x)}x3x224x224"

    import transformers

    transformers.logging.set_verbosity_error()
    with torch.device(device):
        if name == "gpt2":
            config = transformers.GPT2Config(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False)
            model = transformers.GPT2LMHeadModel(config)
            model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which ends a graph.
        elif name == "bert":
            config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
            model = transformers.BertForMaskedLM(config)
        else:
            sizes = dict(hidden_size=768, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=12)
            model = transformers.LlamaForCausalLM(
                transformers.LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False)
            )
    ids = torch.randint(model.config.vocab_size, (16, 512) if on_gpu else (1, 128), device=device)

    def predict(model: torch.nn.Module) -> tuple:
        result = model(ids, labels=ids if model.training else None)
        return result.loss, result.logits

    return model, predict, "x".join(map(str, ids.shape))


def _steps(name: str, mode: str, device: str, backends: list[str]) -> tuple[dict[str, Callable], str]:
    """A GPU infers in bfloat16 and trains under autocast. A processor does both in float32."""
    import torch

    model, apply, shape = _build(name, device)
    model.train(mode == "train")
    if device == "cuda" and mode == "infer":
        model.bfloat16()

    def step_of(backend: str) -> Callable:
        own = copy.deepcopy(model)
        own = own if backend == "eager" else torch.compile(own, backend=backend)

        def step() -> torch.Tensor:
            own.zero_grad()
            low = torch.autocast("cuda", torch.bfloat16) if device == "cuda" else contextlib.nullcontext()
            with low, torch.set_grad_enabled(mode == "train"):
                loss, output = apply(own)
            if loss is None:
                return output
            loss.backward()
            return next(reversed(list(own.parameters()))).grad

        return step

    return {backend: step_of(backend) for backend in backends}, shape


def _wait(result: object) -> None:
    result.flatten()[0].item()


def _first_call(name: str, mode: str, device: str, backend: str) -> float:
    import torch._dynamo  # noqa: F401 (importing it is no part of either back end's time)

    step = _steps(name, mode, device, [backend])[0][backend]
    start = time.perf_counter()
    _wait(step())
    return time.perf_counter() - start


def _steady(name: str, mode: str, device: str) -> Result:
    import pellucid as pel

    pel.record_decisions(1 << 16)
    steps, shape = _steps(name, mode, device, [OURS, PEER, "eager"])
    want = steps.pop("eager")().float()
    ours, theirs = (((step().float() - want).norm() / want.norm()).item() for step in steps.values())
    left = [str(decision) for decision in pel.decisions() if decision.site == "torch"]
    pel.stop_recording_decisions()
    if left or not ours < max(1e-3, 2 * theirs):
        raise SystemExit(f"{name}: the relative error is {ours:.2g}, and the peer's {theirs:.2g}. {' '.join(left)}")
    contenders = {backend: repeat(step, _wait) for backend, step in steps.items()}
    return Result(
        "compile", f"{name} {mode} {shape}", medians(contenders, rounds=5, sample=0.1, pause=0.05), 1, "calls/s"
    )


def measure(name: str, mode: str, device: str) -> Iterator[Result]:
    """Each first call has a process of its own. The later calls then find the caches that those filled."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {f"{each}_CACHE_DIR": f"{folder}/{each}" for each in ("PELLUCID", "TORCHINDUCTOR", "TRITON")}

        def child(*more: str) -> object:
            command = [sys.executable, __file__, name, mode, device, *more]
            return json.loads(subprocess.check_output(command, env=os.environ | caches).splitlines()[-1])

        seconds = {backend: child("--first-call", backend) for backend in (OURS, PEER)}
        yield Result("compile", f"{name} {mode}, first call", seconds, 3600, "calls/h")
        yield Result(**child())


def run(device: str) -> Iterator[Result]:
    for name in MODELS:
        for mode in MODES:
            yield from measure(name, mode, device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--first-call", metavar="BACKEND", help="time that alone, with the caches as they are")
    given = parser.parse_args()
    case = (given.model, given.mode, given.device)
    print(json.dumps(_first_call(*case, given.first_call) if given.first_call else vars(_steady(*case))))
