"""The tuner on real devices, files of plans, and stored schedules. tests/runtime/tune_test.cpp scripts the search."""

import json
import os
import subprocess
import sys

import numpy as np
import pellucid as pel
import pytest
from checkpoints import run_program, write_small_model
from op_cases import normal


@pytest.fixture(autouse=True)
def default_plans():
    yield
    pel.clear_plans()
    pel.stop_recording_decisions()


def stop_after(count):
    lines = []
    return lambda line: lines.append(line) or len(lines) <= count


def python(code, **switches):
    environment = os.environ | {name: str(value) for name, value in switches.items()}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_tuning_a_training_step_changes_no_tensor_and_no_result(name):
    try:
        pel.device(name)
    except pel.Error as error:
        pytest.skip(str(error))
    inputs, start = normal(96, 80), normal(80, 64)
    x, weight = pel.asarray(inputs, device=name), pel.asarray(start, device=name)

    @pel.jit
    def step(x):
        weight[:] = weight - 0.01 * (x.T @ (x @ weight))

    report = pel.tune(step, x, progress=stop_after(3))
    assert report.interrupted
    assert len(report.kernels[0].trials) == 4
    assert [trial.dropped for trial in report.kernels[0].trials] == [""] * 4
    assert report.kernels[0].kernel in str(report)
    np.testing.assert_array_equal(weight.numpy(), start)
    step(x)
    np.testing.assert_allclose(weight.numpy(), start - 0.01 * inputs.T @ (inputs @ start), atol=1e-4)


PRODUCT = """
import hashlib, numpy as np, pellucid as pel
pel.record_decisions()
x = pel.asarray(np.random.default_rng(0).standard_normal((96, 96), np.float32), device="cpu")
product = pel.jit(lambda x: x @ x)
bits = hashlib.sha256(product(x).numpy().tobytes()).hexdigest()
"""
# For a new process. One that has compiled the graph already, as tuning may have, decides nothing again.
DECIDED = PRODUCT + '[tile] = [each for each in pel.decisions() if each.site == "tile"]\n'


def test_a_pinned_file_gives_another_process_the_same_plan_and_the_same_bits(tmp_path):
    path = tmp_path / "plans"
    scope = {}
    exec(PRODUCT, scope)

    def interrupt(line):
        if " 3 of " in line:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pel.tune(scope["product"], scope["x"], save=path, progress=interrupt)
    first, line, last = path.read_text().splitlines()
    assert (first, last) == ("pellucid plans 1", "end")

    [kernel] = pel.tune(scope["product"], scope["x"], progress=stop_after(1)).kernels
    other = next(trial.plan for trial in kernel.trials if trial.rank > 0)
    path.write_text("\n".join([first, "\t".join([*line.split("\t")[:4], other]), last]))
    pel.pin_plans(path)
    exec(PRODUCT, scope)
    np.testing.assert_allclose(scope["product"](scope["x"]).numpy(), scope["x"].numpy() @ scope["x"].numpy(), atol=1e-4)
    result = python(DECIDED + "print(tile.chose, tile.because, bits, sep=';')", PELLUCID_PLANS=path)
    assert result.stdout.strip().split(";") == [other, "it was tuned or pinned for this kernel", scope["bits"]]

    path.write_text("\n".join([first, "\t".join([*line.split("\t")[:4], "blocked tile=0x0x0"]), last]))
    result = python(DECIDED + "print(tile.because)", PELLUCID_PLANS=path)
    assert "does not offer the plan" in result.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ("", "not a file of plans"),
        ("pellucid plans 2\nend\n", "version 2"),
        ("pellucid plans 1\n", "cut short"),
        ("\ufeffpellucid plans 1\r\n", "cut short"),
        pytest.param("\n" * 16_000_001, "the limit for a file of plans", id="too large"),
        ("pellucid plans 1\na\tb\tc\td\te\n", "cut short"),
        ("pellucid plans 1\na\tb\tc\td\te\na\tb\nend\n", "plans:3: a plan is"),
    ],
)
def test_a_bad_file_of_plans_is_named_and_changes_nothing(tmp_path, text, message):
    if text is not None:
        (tmp_path / "plans").write_text(text)
    with pytest.raises(pel.Error, match=message):
        pel.pin_plans(tmp_path / "plans")
    pel.save_plans(tmp_path / "kept")
    assert (tmp_path / "kept").read_text() == "pellucid plans 1\nend\n"


def test_misuse_is_named_before_any_search(tmp_path):
    x = pel.ones((8, 8), device="cpu")
    with pytest.raises(pel.ValueError, match="positive number of seconds"):
        pel.tune(lambda x: x @ x, x, budget=0)
    with pytest.raises(pel.Error, match="cannot write the plans"):
        pel.tune(lambda x: x @ x, x, save=tmp_path / "missing/plans", progress=lambda _: pytest.fail("it searched"))


def test_the_program_tunes_a_model(tmp_path):
    write_small_model(tmp_path, "gpt2")
    options = ["--device", "cpu", "--shape", "ids=2x7", "--budget", "1", "--save", tmp_path / "plans"]
    report = json.loads(run_program("tune", tmp_path, *options, "--json").stdout)
    assert [workload["name"] for workload in report["workloads"]] == ["prefill", "decode"]
    chosen = {kernel["plan"] for workload in report["workloads"] for kernel in workload["kernels"]}
    assert {line.split("\t")[4] for line in (tmp_path / "plans").read_text().splitlines()[1:-1]} == chosen


LAYER = """
import json, numpy as np, pellucid as pel
pel.record_decisions(4096)
values = np.random.default_rng(0).standard_normal((3, 16, 16), np.float32)
x, total = pel.asarray(values, device="cpu"), pel.zeros((16, 16), device="cpu")
def layer(x):
    total[:] = total + pel.sum(pel.nn.attention(x, x, x, causal=True) @ x[0], axis=0)
    return pel.nn.softmax(total, axis=-1)
layer = pel.jit(layer, dynamic={0: {0: pel.Dim("n", min=1, max=8)}})
results = [layer(x).tolist(), layer(x).tolist()]
stored = sum(each.chose == "a stored schedule" for each in pel.decisions())
decisions = [str(each) for each in pel.decisions() if each.site != "cache"]
compiled = pel.counters()["kernels_compiled"]
print(json.dumps([stored, compiled, results, decisions, pel.verify(layer, x).ok]))
"""


def test_a_warm_start_plans_and_compiles_nothing_and_a_damaged_cache_is_made_again(tmp_path):
    def start():
        result = python(LAYER, PELLUCID_CACHE_DIR=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    stored, compiled, *cold = start()
    assert (stored, cold[-1]) == (0, True)
    assert start() == [2, 0, *cold]
    for entry in (tmp_path / "kernels").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert start() == [0, compiled, *cold]


def test_a_repeated_graph_skips_the_compiler_without_jit():
    def work(seed):
        values = np.random.default_rng(seed).standard_normal((8, 8), np.float32)
        x = pel.asarray(values, device="cpu")
        np.testing.assert_allclose(pel.tanh(x @ x + 1).numpy(), np.tanh(values @ values + 1), atol=1e-5)

    work(0)
    with pel.forbid_compilation():
        work(1)
