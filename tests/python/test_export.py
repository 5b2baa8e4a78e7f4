"""Exported libraries, through their C interface: NumPy or PyTorch gives the values, and the jit gives the bits."""

import ctypes
import json
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
import torch
from checkpoints import run_program, write_small_model
from exported_library import EXAMPLE, Failure, Library
from huggingface_hub import hf_hub_download

RANDOM = np.random.default_rng(0)
ROWS = {"x": {0: pel.Dim("rows", min=1, max=300)}}
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are for x86")


def floats(*shape):
    return RANDOM.standard_normal(shape, dtype=np.float32)


def assert_same_bits(got, tensor):
    assert (got.shape, got.tobytes()) == (tensor.shape, tensor.numpy().tobytes())


@pytest.fixture(params=["cpu", "cuda"])
def where(request):
    try:
        return pel.device(request.param).name
    except pel.Error as error:
        pytest.skip(str(error))


class Network:
    """Two products, whose weights are packed, around a norm."""

    def __init__(self, device, dtype=pel.float32):
        self.arrays = [floats(96, 64) / 8, floats(96), floats(32, 96) / 8]
        a, b, c = self.weights = [pel.asarray(each, dtype, device) for each in self.arrays]
        self.function = pel.jit(lambda x: pel.nn.layer_norm(pel.nn.relu(pel.nn.linear(x, a, b))) @ c.T, dynamic=ROWS)
        self.example = pel.zeros((8, 64), dtype, device)

    def export(self, folder, **options):
        self.exported = pel.export(self.function, self.example, output=folder, **options)
        return Library(folder)

    def expected(self, x):
        a, b, c = (each.astype(np.float64) for each in self.arrays)
        hidden = np.maximum(x @ a.T + b, 0)
        return (hidden - hidden.mean(1, keepdims=True)) / np.sqrt(hidden.var(1, keepdims=True) + 1e-5) @ c.T


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    network = Network("cpu")
    return network, network.export(tmp_path_factory.mktemp("exported"))


def test_one_library_has_the_bits_of_the_jit_at_every_size(where, tmp_path):
    dtype = pel.float32 if where == "CPU" else pel.bfloat16
    network = Network(where, dtype)
    library = network.export(tmp_path).load()
    assert library.c.model_on_gpu(library.model) == (where != "CPU")
    # On a GPU, a call that repeats the last one replays a graph.
    for rows, times in [(1, 1), (37, 3), (300, 2)]:
        x = pel.asarray(floats(rows, 64), dtype, where)
        got = library({"x": x.numpy()}, times, rows=rows)["result"]
        assert_same_bits(got, network.function(x))
        want = network.expected(x.numpy().astype(np.float64))
        np.testing.assert_allclose(got.astype(np.float64), want, atol=1e-5 if where == "CPU" else 0.1)


def test_threads_share_a_model_and_a_call_allocates_nothing(exported):
    library = exported[1]
    program = library.build(Path(__file__).with_name("export_threads.c"))
    loading, calling, wrong = map(int, subprocess.check_output([program, library.folder / "model.weights"]).split())
    assert loading > 0 and (calling, wrong) == (0, 0)


def test_the_library_needs_only_the_c_library_and_shows_only_its_own_names(exported):
    path = exported[0].exported.library
    needed = re.findall(r"NEEDED.*\[(\w+)", subprocess.check_output(["readelf", "-d", path], text=True))
    assert "libc" in needed and set(needed) <= {"libc", "libm", "libpthread", "libdl", "ld"}
    names = subprocess.check_output(["nm", "-Dj", "--defined-only", path], text=True).split()
    assert sorted(names) == sorted(set(re.findall(r"\b(model_\w+)\(", (exported[1].folder / "model.h").read_text())))


def test_the_sources_build_again_and_the_header_is_also_cpp(exported, tmp_path):
    network, library = exported
    for path in (*network.exported.sources, network.exported.weights):
        shutil.copy(path, tmp_path)
    subprocess.run(["make", "-sf", "model.mk", "CFLAGS=-Wall -Werror -Wno-unused"], cwd=tmp_path, check=True)
    subprocess.run(["c++", "-fsyntax-only", "-Wall", "-Werror", "-xc++", "model.h"], cwd=tmp_path, check=True)
    x = floats(5, 64)
    assert_same_bits(
        Library(tmp_path).load()({"x": x}, rows=5)["result"], network.function(pel.asarray(x, device="cpu"))
    )


