"""Pellucid as a guest in unusual processes, and under load. Each case runs in a process of its own."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import os, threading, time
import numpy as np
import pellucid as pel

def array(values):
    return pel.asarray(np.float32(values), device="cpu")
"""


def run(folder: Path, program: str, **switches: str | None) -> list[str]:
    """With a cold cache in `folder`. A switch that is None is taken away."""
    wanted = {**os.environ, "PELLUCID_CACHE_DIR": str(folder / "cache"), **switches}
    environment = {name: value for name, value in wanted.items() if value is not None}
    command = [sys.executable, "-c", PRELUDE + program]
    return subprocess.check_output(command, cwd=folder, env=environment, timeout=300, text=True).split()


def test_a_decimal_comma_reaches_no_kernel_and_no_file(tmp_path: Path) -> None:
    locale = tmp_path / "de_DE.ISO-8859-1"
    if not shutil.which("localedef") or not Path("/usr/share/i18n/locales/de_DE").exists():
        pytest.skip("the package locales is not installed")
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", locale], check=True)
    program = """
import json, locale
locale.setlocale(locale.LC_ALL, "de_DE.ISO-8859-1")
x = array([1, 2])
print(locale.str(0.5), *(x * 1.25 + 0.5).tolist())
print(len(json.loads(pel.explain(lambda: x * 1.25 + 0.5, measure_peaks=False).json())["kernels"]))
"""
    assert run(tmp_path, program, LOCPATH=str(tmp_path)) == ["0,5", "1.75", "3.0", "1"]


def test_a_thread_with_a_small_stack_compiles_and_runs(tmp_path: Path) -> None:
    program = """
def work():
    q = array(np.ones((1, 1, 70, 256)))
    print(pel.nn.attention(q, q, q, causal=True)[0, 0, -1, -1].item())
    x = array([0])
    print(pel.jit(pel.grad(lambda x: pel.sum(sum([x] * 2000))))(x).item())

threading.stack_size(128 << 10)
threading.Thread(target=work).start()
"""
    assert run(tmp_path, program, PELLUCID_THREADS="1") == ["1.0", "2000.0"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets x86's control register")
def test_numbers_stay_subnormal_in_a_host_that_flushes_them(tmp_path: Path) -> None:
    program = """
import ctypes
tiny, one = 2.0**-140, array([1])
stored = array([tiny])
library, state = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
library.fegetenv(state)
state[7] |= 0x8040
library.fesetenv(state)
results = [stored, one * tiny, pel.full((1,), tiny, device="cpu"), pel.jit(lambda x, s: x * (s / 2))(one, tiny * 2)]
print(np.float32(tiny) == 0, *(result.item() == tiny for result in results))
"""
    assert run(tmp_path, program) == ["True"] * 5


def test_no_home_folder_and_no_temporary_one_are_needed(tmp_path: Path) -> None:
    switches = {"HOME": None, "XDG_CACHE_HOME": None, "PELLUCID_CACHE_DIR": None, "TMPDIR": str(tmp_path / "missing")}
    assert run(tmp_path, "print((array([2]) * 3).item())", **switches) == ["6.0"]
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("options", "stores"), [("noexec", True), ("ro", False), ("size=4k", False)])
def test_a_cache_on_an_unusual_mount_still_runs(tmp_path: Path, options: str, stores: bool) -> None:
    script = f'mount -t tmpfs -o {options} tmpfs "$0" && "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode != 0:
        pytest.skip("this process may not mount a file system of its own")
    program = """
pel.record_decisions()
print(*(array([1, 2]) * 3).tolist(), not any(each.site == "cache" and each.slow_path for each in pel.decisions()))
"""
    environment = os.environ | {"PELLUCID_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.check_output([*mounted, sys.executable, "-c", PRELUDE + program], env=environment, text=True)
    assert printed.split() == ["3.0", "6.0", str(stores)]


def test_processors_of_two_kinds_share_a_cache_that_is_emptied_while_they_run(tmp_path: Path) -> None:
    program = """
import shutil
triple = pel.jit(lambda x: x * 3)
inputs = [array([2]).to(device) for device in ("cpu", "cpu:generic")]
print(*(triple(x).item() for x in inputs), pel.counters()["kernels_compiled"])
shutil.rmtree("cache")
print(*(triple(x).item() for x in inputs), (inputs[0] + 5).item(), os.path.isdir("cache"))
"""
    assert run(tmp_path, program) == ["6.0", "6.0", "2", "6.0", "6.0", "7.0", "True"]


def test_an_idle_process_has_only_sleeping_threads(tmp_path: Path) -> None:
    program = """
def states():
    others = set(os.listdir("/proc/self/task")) - before
    return {open(f"/proc/self/task/{task}/stat").read().rpartition(")")[2].split()[0] for task in others}

before = set(os.listdir("/proc/self/task"))
pel.eval(array(np.ones(1 << 21)) * 3)
while states() != {"S"}:
    time.sleep(0.01)
print(*set().union(*(time.sleep(0.01) or states() for _ in range(10))))
"""
    assert run(tmp_path, program, PELLUCID_THREADS="3") == ["S"]


def test_memory_is_flat_over_10000_calls_with_changing_shapes(tmp_path: Path) -> None:
    program = """
total = pel.jit(lambda x: pel.sum(x, axis=0), dynamic={0: {1: pel.Dim("n")}})

def resident_after(sizes):
    for n in sizes:
        assert total(array(np.ones((2, n)))).numpy()[-1] == 2
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")

warm = resident_after(range(1, 10001, 7))
print(resident_after(range(1, 10001)) - warm, pel.counters()["kernels_compiled"])
"""
    growth, compiled = map(int, run(tmp_path, program))
    assert growth < 1 << 20
    assert compiled == 1
