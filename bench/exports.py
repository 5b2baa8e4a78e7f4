"""Full-size models as ONNX files, from both of PyTorch's exporters.

As a program, it exports each one that is not there yet, and holds Pellucid's results to ONNX Runtime's.
"""

import argparse
import dataclasses
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

Inputs = dict[str, np.ndarray]

FOLDER = Path(os.environ.get("PELLUCID_BENCH_MODELS", Path(__file__).parents[1] / "build" / "models"))
EXPORTERS = ("script", "dynamo")
MINILM = "Xenova/all-MiniLM-L6-v2"


def sentences(rng: np.random.Generator, batch: int, length: int, padded: bool = True) -> Inputs:
    lengths = rng.integers(1, length + 1, (batch, 1)) if padded else np.full((batch, 1), length)
    lengths[0] = length
    ids = rng.integers(1000, 20000, (batch, length))
    mask = (np.arange(length) < lengths).astype(np.int64)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _floats(name: str, *shape: int) -> Callable[[np.random.Generator, int], Inputs]:
    return lambda rng, batch: {name: rng.standard_normal((batch, *shape), dtype=np.float32)}


def _whisper_encoder() -> torch.nn.Module:
    return transformers.WhisperModel(transformers.WhisperConfig()).encoder


@dataclasses.dataclass(frozen=True)
class Architecture:
    build: Callable[[], torch.nn.Module]
    draw: Callable[[np.random.Generator, int], Inputs]


_IMAGES = _floats("pixel_values", 3, 224, 224)
ARCHITECTURES = {
    "resnet50": Architecture(
        lambda: transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)), _IMAGES
    ),
    "mobilenet": Architecture(
        lambda: transformers.MobileNetV2ForImageClassification(transformers.MobileNetV2Config(num_labels=1000)), _IMAGES
    ),
    "vit": Architecture(
        lambda: transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000)), _IMAGES
    ),
    "bert": Architecture(
        lambda: transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False),
        lambda rng, batch: sentences(rng, batch, 11 + 7 * batch),
    ),
    "whisper": Architecture(_whisper_encoder, _floats("input_features", 80, 3000)),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def as_torch(inputs: Inputs, device: str = "cpu", dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, ...]:
    return tuple(torch.from_numpy(x).to(device, dtype if x.dtype.kind == "f" else None) for x in inputs.values())


def module(name: str, device: str = "cpu", dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    """The weights are random, and the same each time. Batch norms get the statistics of a sample."""
    torch.manual_seed(0)
    sample = ARCHITECTURES[name].draw(np.random.default_rng(0), 4)
    with torch.device(device):
        model = FirstOutput(ARCHITECTURES[name].build(), list(sample))
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector.add_(0.02 * torch.randn_like(vector))
        for norm in norms:
            norm.momentum = None
            norm.weight.uniform_(0.2, 0.6)
            norm.bias.normal_(0.1, 0.1)
        if norms:
            model.train()(*as_torch(sample, device))
    return model.eval().to(dtype)


def export(model: torch.nn.Module, name: str, exporter: str, path: Path) -> None:
    """The batch, and the length of a text, are named dimensions."""
    weight = next(model.parameters())
    sample = ARCHITECTURES[name].draw(np.random.default_rng(0), 2)
    axes = {key: dict(enumerate(["batch", "length"] if x.ndim == 2 else ["batch"])) for key, x in sample.items()}
    dynamic = {"dynamic_shapes": (tuple(axes.values()),)} if exporter == "dynamo" else {"dynamic_axes": axes}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory(dir=path.parent) as folder:
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            as_torch(sample, weight.device, weight.dtype),
            Path(folder) / path.name,
            input_names=list(sample),
            output_names=["output"],
            dynamo=exporter == "dynamo",
            verbose=False,
            **dynamic,
        )
        # The model comes last, so that it is never there without its external data.
        for file in sorted(Path(folder).iterdir(), reverse=True):
            file.rename(path.parent / file.name)


def exported(name: str, exporter: str = "script") -> Path:
    path = FOLDER / f"{name}_{exporter}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        export(module(name), name, exporter, path)
    return path


def minilm(file: str = "model.onnx") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MINILM, f"onnx/{file}"))


def _agrees(path: Path, draw: Callable[[np.random.Generator, int], Inputs], device: str) -> bool:
    import onnxruntime
    import pellucid as pel

    ours, theirs = pel.onnx.load(path, device=device), onnxruntime.InferenceSession(path)
    errors, cosines, compiled = [], [], []
    for batch in (2, 1):
        inputs = draw(np.random.default_rng(batch), batch)
        before = pel.counters()["kernels_compiled"]
        got, want = next(iter(ours(inputs).values())).numpy(), theirs.run(None, inputs)[0]
        compiled.append(pel.counters()["kernels_compiled"] - before)
        errors.append(np.abs(got - want).max() / np.abs(want).max())
        cosines.append(np.vdot(got, want) / np.linalg.norm(got) / np.linalg.norm(want))
    print(f"{path.name:24} difference {np.max(errors):.1e}, cosine {np.min(cosines):.6f}, compiled {compiled}")
    return np.min(cosines) >= 0.999 if "quantized" in path.name else np.max(errors) < 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", action="append", choices=[*ARCHITECTURES, "minilm"])
    options = parser.parse_args()
    results = []
    for name in options.only or [*ARCHITECTURES, "minilm"]:
        paths = (
            map(minilm, ["model.onnx", "model_quantized.onnx"])
            if name == "minilm"
            else (exported(name, exporter) for exporter in EXPORTERS)
        )
        draw = ARCHITECTURES["bert" if name == "minilm" else name].draw
        results += [_agrees(path, draw, options.device) for path in paths]
    raise SystemExit(0 if all(results) else "some results differ from ONNX Runtime's")


if __name__ == "__main__":
    main()
