"""Reading and writing safetensors, against the safetensors package."""

import json
import os
import resource
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
PAIR = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


def arrays() -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    result = {name: generator.integers(0, 4, (3, 5)).astype(name) for name in TYPES}
    result["scalar"] = np.array(2.5, np.float32)
    result["empty"] = np.zeros((0, 4), np.int32)
    result['large "é"\n'] = generator.standard_normal((300, 301)).astype(np.float32)
    return result


def raw(header: object, data: bytes = b"") -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def assert_same(actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def loaded(path: Path, mmap: bool = True) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in pel.load(path, mmap=mmap).items()}


@pytest.mark.parametrize("mmap", [True, False])
def test_reads_every_type(mmap: bool, tmp_path: Path) -> None:
    path = tmp_path / 'l\'été "1".safetensors'
    safetensors.numpy.save_file(arrays(), path)
    assert_same(loaded(path, mmap), arrays())
    assert_same(loaded(tmp_path, mmap), arrays())


def test_writes_every_type_with_metadata(tmp_path: Path) -> None:
    path = tmp_path / "out.safetensors"
    pel.save(path, {name: pel.asarray(array) for name, array in arrays().items()}, metadata={"note": 'a "b"\n'})
    assert_same(safetensors.numpy.load_file(path), arrays())
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"note": 'a "b"\n'}
    assert os.listdir(tmp_path) == ["out.safetensors"]


def test_a_tree_is_saved_under_dotted_names_and_bfloat16_keeps_its_bits(tmp_path: Path) -> None:
    values = torch.randn(7).bfloat16()
    safetensors.torch.save_file({"x": values}, tmp_path / "in.safetensors")
    x = pel.load(tmp_path / "in.safetensors")["x"]
    pel.save(tmp_path / "out.safetensors", {"model": {"layers": [x, -x]}})
    written = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert written.keys() == {"model.layers.0", "model.layers.1"}
    assert torch.equal(written["model.layers.0"], values)
    assert torch.equal(written["model.layers.1"], -values)
    with pytest.raises(ValueError, match="twice"):
        pel.save(tmp_path / "out.safetensors", {"a.b": x, "a": {"b": x}})


def test_data_at_an_odd_address_and_bools_other_than_one(tmp_path: Path) -> None:
    values = np.arange(50000, dtype=np.float32)
    header = {
        "flags": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]},
        "x": {"dtype": "F32", "shape": [values.size], "data_offsets": [3, 3 + values.nbytes]},
    }
    (tmp_path / "a.safetensors").write_bytes(
        raw(json.dumps(header).encode().ljust(256), b"\0\2\xff" + values.tobytes())
    )
    tensors = pel.load(tmp_path)
    np.testing.assert_array_equal((tensors["x"] + 1).numpy(), values + 1)
    assert pel.sum(tensors["flags"]).item() == 2


def test_mapped_tensors_outlive_saving_over_their_file_and_writes_never_reach_it(tmp_path: Path) -> None:
    path, values = tmp_path / "a.safetensors", np.arange(50000, dtype=np.float32)
    safetensors.numpy.save_file({"x": values}, path)
    written, kept = pel.load(path)["x"], pel.load(path)["x"]
    written[0] = 7
    assert written[0].item() == 7
    assert_same(safetensors.numpy.load_file(path), {"x": values})
    pel.save(path, {"x": kept * 2})
    np.testing.assert_array_equal(kept.numpy(), values)
    assert_same(loaded(path), {"x": values * 2})


def test_without_mmap_the_file_may_be_overwritten(tmp_path: Path) -> None:
    path, values = tmp_path / "a.safetensors", np.arange(50000, dtype=np.float32)
    safetensors.numpy.save_file({"x": values}, path)
    x = pel.load(path, mmap=False)["x"]
    path.write_bytes(b"")
    np.testing.assert_array_equal(x.numpy(), values)


def test_a_save_that_runs_out_of_room_leaves_the_old_file(tmp_path: Path) -> None:
    path, large = tmp_path / "a.safetensors", pel.asarray(np.ones(1 << 20, np.float32))
    pel.save(path, {"x": pel.asarray([1.0])})
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, limits[1]))
    try:
        with pytest.raises(pel.Error, match=r"cannot write .*a\.safetensors: File too large"):
            pel.save(path, {"x": large})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert os.listdir(tmp_path) == ["a.safetensors"]
    assert loaded(path)["x"].tolist() == [1.0]


