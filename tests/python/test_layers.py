"""The check that keeps includes to the layers."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "check_layers.py"


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("src/tensor/a.cpp", '#include "ir/private.h"', None),
        ("cli/a.cpp", '#include "pellucid/ir/public.h"', None),
        ("src/base/a.cpp", '#include "pellucid/ir/public.h"', "base includes only the layers above it"),
        ("src/target/a.cpp", '#include "../ir/private.h"', "target includes only the layers above it"),
        ("include/pellucid/nn/a.h", '#include "ir/private.h"', "include/ uses only public headers"),
        ("include/pellucid/nn/a.h", "#include <fmt/core.h>", "only public and standard headers"),
        ("python/src/a.cpp", "#include <ir/private.h>", "python/ uses only public headers"),
        ("src/misc/a.cpp", "", "is in no layer"),
        ("src/ir/a.cpp", 'auto home = std::getenv("HOME");', "reads the environment itself"),
    ],
)
def test_a_stray_include_or_getenv_is_found(file: str, line: str, message: str | None, tmp_path: Path) -> None:
    for name, text in [("src/ir/private.h", ""), ("include/pellucid/ir/public.h", ""), (file, line)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    result = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    assert result.returncode == (0 if message is None else 1)
    assert (message or "keeps to the layers") in result.stdout
