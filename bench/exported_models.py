"""Exported models beside the jit. A plain C program must first give the jit's bits."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import exports
import numpy as np
import pellucid as pel
import torch
import transformers
from exported_library import Library
from timing import HEADER, OURS, Result, medians, repeat

MODELS = ("minilm", "resnet50")


def _file(name: str, device: str, folder: Path) -> Path:
    """For a GPU, the architecture in float16 with random weights."""
    if device == "cpu":
        return exports.minilm() if name == "minilm" else exports.exported(name)
    if name == "resnet50":
        module = exports.module(name, device, torch.float16)
    else:
        config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        names = list(exports.sentences(np.random.default_rng(0), 1, 1))
        module = (
            exports.FirstOutput(transformers.BertModel(config, add_pooling_layer=False), names).eval().half().cuda()
        )
    exports.export(module, "bert" if name == "minilm" else name, "script", folder / "model.onnx")
    return folder / "model.onnx"


def measure(name: str, device: str) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = pel.onnx.load(_file(name, device, folder), device=device)
        megabytes = pel.export(model, output=folder).library_bytes / 1e6
        library = Library(folder).load()
        for batch in (1, 32) if device == "cuda" else (1,):
            drawn = (
                exports.sentences(rng, batch, 128) if name == "minilm" else exports.ARCHITECTURES[name].draw(rng, batch)
            )
            inputs = {info.name: drawn[info.name].astype(info.dtype.name) for info in model.inputs}
            first = inputs[model.inputs[0].name]
            sizes = dict(zip((field for field, _ in library.fields), first.shape, strict=False))
            tensors = {key: pel.asarray(x, device=device) for key, x in inputs.items()}
            for key, x in library.run_example(inputs, **sizes)[1].items():
                if x.tobytes() != model(tensors)[key].numpy().tobytes():
                    raise SystemExit(f"{name}: the exported {key} differs from the jit's")
            run, finish = library.prepare(inputs, **sizes)
            contenders = {OURS: repeat(run), "the jit": repeat(lambda tensors=tensors: pel.eval(model(tensors)))}
            seconds = medians(contenders, rounds=9, sample=0.1, pause=0.01)
            finish()
            yield Result(
                "export", f"{name} {'x'.join(map(str, first.shape))}, {megabytes:.2f} MB", seconds, 1, "calls/s"
            )


def run(device: str) -> Iterator[Result]:
    for name in MODELS:
        yield from measure(name, device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("device", choices=["cpu", "cuda"])
    given = parser.parse_args()
    print(HEADER, *(result.row() for result in measure(given.model, given.device)), sep="\n")
