"""verify, check_nans and PELLUCID_CHECK_OOB, on layers and on whole models."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
from checkpoints import PROGRAM, run_program, write_small_model


def normal(*shape: int, device: str = "cpu", dtype: str = "float32") -> pel.Tensor:
    values = np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)
    return pel.astype(pel.asarray(values, device=device), dtype)


def block(x: pel.Tensor, w: pel.Tensor) -> pel.Tensor:
    heads = pel.permute_dims(pel.reshape(pel.nn.layer_norm(x) @ w / 8, (2, 40, 2, 64)), (0, 2, 1, 3))
    return pel.nn.softmax(pel.nn.gelu(pel.nn.attention(heads, heads, heads, causal=True)), axis=-1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_a_transformer_block_verifies(device: str, dtype: str) -> None:
    device = "interp:sm_90a" if device.lower() == "interp" else device
    x, w = normal(2, 40, 72, device=device, dtype=dtype), normal(72, 128, device=device, dtype=dtype)
    report = pel.verify(block, x, w)
    assert report.ok, report
    assert {check.status for check in report.kernels} == {"right"}, report
    assert all(check.error <= check.bound and check.compared > 0 for check in report.kernels)
    assert any(check.mode == "bounded + integers" for check in report.kernels)


def test_verify_advances_no_state() -> None:
    total = pel.zeros(8, device="cpu")

    def step(x: pel.Tensor) -> pel.Tensor:
        total[:] = total + x + pel.random.uniform((8,), device="cpu")
        return total * 2

    pel.random.seed(5)
    expected = pel.random.uniform((8,), device="cpu").tolist()
    pel.random.seed(5)
    for function in (step, pel.jit(step)):
        assert pel.verify(function, normal(8)).kernels
    assert total.tolist() == [0] * 8
    assert pel.random.uniform((8,), device="cpu").tolist() == expected


def test_the_kernel_that_makes_a_nan_is_named() -> None:
    x = normal(16, 16)
    report = pel.verify(lambda x: pel.sqrt(x @ x) @ x, x)
    assert report.ok
    assert "sqrt" in report.first_nan.ops
    assert f"makes a NaN is launch 1, {report.first_nan.kernel}" in str(report)

    with pel.check_nans():
        assert np.isnan((pel.asarray([np.nan, 1], device="cpu") * 2).numpy()[0])
        with pytest.raises(ValueError, match=r"\(.*sqrt.*\) made a NaN"):
            (pel.sqrt(x @ x) @ x).numpy()
    assert np.isnan(pel.sqrt(x).numpy()).any()


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_program_verifies_a_model(tmp_path: Path, architecture: str) -> None:
    write_small_model(tmp_path, architecture)
    arguments = ["verify", tmp_path, "--device", "cpu", "--shape", "ids=2x7"]
    report = json.loads(run_program(*arguments, "--json").stdout)
    assert report["ok"]
    assert [workload["name"] for workload in report["workloads"]] == ["prefill", "decode"]
    assert {launch["status"] for workload in report["workloads"] for launch in workload["launches"]} == {"right"}
    assert " right, 0 wrong, 0 unchecked." in run_program(*arguments).stdout


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize(("device", "dtype"), [("cpu", "float32"), ("interp:sm_90a", "bfloat16")])
def test_every_access_of_a_model_is_proved(tmp_path: Path, architecture: str, device: str, dtype: str) -> None:
    write_small_model(tmp_path, architecture)
    options = ["--prompt", "abc", "--max-tokens", "2", "--device", device, "--dtype", dtype]
    environment = os.environ | {"PELLUCID_CHECK_OOB": "1"}
    result = subprocess.run(
        [PROGRAM, "generate", tmp_path, *options], env=environment, capture_output=True, check=False
    )
    assert result.returncode == 0, result.stderr


def test_a_kernel_is_named_by_the_modules_and_ops_that_were_fused_into_it() -> None:
    class Block(pel.nn.Module):
        def __init__(self, takes_root):
            self.project, self.takes_root = pel.nn.Linear(16, 16), takes_root

        def forward(self, x):
            return pel.sqrt(self.project(x)) if self.takes_root else self.project(x)

    class Network(pel.nn.Module):
        def __init__(self):
            self.blocks = [Block(False), Block(True), Block(False)]

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    network, x = (
        Network().to("cpu"),
        pel.asarray(np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32), device="cpu"),
    )
    pel.eval(network.parameters())
    assert pel.verify(network, x).first_nan.origins == ["blocks.1.project: linear", "blocks.1: sqrt"]
    with pytest.raises(ValueError, match=r"blocks\.1: sqrt"), pel.check_nans():
        pel.eval(pel.jit(network)(x))


def test_a_large_tensor_is_sampled_where_it_lies(device: str) -> None:
    device = "cpu" if device.lower() == "interp" else device
    x = normal(4, 300, 1001, device=device)
    [check] = pel.verify(lambda x: pel.reshape(x * 2, (1200, 1001)).T, x, budget=1e4).kernels
    assert check.status == "right"
    assert 0 < check.compared < check.elements == 1200 * 1001


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("finite", [3e38, 1e38, -3e38])
def test_a_sum_with_an_infinity_is_certain_unless_some_order_makes_a_nan(sign, finite):
    terms = sign * np.array([finite, finite, -np.inf], np.float32)
    with np.errstate(all="ignore"):
        order_matters = np.isnan(terms[0] + terms[1] + terms[2])
    [(_, _, _, radii)] = pel._core._oracle_results(pel.jit(pel.sum)._bind(pel.asarray(terms, device="interp")))
    assert np.frombuffer(radii).tolist() == [np.inf if order_matters else 0]
