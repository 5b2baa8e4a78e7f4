"""What is special to Vulkan: its modules, its own functions, and whole models on it."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
import torch
from checkpoints import run_program, write_small_model
from pellucid import nn, optim

# Shader, VulkanMemoryModel and PhysicalStorageBufferAddresses, which Vulkan 1.3 demands, and Int64 for the token ids.
LEAST_CAPABILITIES = {1, 5345, 5347, 11}


@pytest.fixture
def vulkan() -> str:
    try:
        return pel.device("vulkan").name
    except pel.DeviceError as error:
        pytest.skip(str(error))


def capabilities_of(module: bytes) -> set[int]:
    words = struct.unpack(f"{len(module) // 4}I", module)[5:]
    count = next(i for i in range(0, len(words), 2) if words[i] != 2 << 16 | 17)
    return set(words[1:count:2])


@pytest.mark.parametrize(
    ("target", "dtype", "threads", "shared"),
    [("vulkan", "float16", 1024, 48 * 1024), ("vulkan-minimum", "bfloat16", 128, 16 * 1024)],
)
def test_gpt2_compiles_to_valid_modules_within_the_limits(
    tmp_path: Path, target: str, dtype: str, threads: int, shared: int
) -> None:
    if shutil.which("spirv-val") is None:
        pytest.skip("there is no spirv-val: see scripts/vulkan-environment")
    write_small_model(tmp_path / "model", "gpt2")
    result = run_program("compile", tmp_path / "model", "--target", target, "--dtype", dtype, "--output", tmp_path)
    assert result.returncode == 0, result.stderr
    launches = [
        each for call in json.loads((tmp_path / "launches.json").read_text())["calls"] for each in call["launches"]
    ]
    assert {each["kernel"] for each in launches} == {path.stem for path in tmp_path.glob("*.spv")} != set()
    assert max(each["threads"] for each in launches) <= threads
    assert max(each["local_bytes"] for each in launches) <= shared
    for path in tmp_path.glob("*.spv"):
        subprocess.run(["spirv-val", "--target-env", "vulkan1.3", path], check=True)
        assert target == "vulkan" or capabilities_of(path.read_bytes()) <= LEAST_CAPABILITIES


def of_every_size(dtype: type, seed: int) -> np.ndarray:
    """Random bits, and as many numbers of everyday size. None is subnormal, which a driver may flush."""
    rng = np.random.default_rng(seed)
    x = np.concatenate(
        [np.frombuffer(rng.bytes(4000 * np.dtype(dtype).itemsize), dtype), rng.normal(0, 4, 4000).astype(dtype)]
    )
    return np.where(np.abs(x) >= np.finfo(dtype).tiny, x, 1)


def assert_within(ulps: float, ours: pel.Tensor, exact: np.ndarray) -> None:
    got = ours.numpy()
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    normal = finite & (np.abs(rounded) >= np.finfo(got.dtype).tiny)
    assert (np.abs(got[finite & ~normal]) <= np.finfo(got.dtype).tiny).all()
    assert (np.abs(got[normal] - exact[normal]) / np.spacing(np.abs(rounded[normal]))).max() <= ulps


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_keep_their_digits_at_every_size(vulkan: str, dtype: type) -> None:
    x, y = of_every_size(dtype, 0), of_every_size(dtype, 1)
    # The float32 and the float64 that lie nearest to a multiple of pi / 2.
    x[0] = np.ldexp(16367173.0, 72) if dtype is np.float32 else np.ldexp(6381956970095103.0, 797)
    ours, other = pel.asarray(x, device=vulkan), pel.asarray(y, device=vulkan)
    wide = x.astype(np.longdouble)
    for name in "exp exp2 log sin cos tanh".split():
        assert_within(3, getattr(pel, name)(ours), getattr(np, name)(wide))
    assert_within(3, pel.erf(ours), torch.erf(torch.tensor(x).double()).numpy())
    assert_within(3, pel.pow(abs(ours), other), np.abs(wide) ** y)
    assert_within(0, ours / other, x / y)
    assert_within(0, pel.sqrt(ours), np.sqrt(x))
    assert_within(0, ours % other, x % y)


def test_a_multiply_and_an_add_are_not_fused(vulkan: str) -> None:
    x = np.float32([1 + 2**-12, 1 + 3 * 2**-12])
    ours, rounded = pel.asarray(x, device=vulkan), pel.asarray(x * x, device=vulkan)
    assert (ours * ours - rounded).tolist() == [0, 0]


@pytest.mark.parametrize("name", ["vulkan", "vulkan:minimum"])
def test_neighbouring_narrow_elements_are_stored_apart(vulkan: str, name: str) -> None:
    for dtype in (np.int8, np.float16):
        x = np.arange(-51, 52).astype(dtype)
        ours = pel.asarray(x, device=name)
        ours[3:90:2] = -ours[4:91:2]
        x[3:90:2] = -x[4:91:2]
        np.testing.assert_array_equal(ours.numpy(), x)


def test_a_loop_of_more_rounds_than_16_bits_count_runs_to_its_end(vulkan: str) -> None:
    rows = np.random.default_rng(0).integers(0, 3, 70000)
    total = pel.grad(lambda x: pel.sum(pel.take(x, pel.asarray(rows, device=vulkan))))(pel.ones(3, device=vulkan))
    assert total.tolist() == np.bincount(rows).tolist()


def test_gpt2_trains_as_in_pytorch(vulkan: str, tmp_path: Path) -> None:
    theirs = write_small_model(tmp_path, "gpt2", n_layer=1, initializer_range=0.02)
    ours = pel.models.load(tmp_path, dtype=pel.float32, device=vulkan)
    mine, reference = optim.AdamW(ours, lr=3e-3), torch.optim.AdamW(theirs.parameters(), lr=3e-3)

    @pel.jit
    def step(ids: pel.Tensor) -> pel.Tensor:
        loss, gradients = nn.value_and_grad(ours, lambda: nn.cross_entropy(ours(ids[:, :-1]), ids[:, 1:]))()
        mine.step(gradients)
        return loss

    ids = np.random.default_rng(0).integers(0, 256, (2, 17))
    for _ in range(6):
        expected = theirs(torch.tensor(ids), labels=torch.tensor(ids)).loss
        reference.zero_grad()
        expected.backward()
        reference.step()
        assert step(pel.asarray(ids, device=vulkan)).item() == pytest.approx(expected.item(), abs=1e-3)


def test_a_profile_has_the_devices_times_and_a_readable_source(vulkan: str) -> None:
    x = pel.asarray(np.ones((64, 256), np.float32), device=vulkan)
    with pel.profile():
        pel.eval(pel.sum(x, axis=1))
    (launch,) = pel.last_profile().launches
    assert launch.seconds > 0
    assert f'OpEntryPoint 5 2 "{launch.kernel}"' in launch.source
    assert "OpGroupNonUniformShuffleXor" in launch.source
    stats = next(each for each in pel.pipeline_stats() if (each.device, each.kernel) == (vulkan, launch.kernel))
    assert not stats.spill_bytes


@pytest.mark.parametrize("name", ["vulkan:01", "vulkan:least", "vulkan:63"])
def test_a_wrong_name_is_refused(vulkan: str, name: str) -> None:
    with pytest.raises(pel.DeviceError, match="Vulkan device"):
        pel.device(name)
