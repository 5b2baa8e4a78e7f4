"""The kernels for sm_80 on whichever GPU is here. A process chooses its target once, so they run in a child."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from timing import Result


def run(seed: int) -> Iterator[Result]:
    command = [sys.executable, str(Path(__file__).with_name("run.py")), "--device=cuda", f"--seed={seed}", "--json"]
    child = subprocess.run(
        [*command, "--only=matmul", "--only=attention", "--draws=2"],
        env=os.environ | {"PELLUCID_CUDA_TARGET": "sm_80"},
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode != 0:
        raise SystemExit(f"sm_80: {child.stderr}")
    for result in json.loads(child.stdout)["results"]:
        del result["ratio"]
        yield Result(**result | {"name": "sm_80", "shape": f"{result['name']} {result['shape']}"})
