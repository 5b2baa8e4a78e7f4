"""The pellucid program: what it prints where, and its exit statuses."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from checkpoints import PROGRAM, byte_tokenizer, edit_json, greedy_tokens, run_program, write_small_model


def assert_one_line(result: subprocess.CompletedProcess[str], status: int, message: str) -> None:
    assert (result.returncode, result.stdout) == (status, "")
    assert re.fullmatch(f"pellucid: .*{message}.*\n", result.stderr), result.stderr


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    path = tmp_path / 'l\'été "a" $b'
    write_small_model(path, "gpt2")
    return path


def test_generate_prints_the_continuation_alone_on_standard_output(tmp_path: Path, device: str) -> None:
    reference, tokenizer = write_small_model(tmp_path, "llama"), byte_tokenizer()
    expected = tokenizer.decode(greedy_tokens(reference, tokenizer.encode("-né").ids, 12))
    arguments = ["generate", tmp_path, "--prompt=-né", "--max-tokens", 12, "--device", device, "--threads", 1]
    report = json.loads(run_program(*arguments, "--json").stdout)
    assert expected in (report["text"], report["text"] + "\ufffd")
    assert (report["prompt_tokens"], report["generated_tokens"], report["stop_reason"]) == (4, 12, "max_tokens")

    result = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, check=True)
    assert result.stdout.decode() == report["text"] + "\n"
    assert result.stderr.startswith(b"[12 tokens on " + device.upper().encode())


def test_the_seed_that_a_run_reports_repeats_it(folder: Path) -> None:
    arguments = ["generate", folder, "--prompt", "", "--max-tokens", 20, "--temperature", 3, "--top-p", 0.95, "--json"]
    first, second = (json.loads(run_program(*arguments).stdout) for _ in range(2))
    assert first["seed"] != second["seed"]
    assert json.loads(run_program(*arguments, "--seed", first["seed"]).stdout)["text"] == first["text"]


def test_bench_reports_each_workload(folder: Path) -> None:
    arguments = ["bench", folder, "--device", "cpu", "--shape", "ids=2x7", "--seconds", 0]
    rows = json.loads(run_program(*arguments, "--json").stdout)["workloads"]
    assert [(row["name"], row["tokens"], row["calls"]) for row in rows] == [("prefill", 14, 3), ("decode", 2, 3)]
    assert all(row["kernels_launched"] > 0 for row in rows)
    assert re.search(r"\nprefill +14 .*\ndecode +2 .*\n\nPeak memory", run_program(*arguments).stdout)


def test_a_missing_checkpoint(folder: Path) -> None:
    assert_one_line(run_program("generate", folder / "nothing", "--prompt", "a"), 1, "there is no folder")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_one_line(run_program("generate", folder, "--prompt", "a"), 1, 'only as a pickle, "pytorch_model.bin"')
    (folder / "pytorch_model.bin").unlink()
    assert_one_line(run_program("generate", folder, "--prompt", "a"), 1, "holds no weights")
    (folder / "config.json").unlink()
    assert_one_line(run_program("generate", folder, "--prompt", "a"), 1, "has no config.json")


def test_a_truncated_checkpoint(folder: Path) -> None:
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert_one_line(run_program("generate", folder, "--prompt", "a"), 1, "model.safetensors is truncated")


def test_an_unknown_architecture(folder: Path) -> None:
    edit_json(folder / "config.json", model_type="mamba\n")
    assert_one_line(run_program("generate", folder, "--prompt", "a"), 1, "mamba.*an unknown architecture.*gpt2, llama")


def test_a_prompt_past_the_context_length(folder: Path) -> None:
    assert_one_line(run_program("generate", folder, "--prompt", "a" * 65), 1, "65 tokens, past .* context length of 64")
    result = run_program("generate", folder, "--prompt", "a" * 64)
    assert result.returncode == 0
    assert "Stopped at the model's context length of 64" in result.stderr


def test_other_failures(folder: Path) -> None:
    assert_one_line(run_program("generate", folder, "--prompt", "a\udcff"), 1, "not UTF-8: byte 1 is 0xff")
    assert_one_line(run_program("generate", folder, "--prompt", "a", "--device", "abacus"), 1, "(abacus|ABACUS)")
    with open("/dev/full", "w") as full:
        result = subprocess.run([PROGRAM, "generate", folder, "--prompt", "a"], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
    assert b"cannot write to standard output" in result.stderr
    (folder / "tokenizer.json").unlink()
    assert_one_line(run_program("generate", folder, "--prompt", "a"), 1, "has no tokenizer.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate ./m", "--prompt is required"),
        ("generate --prompt a", "MODEL is required"),
        ("generate ./m --prompt a --max-tokens -1", "--max-tokens takes a whole number of at least 0"),
        ("generate ./m --prompt a --temperature nan", "--temperature takes a number"),
        ("generate ./m --prompt a --top-p 1,5", "--top-p takes a number from 0 to 1"),
        ("generate ./m --prompt a --dtype int8", "--dtype takes float32"),
        ("generate ./m --prompt a --fast", "--fast"),
        ("bench ./m --shape ids=1x", "--shape takes a whole number"),
        ("bench ./m --shape image=1x3", "a language model has one input"),
        ("dance", "dance"),
    ],
)
def test_wrong_usage(arguments: str, message: str) -> None:
    assert_one_line(run_program(*arguments.split()), 2, message)


def test_help_and_version() -> None:
    assert run_program().returncode == 2
    for arguments, text in [("--help", "generate"), ("generate --help", "--max-tokens N"), ("--version", "pellucid ")]:
        result = run_program(*arguments.split())
        assert result.returncode == 0
        assert text in result.stdout