def test_a_process_that_is_killed_while_it_saves_leaves_the_old_file(tmp_path: Path) -> None:
    path = tmp_path / "a.safetensors"
    pel.save(path, {"x": pel.asarray([1.0])})
    # The system ends the process in the middle of the write that passes the limit.
    script = """
import resource, signal, sys, numpy, pellucid as pel
large = pel.asarray(numpy.ones(1 << 20, numpy.float32), device="cpu")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))
pel.save(sys.argv[1], {"x": large})
"""
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -signal.SIGXFSZ
    assert loaded(path)["x"].tolist() == [1.0]
    try:
        os.close(os.open(tmp_path, os.O_WRONLY | os.O_TMPFILE))
    except OSError:
        pytest.skip("the old file is whole, but this file system keeps what was written beside it")
    assert os.listdir(tmp_path) == ["a.safetensors"]


def test_saving_keeps_a_files_permissions(tmp_path: Path) -> None:
    path, tensors = tmp_path / "a", {"x": pel.asarray([1.0])}
    path.touch()
    path.chmod(0o662)
    pel.save(path, tensors)
    assert path.stat().st_mode & 0o777 == 0o662


def test_shards_follow_their_index(tmp_path: Path) -> None:
    one, two = np.ones(2, np.float32), np.full(3, 2, np.float32)
    safetensors.numpy.save_file({"a": one, "b": one}, tmp_path / "1.safetensors")
    safetensors.numpy.save_file({"b": two}, tmp_path / "2.safetensors")
    safetensors.numpy.save_file({"a": two, "stray": two}, tmp_path / "stray.safetensors")
    with pytest.raises(pel.Error, match=r"holds 3 \.safetensors files"):
        pel.load(tmp_path)

    def load_with(shard_of_b: str) -> dict[str, np.ndarray]:
        index = {"weight_map": {"a": "1.safetensors", "b": shard_of_b}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        return loaded(tmp_path)

    assert_same(load_with("2.safetensors"), {"a": one, "b": two})
    for shard, message in [
        ("3.safetensors", r"3\.safetensors is missing"),
        ("stray.safetensors", 'has no tensor "b"'),
        (f"../{tmp_path.name}/2.safetensors", "must name a file in the same folder"),
    ]:
        with pytest.raises(pel.Error, match=message):
            load_with(shard)


BAD_FILES = {
    "truncated: it has only 0 bytes": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "is a pickle or a zip": b"PK\x03\x04" + bytes(60),
    "can run code": b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.",
    "is a web page": b"<!DOCTYPE html><html>",
    "is a GGUF file": b"GGUF\x03" + bytes(30),
    "is not a safetensors file": b"some other kind of file",
    "the limit is 100000000": struct.pack("<Q", 1 << 62) + b"{}",
    "ends inside its header": raw({"x": PAIR})[:20],
    r"truncated: it has \d+ of its": raw({"x": PAIR}, bytes(7)),
    "1 bytes follow its last tensor": raw({"x": PAIR}, bytes(9)),
    "not valid JSON at line 1": raw(b'{"x": \xff}'),
    "nests deeper": raw(b'{"x":' + b"[" * 100000),
    "is listed twice": raw(b'{"x": %s, "x": 1}' % json.dumps(PAIR).encode(), bytes(8)),
    "overlaps": raw({"x": PAIR, "y": {**PAIR, "data_offsets": [4, 12]}}, bytes(12)),
    "leaves a gap": raw({"x": {**PAIR, "data_offsets": [4, 12]}}, bytes(12)),
    "its type and shape need 12": raw({"x": {**PAIR, "shape": [3]}}, bytes(8)),
    r'"x.shape\[0\]" is -2': raw({"x": {**PAIR, "shape": [-2]}}, bytes(8)),
    '"x.shape" is missing': raw({"x": {"dtype": "F32", "data_offsets": [0, 4]}}, bytes(4)),
    r"more than the limit of \d+ elements": raw({"x": {**PAIR, "shape": [0, 1 << 32, 1 << 32]}}, bytes(8)),
    "has 17 axes": raw({"x": {**PAIR, "shape": [1] * 17}}, bytes(8)),
    'the type "F8_E4M3"': raw({"x": {**PAIR, "dtype": "F8_E4M3", "shape": [8]}}, bytes(8)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(message: str, tmp_path: Path) -> None:
    path = tmp_path / "model.safetensors"
    path.write_bytes(BAD_FILES[message])
    with pytest.raises(pel.Error, match=message) as error:
        pel.load(path)
    assert str(path) in str(error.value)
