"""Ctrl-C, forks, exits and other threads, during a call. A compiler that stalls stands in for a slow one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PRELUDE = """
import os, pathlib, signal, sys, threading, time
import pellucid as pel

def when(condition, action):
    def watch():
        while not condition():
            time.sleep(0.005)
        action()
    threading.Thread(target=watch, daemon=True).start()

def press():
    os.kill(os.getpid(), signal.SIGINT)

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(100)
        print(*work(), flush=True)
        os._exit(0)
    return lambda: os.waitpid(child, 0)

stalled, go_on = pathlib.Path("stalled"), pathlib.Path("go-on")
x = pel.asarray([1.0, 2.0], device="cpu")
"""

COMPILER = """#!/bin/sh
if [ "$1" != --version ]; then
  touch "{0}/stalled"
  while [ ! -e "{0}/go-on" ]; do sleep 0.01; done
fi
exec cc "$@"
"""


def run(folder: Path, program: str) -> list[str]:
    compiler = folder / "compiler"
    compiler.write_text(COMPILER.format(folder))
    compiler.chmod(0o755)
    switches = {"PELLUCID_CC": str(compiler), "PELLUCID_CACHE_DIR": str(folder / "cache"), "TMPDIR": str(folder)}
    try:
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + program]
        return subprocess.check_output(command, cwd=folder, env=os.environ | switches, timeout=120, text=True).split()
    finally:
        (folder / "go-on").touch()


def test_ctrl_c_ends_a_compilation_and_the_same_call_then_works(tmp_path):
    program = """
y = x * 3
when(stalled.exists, lambda: (time.sleep(0.3), press()))
try:
    y.tolist()
except KeyboardInterrupt:
    print("interrupted")
go_on.touch()
print(*y.tolist())
"""
    assert run(tmp_path, program) == ["interrupted", "3.0", "6.0"]


def test_a_programs_own_handler_runs_after_the_call(tmp_path):
    program = """
signal.signal(signal.SIGINT, lambda *_: print("handled", *x.tolist()))
when(stalled.exists, lambda: (time.sleep(0.3), press(), time.sleep(0.3), go_on.touch()))
x += 1
pel.eval(x)
print("done")
"""
    assert run(tmp_path, program) == ["handled", "2.0", "3.0", "done"]


def test_ctrl_c_ends_a_call_between_launches_and_changes_no_tensor(tmp_path):
    program = """
go_on.touch()
pel.set_threads(1)
a, total = pel.asarray([[1 / 1024] * 1024] * 1024, device="cpu"), pel.asarray([5.0], device="cpu")

@pel.jit
def chain(a, total):
    b = a
    for _ in range(1000):
        b = b @ a
    total += b[0, :1]

chain.compile(a, total)
start = time.process_time()
when(lambda: time.process_time() > start + 0.3, press)
try:
    chain(a, total)
except KeyboardInterrupt:
    print("interrupted", total.item())
"""
    assert run(tmp_path, program) == ["interrupted", "5.0"]


def test_ctrl_c_ends_a_compilation_that_another_thread_waits_for(tmp_path):
    program = """
y = x * 3
when(stalled.exists, lambda: y + 1)
when(stalled.exists, lambda: (time.sleep(0.3), press()))
try:
    y.tolist()
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run(tmp_path, program) == ["interrupted"]


@pytest.mark.parametrize("work", ["y.tolist()", "triple(x).tolist()", "scaled(x).tolist()"])
def test_the_child_of_a_fork_does_the_work_that_another_thread_was_compiling(work, tmp_path):
    program = f"""
three = pel.asarray([3.0], device="cpu")
y, triple, scaled = x * 3, pel.jit(lambda x: x * 3), pel.jit(lambda x: x * three)
other = threading.Thread(target=lambda: {work})
other.start()
while not stalled.exists():
    time.sleep(0.005)
wait = in_child(lambda: {work})
go_on.touch()
wait()
other.join()
"""
    assert run(tmp_path, program) == ["3.0", "6.0"]


def test_the_child_of_a_fork_is_told_of_a_tensor_that_another_thread_was_overwriting(tmp_path):
    program = """
go_on.touch()
pel.set_threads(1)
a = pel.asarray([[1 / 1024] * 1024] * 1024, device="cpu")

@pel.jit
def chain(a, total):
    b = a
    for _ in range(1000):
        b = b @ a
    total[:1] = b[0, :1]

def read():
    try:
        return x.tolist()
    except pel.ValueError as error:
        return ["forked" in str(error), (a[0, 0] * 1024).item()]

chain.compile(a, x)
start = time.process_time()
threading.Thread(target=chain, args=(a, x), daemon=True).start()
while time.process_time() < start + 0.1:
    time.sleep(0.005)
in_child(read)()
"""
    assert run(tmp_path, program) == ["True", "1.0"]


@pytest.mark.parametrize("work", ["(x * 3).tolist()", "pel.jit(spin)(x)", "pel.grad(spin)(x)"])
def test_a_program_may_end_while_a_daemon_thread_is_in_a_call(work, tmp_path):
    program = f"""
go_on.touch()
begun = threading.Event()

def spin(x):
    begun.set()
    while True:
        pass

def repeat():
    while True:
        {work}
        begun.set()

class SlowToGo:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

sys.modules["lingering"] = SlowToGo()
threading.Thread(target=repeat, daemon=True).start()
begun.wait()
print("ended")
"""
    assert run(tmp_path, program) == ["ended"]


def test_a_process_that_is_killed_while_it_compiles_leaves_a_cache_that_works(tmp_path):
    killed = "when(stalled.exists, lambda: os.kill(os.getpid(), signal.SIGKILL))\n(x * 3).tolist()"
    with pytest.raises(subprocess.CalledProcessError, match="SIGKILL"):
        run(tmp_path, killed)
    assert run(tmp_path, "print(*(x * 3).tolist())") == ["3.0", "6.0"]
