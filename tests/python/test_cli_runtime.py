"""The commands that show the runtime's work: devices, cache, explain and compile."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from checkpoints import run_program, write_small_model


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("model") / "<b>gpt2"
    write_small_model(path, "gpt2")
    return path


def output_of(*arguments: object) -> str:
    result = run_program(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_devices_lists_what_opens_and_why_the_rest_does_not() -> None:
    report = json.loads(output_of("devices", "--json"))
    opened = {device["name"]: device for device in report["devices"]}
    assert {"CPU", "INTERP", report["default"]} <= opened.keys()
    assert ("CUDA" in opened) != any(each["name"] == "CUDA" and each["reason"] for each in report["missing"])
    assert {"capability": "float64", "status": "available"}.items() <= opened["CPU"]["verdicts"][0].items()
    assert "(policy): its order of addition" in output_of("devices")


def test_devices_says_how_to_get_a_missing_compiler(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PELLUCID_CC", "no-such-cc")
    assert re.search(r"problem +.*PELLUCID_CC=no-such-cc.*apt install gcc", output_of("devices"))


def test_the_cache_fills_and_is_cleared(model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PELLUCID_CACHE_DIR", str(tmp_path))
    output_of("generate", model, "--prompt", "a", "--max-tokens", 1, "--device", "cpu")
    entries = [json.loads(output_of("cache", action, "--json"))["entries"] for action in ("info", "trim", "clear")]
    assert entries[0] == entries[1] > entries[2] == 0
    assert run_program("cache", "empty").returncode == 2


def test_a_diff_names_the_switch_that_forced_a_slower_path(
    model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    if any(device.get("target") == "generic" for device in json.loads(output_of("devices", "--json"))["devices"]):
        pytest.skip("this processor has no instruction set above the generic one")
    first, second, page, trace = (tmp_path / name for name in ("first", "second", "page.html", "trace.json"))
    monkeypatch.setenv("PELLUCID_DEVICE", "cpu")
    table = output_of("explain", model, "--save", first, "--html", page, "--trace", trace)
    monkeypatch.setenv("PELLUCID_DEVICE", "cpu:generic")
    report = json.loads(output_of("explain", model, "--save", second, "--json"))

    assert all(event["name"] in table for event in json.loads(trace.read_text())["traceEvents"])
    assert "Contradictions" not in table
    assert "<b>" not in page.read_text()
    diff = output_of("explain", "--diff", first, second)
    assert 'PELLUCID_DEVICE: "cpu" -> "cpu:generic"' in diff
    assert re.search(r"device: CPU: .* -> CPU:generic", diff)
    assert any(f" -> {kernel['plan']}\n" in diff for kernel in report["kernels"])
    assert "\n  + tile of " in diff


def test_explain_refuses_wrong_usage_and_wrong_files(model: Path) -> None:
    config = model / "config.json"
    assert run_program("explain", "--diff", config).returncode == 2
    assert run_program("explain", model, config).returncode == 2
    assert run_program("explain", model, "--workload", "train", "--device", "cpu").returncode == 2
    result = run_program("explain", "--diff", config, config)
    assert (result.returncode, result.stdout) == (1, "")
    assert "not a saved explanation" in result.stderr


TARGETS = {
    "x86-avx512": (".c", b"f32x16"),
    "x86-avx2": (".c", b"f32x8"),
    "arm-neon": (".c", b"f32x4"),
    "sm_90a": (".cu", b"wgmma.mma_async"),
    "sm_80": (".cu", b"mma.sync"),
    "vulkan": (".spv", b"\x03\x02\x23\x07"),
    "metal": (".metal", b"simdgroup_multiply_accumulate"),
}


@pytest.mark.parametrize("target", TARGETS)
def test_compile_needs_no_device_or_compiler(
    model: Path, tmp_path: Path, target: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    suffix, sign = TARGETS[target]
    monkeypatch.setenv("PELLUCID_CC", "no-such-cc")
    output_of("compile", model, "--target", target, "--dtype", "bfloat16", "--output", tmp_path)
    calls = json.loads((tmp_path / "launches.json").read_text())["calls"]
    assert {call["workload"] for call in calls} == {"prefill", "decode"}
    sources = sorted(tmp_path.glob("*" + suffix))
    assert {launch["kernel"] for call in calls for launch in call["launches"]} == {path.stem for path in sources}
    assert any(sign in path.read_bytes() for path in sources)
    if target == "arm-neon":
        subprocess.run(["cc", "-fsyntax-only", *sources], check=True)