def test_a_bad_call_gives_a_status_and_writes_nothing(exported):
    library = exported[1].load()
    assert library.c.model_check(library.sizes(rows=300)) is None
    assert library.c.model_check(library.sizes(rows=301)) == b"rows is outside its bounds of 1 to 300"
    x, y, workspace = floats(4, 64), np.zeros((4, 32), np.float32), np.empty(1 << 22, np.uint8)

    def run(model=library.model, rows=4, result=y.ctypes.data, room=workspace.size):
        tensors = (ctypes.c_void_p * 2)(x.ctypes.data, result)
        sizes = library.sizes(rows=rows) if rows is not None else None
        library.call(
            "run", model, sizes, tensors, ctypes.c_void_p(workspace.ctypes.data + 1), ctypes.c_size_t(room - 1), None
        )

    for status, mistakes in {
        "BAD_SIZES": [{"rows": 0}, {"rows": -1}, {"rows": 2**62}, {"rows": None}],
        "BAD_ARGUMENT": [{"model": None}, {"result": None}],
        "SMALL_WORKSPACE": [{"room": 100}],
    }.items():
        for mistake in mistakes:
            with pytest.raises(Failure, match=status):
                run(**mistake)
    assert not y.any()
    run()
    np.testing.assert_allclose(y, exported[0].expected(x), atol=1e-5)


