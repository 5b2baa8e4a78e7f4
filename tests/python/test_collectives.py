"""Jobs of several processes on this machine. PELLUCID_TEST_MPIEXEC names another launcher, such as MPICH's."""

import contextlib
import gzip
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
from pellucid import distributed

PROGRAMS = Path(__file__).with_name("rank_programs.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "fashion_mnist.py"
DEADLINE = 900

ENVIRONMENT = {
    "PELLUCID_DEVICE": "cpu",
    "PELLUCID_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # TCP on loopback, as between machines, and as many processes as a test likes.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@contextlib.contextmanager
def job(processes, *command, **environment):
    """With `processes` of None, one process without a launcher."""
    launcher = shutil.which(os.environ.get("PELLUCID_TEST_MPIEXEC", "mpirun"))
    if processes and not launcher:
        pytest.skip("there is no mpirun")
    with subprocess.Popen(
        [*([launcher, "-n", str(processes)] if processes else []), *map(str, command)],
        env=os.environ | ENVIRONMENT | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as started:
        try:
            yield started
        finally:
            started.terminate()


def run(processes, *command, succeeds=True, **environment):
    with job(processes, *command, **environment) as started:
        output = started.communicate(timeout=DEADLINE)[0]
    assert (started.returncode == 0) == succeeds, output
    return output


def run_ranks(processes, *arguments, **environment):
    output = run(processes, sys.executable, PROGRAMS, *arguments, **environment)
    assert output.count("is done") == (processes or 1), output
    return output


def test_a_process_without_a_launcher_is_a_job_of_one():
    x = pel.asarray([[1.0, 2.0]], device="interp")
    assert (distributed.rank(), distributed.world_size(), distributed.local_rank()) == (0, 1, 0)
    for collective in distributed.all_reduce, distributed.all_gather, distributed.reduce_scatter, distributed.broadcast:
        assert collective(x).tolist() == [[1, 2]]


def test_three_processes_agree_with_numpy():
    run_ranks(3, "everything", "interp")


def test_collectives_run_between_compiled_kernels():
    run_ranks(2, "compiled", "cpu")


@pytest.mark.parametrize("level", ["single", "multiple"])
def test_a_program_may_initialise_mpi_itself(level):
    if importlib.util.find_spec("mpi4py") is None:
        pytest.skip("mpi4py is not installed")
    output = run_ranks(2, "beside_mpi4py", level)
    assert ("waiting for each collective" in output) == (level == "single")


def test_nccl_runs_every_collective_on_cuda():
    if not any(name.startswith("CUDA") for name in pel.__array_namespace_info__().devices()):
        pytest.skip("there is no CUDA device")
    # Without an active environment, Pellucid does not know where this interpreter's packages are.
    packages = importlib.util.find_spec("nvidia")
    found = [
        path
        for root in (packages and packages.submodule_search_locations) or []
        for path in Path(root).glob("nccl/lib/libnccl.so.2")
    ]
    switches = {
        "PELLUCID_COLLECTIVES": "nccl",
        "PELLUCID_NCCL": str(found[0]) if found else "",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    assert "'NCCL'" in run_ranks(None, "compiled", "cuda", **switches)


def test_buffers_of_other_devices_pass_through_the_host():
    names = [name for name in pel.__array_namespace_info__().devices() if name in ("CUDA", "VULKAN")]
    if not names:
        pytest.skip("there is neither a CUDA nor a Vulkan device")
    output = run_ranks(2, "staged", names[0], PELLUCID_COLLECTIVES="mpi")
    assert "through the host's memory" in output


@pytest.mark.parametrize(
    ("how", "message"), [("raises", "ZeroDivisionError"), ("returns", "rank 1 is exiting"), ("crashes", "")]
)
def test_a_rank_that_leaves_ends_the_job_with_an_error(how, message):
    output = run(2, sys.executable, PROGRAMS, "leaves", how, succeeds=False)
    assert message in output and "it went on" not in output


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"PELLUCID_MPI": "/no/such/libmpi.so"}, "PELLUCID_MPI=/no/such"),
        ({"PELLUCID_MPI": "libm.so.6"}, "lacks MPI_"),
        ({"PELLUCID_COLLECTIVES": "gloo"}, "expected mpi or nccl"),
    ],
)
def test_a_job_without_its_library_is_an_error_and_not_a_job_of_one(switches, message):
    code = "import pellucid; pellucid.distributed.rank()"
    assert message in run(None, sys.executable, "-c", code, succeeds=False, PMI_SIZE="2", **switches)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Files in Fashion-MNIST's format. Each label shows as a bright row, so there is something to learn."""
    folder = tmp_path_factory.mktemp("images")
    random = np.random.default_rng(0)
    for part, count in ("train", 160), ("t10k", 100):
        labels = random.integers(0, 10, count, np.uint8)
        images = random.integers(0, 128, (count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels + 4] = 255
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + images.tobytes()))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + labels.tobytes()))
    return folder


def example(data, batch, *more):
    return sys.executable, EXAMPLE, "--data", data, "--epochs", 2, "--batch", batch, "--report-every", 1, *more


def curve_of(output):
    return dict(re.findall(r"(epoch \d+, step \d+): loss (\S+)", output))


@pytest.fixture(scope="module")
def curve(data):
    return curve_of(run(2, *example(data, 8)))


def test_two_processes_give_the_loss_curve_of_one_with_the_doubled_batch(data, curve):
    alone = curve_of(run(None, *example(data, 16)))
    assert list(curve) == list(alone) and len(curve) == 20
    losses = np.array([list(curve.values()), list(alone.values())], float)
    np.testing.assert_allclose(*losses, rtol=1e-3, atol=2e-5)
    assert losses[0, -1] < losses[0, 0] / 2


def test_after_a_rank_is_killed_the_last_checkpoint_resumes(data, curve, tmp_path):
    command = example(data, 8, "--checkpoint", tmp_path / "state.safetensors")
    # The second rank kills itself in its eighth step, without warning.
    dying = (
        "import itertools, os, runpy, sys, pellucid as pel\n"
        "asarray, calls = pel.asarray, itertools.count(1)\n"
        "def mortal(*args, **kwargs):\n"
        f"    if next(calls) == 15 and pel.distributed.rank() == 1: os.kill(os.getpid(), {signal.SIGKILL:d})\n"
        "    return asarray(*args, **kwargs)\n"
        "pel.asarray, sys.argv = mortal, sys.argv[1:]\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    before = curve_of(run(2, sys.executable, "-c", dying, *command[1:], succeeds=False))
    after = curve_of(run(2, *command))
    assert 6 <= len(before) <= 7 and 13 <= len(after) <= 14
    assert after == dict(list(curve.items())[-len(after) :])
