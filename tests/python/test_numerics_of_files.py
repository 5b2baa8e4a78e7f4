"""Checkpoints and ONNX models that other systems got wrong, on every device."""

import json
from pathlib import Path

import numpy as np
import onnx.parser
import pellucid as pel
import pytest
import safetensors.numpy
import torch
from checkpoints import edit_json, write_small_model

import onnx
from onnx import numpy_helper


def graph(body: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> {body}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def result_of(model: onnx.ModelProto, folder: Path, device: str, **inputs: np.ndarray) -> list[float]:
    onnx.save(model, folder / "model.onnx")
    return pel.onnx.load(folder / "model.onnx", device=device)(inputs)["y"].numpy().ravel().tolist()


def test_a_tied_head_need_not_be_stored(tmp_path: Path, device: str) -> None:
    reference = write_small_model(tmp_path, "llama", tie_word_embeddings=True, num_hidden_layers=1)
    assert "lm_head.weight" not in safetensors.numpy.load_file(tmp_path / "model.safetensors")
    logits = pel.models.load(tmp_path, device=device)(np.array([[7]])).numpy()
    np.testing.assert_allclose(logits, reference(torch.tensor([[7]])).logits.detach(), atol=2e-4)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(pel.Error, match=r"lm_head\.weight"):
        pel.models.load(tmp_path, device=device)


def test_a_stray_shard_is_ignored_and_a_missing_one_is_named(tmp_path: Path, device: str) -> None:
    for file, name, value in [("1", "a", 1), ("2", "b", 2), ("stray", "a", 3)]:
        safetensors.numpy.save_file({name: np.float32([value])}, tmp_path / f"{file}.safetensors")
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert {name: x.tolist() for name, x in pel.load(tmp_path, device=device).items()} == {"a": [1], "b": [2]}
    (tmp_path / "2.safetensors").unlink()
    with pytest.raises(pel.Error, match=r"2\.safetensors is missing"):
        pel.load(tmp_path, device=device)


def test_a_model_and_its_data_may_be_links_into_blobs(tmp_path: Path, device: str) -> None:
    blobs, snapshot, w = tmp_path / "blobs", tmp_path / "snapshots/main", np.arange(2000, dtype=np.float32)
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    model = graph("g (float[1] x) => (float[2000] y) { y = Mul(x, w) }", w=w)
    onnx.save(model, blobs / "1", save_as_external_data=True, location="weights")
    (blobs / "weights").rename(blobs / "2")
    (snapshot / "model.onnx").symlink_to("../../blobs/1")
    (snapshot / "weights").symlink_to("../../blobs/2")
    y = pel.onnx.load(snapshot / "model.onnx", device=device)({"x": np.float32([2])})["y"]
    np.testing.assert_array_equal(y.numpy(), 2 * w)


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "given"])
@pytest.mark.parametrize(
    ("bounds", "expected"), [((4, 1, -1), [50, 40, 30]), ((-1, -(2**63), -2), [60, 40, 20]), ((1, 4, -1), [])]
)
def test_slices_run_backwards(
    bounds: tuple[int, ...], expected: list[int], stored: bool, tmp_path: Path, device: str
) -> None:
    numbers = {name: np.array([value]) for name, value in zip(("start", "end", "step"), bounds, strict=True)}
    arguments = "" if stored else "".join(f", int64[1] {name}" for name in numbers)
    text = f"g (float[6] x{arguments}) => (float[?] y) {{ y = Slice(x, start, end, axis, step) }}"
    model = graph(text, axis=np.array([0]), **(numbers if stored else {}))
    x = np.float32([10, 20, 30, 40, 50, 60])
    assert result_of(model, tmp_path, device, x=x, **({} if stored else numbers)) == expected


@pytest.mark.parametrize(("counted", "expected"), [(1, [3, 9, 15, 9]), (0, [4.5, 9, 15, 18])])
def test_an_average_counts_pads_but_not_overhang(
    counted: int, expected: list[float], tmp_path: Path, device: str
) -> None:
    options = f"kernel_shape = [3], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = {counted}"
    model = graph(f"g (float[1, 1, 6] x) => (float[1, 1, 4] y) {{ y = AveragePool<{options}>(x) }}")
    found = result_of(model, tmp_path, device, x=np.float32([[[3, 6, 9, 12, 15, 18]]]))
    assert found == pytest.approx(expected, rel=3e-7)