def test_weights_that_are_missing_damaged_or_another_models_are_refused(exported, tmp_path):
    library = exported[1]
    own = (library.folder / "model.weights").read_bytes()
    assert own[:16] == b"PELLUCID" + (1).to_bytes(8, "little")
    other = Network("cpu")
    other.export(tmp_path)
    others = Path(other.exported.weights).read_bytes()
    assert len(others) == len(own)
    flipped = bytearray(own)
    flipped[len(own) // 2] ^= 1
    for status, contents in [
        ("FOREIGN_WEIGHTS", others),
        ("FOREIGN_WEIGHTS", b""),
        ("FOREIGN_WEIGHTS", own[:8] + b"\2" + own[9:]),
        ("DAMAGED_WEIGHTS", own[:-1]),
        ("DAMAGED_WEIGHTS", flipped),
        ("DAMAGED_WEIGHTS", own[:256] + others[256:]),
    ]:
        (tmp_path / "file").write_bytes(contents)
        with pytest.raises(Failure, match=status):
            library.load(tmp_path / "file")
        assert library.model.value is None
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(Failure, match="UNREADABLE_WEIGHTS"):
            library.load(path)


@on_x86
def test_the_best_target_that_the_machine_runs_is_picked(tmp_path):
    network, x = Network("cpu"), floats(9, 64)
    library = network.export(tmp_path, targets=["x86-avx2", "sm_80", "x86-avx512", "sm_90a"])
    assert network.exported.targets == ["sm_90a", "sm_80", "x86-avx512", "x86-avx2"]
    flags = Path("/proc/cpuinfo").read_text().split()
    runs = ["x86-avx512"] * ("avx512vl" in flags) + ["x86-avx2"]
    if torch.cuda.is_available():
        runs = ["sm_90a"] * (torch.cuda.get_device_capability() == (9, 0)) + ["sm_80"] + runs
    assert library.load().target == runs[0]
    for target in [*network.exported.targets, "generic"]:
        if target in runs:
            got = library.load(target=target)({"x": x}, rows=9)["result"]
            np.testing.assert_allclose(got, network.expected(x), atol=1e-5)
        else:
            with pytest.raises(Failure, match="NO_TARGET"):
                library.load(target=target)

    if (qemu := shutil.which("qemu-x86_64")) is None:
        pytest.skip("older processors need qemu-user")
    target, results = library.run_example({"x": x}, qemu, "-cpu", "Haswell", rows=9)
    assert target == "x86-avx2"
    np.testing.assert_allclose(results["result"], network.expected(x), atol=1e-5)
    for processor in ("Nehalem", "Haswell,-f16c"):
        with pytest.raises(Failure, match="runs none of the exported targets"):
            library.run_example({"x": x}, qemu, "-cpu", processor, rows=9)


def test_a_gpu_gets_the_same_launches_one_by_one_and_as_a_graph(tmp_path):
    """A stand-in for the driver prints them, so that this runs anywhere."""
    library = Network("cpu", pel.bfloat16).export(tmp_path, targets="sm_90a")
    source = Path(__file__).with_name("export_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    program = """
import pathlib
from exported_library import Library
library = Library(pathlib.Path().resolve()).load()
large, small = (library.prepare({"x": library.describe(rows=n)["x"].empty()}, rows=n) for n in (300, 7))
for run, _ in (large, large, large, small, small, large):
    run()
large[1](), small[1]()
library.c.model_free(library.model)
library.model = None
"""
    switches = {"LD_LIBRARY_PATH": str(library.folder), "PYTHONPATH": str(EXAMPLE.parents[1] / "bench")}
    lines = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=switches, text=True).splitlines()
    *calls, (last, held) = (line.split(": ") for line in lines)
    assert [how for how, _ in calls] == ["launches", "graph", "graph", "launches", "graph", "launches"]
    large, small = calls[0][1], calls[3][1]
    assert [launches for _, launches in calls] == [large] * 3 + [small] * 2 + [large] and large != small
    assert (last, held) == ("held", "0")


def test_run_time_numbers_updates_and_aliased_results(where, tmp_path):
    table, shift = floats(10, 4), pel.asarray(0.0, device=where)
    shift.assign(0.25)
    weights = pel.asarray(table, device=where)

    @pel.jit(dynamic={"ids": {0: pel.Dim("n", max=6, multiple_of=2)}, "at": pel.Dim("at", max=7)})
    def step(ids, log, pair, at, scale):
        rows = weights[ids] * (scale * scale + 1) + shift
        log[at : at + ids.shape[0]] = rows
        first = pair[0] + 0
        pair[0].assign(pair[1])
        pair[1].assign(first)
        return rows, rows, ids, weights

    inputs = {"ids": np.array([9, 0, 3, 3]), "log": floats(8, 4), "pair_0": floats(3), "pair_1": floats(3)}
    ids, log, *pair = (pel.asarray(each, device=where) for each in inputs.values())
    pel.export(step, ids, log, pair, 0, 1.0, output=tmp_path, results=["a", "b", "same", "table"])
    library = Library(tmp_path).load()
    got = library(inputs, n=4, at=3, scale=0.5)
    rows = table[inputs["ids"]] * np.float32(1.25) + np.float32(0.25)
    want = {"log": np.concatenate([inputs["log"][:3], rows, inputs["log"][7:]])}
    want |= {"pair_0": inputs["pair_1"], "pair_1": inputs["pair_0"], "a": rows, "b": rows, "same": inputs["ids"]}
    np.testing.assert_equal(got, want | {"table": table})

    assert b"not a multiple of 2" in library.c.model_check(library.sizes(n=3))
    with pytest.raises(Failure, match="BAD_SIZES"):
        library(inputs, n=4, at=5)
    with pytest.raises(Failure, match="BAD_INDEX"):
        library(inputs | {"ids": np.array([0, 10, 0, 0])}, n=4)
    np.testing.assert_equal(library(inputs, n=4, at=3, scale=0.5), got)


def test_a_pinned_plan_is_the_one_that_is_exported(tmp_path):
    x, product, path = pel.asarray(floats(96, 96), device="cpu"), pel.jit(lambda x: x @ x), tmp_path / "plans"

    def kernel():
        """The name of the jit's kernel, which ends in a hash of its source, if the export has it too."""
        with pel.profile() as profile:
            result = product(x)
        [launch] = profile.launches
        pel.export(product, x, output=tmp_path / launch.kernel)
        assert f'"{launch.kernel}"' in (tmp_path / launch.kernel / "model.c").read_text()
        assert_same_bits(Library(tmp_path / launch.kernel).load()({"x": x.numpy()})["result"], result)
        return launch.kernel

    default, lines = kernel(), []
    try:
        [tuned] = pel.tune(product, x, save=path, progress=lambda line: lines.append(line) or len(lines) < 2).kernels
        other = next(trial.plan for trial in tuned.trials if trial.rank > 0)
        first, line, last = path.read_text().splitlines()
        path.write_text("\n".join([first, line.rsplit("\t", 1)[0] + "\t" + other, last]))
        pel.pin_plans(path)
        assert kernel() != default
    finally:
        pel.clear_plans()


def test_what_cannot_be_exported_says_why_and_leaves_an_earlier_export_whole(exported):
    folder, x, total = exported[1].folder, pel.ones(3, device="cpu"), pel.zeros(3, device="cpu")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for message, function, options in [
        ("writes a tensor that it captured", lambda x: total.assign(total + x), {}),
        ("another type or shape", lambda x: x.assign(x[:2]), {}),
        ("neither returns nor writes", lambda x: None, {}),
        ("2 names are given for 1", pel.exp, {"results": ["a", "b"]}),
        ("cannot start the names", pel.exp, {"name": "../up"}),
        ("builds for .*sm_90a.* not for .vulkan", pel.exp, {"targets": "vulkan"}),
        ("`shapes` is for models", pel.exp, {"shapes": {"x": [3]}}),
    ]:
        with pytest.raises(pel.ValueError, match=message):
            pel.export(function, x, output=folder, **options)
    with pytest.raises(pel.ValueError, match="gives a number"):
        pel.export(lambda x, n: (x, n + 1), x, 2, output=folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_an_export_that_cannot_write_its_last_file_leaves_the_earlier_one(tmp_path):
    x = pel.ones(3, device="cpu")
    pel.export(pel.exp, x, output=tmp_path)
    (tmp_path / "model.mk").unlink()
    (tmp_path / "model.mk").mkdir()
    before = {path: path.is_dir() or path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(pel.FileError, match=r"cannot write .*model\.mk"):
        pel.export(pel.sin, x, output=tmp_path)
    assert {path: path.is_dir() or path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_c_program_runs_minilm_with_the_bits_of_the_jit(tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    done = run_program("export", path, "--output", tmp_path, "--device=cpu", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["library_bytes"] == (tmp_path / "libmodel.so").stat().st_size < 2_000_000
    ids = RANDOM.integers(1000, 20000, (2, 19))
    inputs = {"input_ids": ids, "attention_mask": (ids % 5 > 0).astype(np.int64), "token_type_ids": ids % 2}
    got = Library(tmp_path).run_example(inputs, batch_size=2, sequence_length=19)[1]["last_hidden_state"]
    assert_same_bits(got, pel.onnx.load(path, device="cpu")(inputs)["last_hidden_state"])


def test_a_residual_network_within_given_bounds(where, tmp_path):
    resnet = pytest.importorskip("torchvision.models.resnet")
    torch.manual_seed(0)
    module = resnet.resnet50(num_classes=5)
    module.layer1 = module.layer1[:2]
    module.layer2 = module.layer3 = module.layer4 = torch.nn.Identity()
    module.fc = torch.nn.Linear(256, 5)
    x, path = floats(3, 3, 32, 32), tmp_path / "model.onnx"
    names = {"input_names": ["image"], "output_names": ["logits"], "dynamic_axes": {"image": {0: "batch"}}}
    torch.onnx.export(module.eval(), (torch.from_numpy(x),), path, dynamo=False, **names)
    bounded = pel.onnx.load(path, device=where, dims={"batch": pel.Dim("batch", min=1, max=4)})
    model = pel.onnx.load(path, device=where)
    with pytest.raises(pel.ValueError, match="does not fit"):
        pel.export(model, output=tmp_path, shapes={"image": [(1, 4), 3, 32, 33]})
    pel.export(model, output=tmp_path, shapes={"image": [(1, 4), 3, 32, 32]})
    library = Library(tmp_path)
    assert b"1 to 4" in library.c.model_check(library.sizes(batch=5))
    got = library.run_example({"image": x}, batch=3)[1]["logits"]
    assert_same_bits(got, bounded({"image": x})["logits"])
    np.testing.assert_allclose(got, module(torch.from_numpy(x)).detach(), atol=1e-4)


def test_a_language_model_continues_the_callers_cache(where, tmp_path):
    reference = write_small_model(tmp_path, "llama", num_hidden_layers=1)
    done = run_program("export", tmp_path, "--output", tmp_path, "--device", where, "--shape", "ids=1x1..8")
    assert done.returncode == 0, done.stderr
    library, ids = Library(tmp_path).load(), RANDOM.integers(0, 256, (1, 7))
    state, logits = {"cache": library.describe(tokens=1, capacity=16)["cache"].empty()}, []
    for start, end in [(0, 5), (5, 6), (6, 7)]:
        state = library(state | {"ids": ids[:, start:end]}, tokens=end - start, capacity=16, start=start)
        logits.append(state["logits"])
    np.testing.assert_allclose(np.concatenate(logits, 1), reference(torch.from_numpy(ids)).logits.detach(), atol=1e-4)
    assert library.c.model_check(library.sizes(tokens=2, capacity=16, start=15)) is not None
