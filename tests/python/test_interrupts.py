"""Ctrl-C, and other threads, while Pellucid compiles or computes. A compiler that stalls stands in for a slow one."""

import os
import subprocess
import sys
from pathlib import Path

PRELUDE = """
import os, pathlib, signal, threading, time
import pellucid as pel

def when(condition, action):
    def watch():
        while not condition():
            time.sleep(0.005)
        action()
    threading.Thread(target=watch, daemon=True).start()

def press():
    os.kill(os.getpid(), signal.SIGINT)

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
    switches = {"PELLUCID_CC": str(compiler), "PELLUCID_CACHE_DIR": str(folder / "cache")}
    try:
        command = [sys.executable, "-c", PRELUDE + program]
        return subprocess.check_output(command, cwd=folder, env=os.environ | switches, timeout=120, text=True).split()
    finally:
        (folder / "go-on").touch()


def test_ctrl_c_ends_a_compilation_and_the_same_call_then_works(tmp_path):
    program = """
signal.signal(signal.SIGINT, signal.default_int_handler)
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
