"""Checks what each C++ file may include, and that one file alone reads the environment."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder of src/ or include/pellucid/ includes only itself and the folders on the lines above its own.
LAYERS = """
    base
    layout
    ir target
    rewrite
    symbolic
    spec ops
    interp grad tile
    schedule lower
    render
    compile
    device
    backends collectives
    runtime
    tensor
    nn formats
    onnx models
    export
"""
LEVELS = {folder: level for level, line in enumerate(LAYERS.splitlines()) for folder in line.split()}
CLIENTS = ("cli", "python", "examples")
READS_THE_ENVIRONMENT = Path("src/base/switches.cpp")

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)[>"]')
GETENV = re.compile(r"\b(secure_)?getenv\b")
STANDARD_HEADER = re.compile(r"[a-z_]+")


def resolve(root: Path, file: Path, name: str) -> Path | None:
    """The file of the project that an include names, relative to the root."""
    for folder in (file.parent, Path("include"), Path("src")):
        target = (root / folder / name).resolve()
        if target.is_file() and target.is_relative_to(root):
            return target.relative_to(root)
    return None


def layer_of(file: Path) -> str | None:
    """None for the umbrella header, and for files outside the library."""
    folders = file.parts[:-1]
    inside = folders[1:] if folders[:1] == ("src",) else folders[2:] if folders[:1] == ("include",) else ()
    return inside[0] if inside else None


def problem_with(file: Path, name: str, target: Path | None) -> str | None:
    top = file.parts[0]
    if target is None:
        is_foreign = top == "include" and not STANDARD_HEADER.fullmatch(name)
        return "a public header includes only public and standard headers" if is_foreign else None
    if top != "src" and target.parts[0] not in ("include", top):
        return f"{top}/ uses only public headers"
    layer, used = layer_of(file), layer_of(target)
    if layer is None or layer == used or layer not in LEVELS:
        return None
    if used not in LEVELS or LEVELS[used] >= LEVELS[layer]:
        return f"{layer} includes only the layers above it"
    return None


def problems(root: Path) -> Iterator[str]:
    for top in ("src", "include", *CLIENTS):
        for path in sorted((root / top).rglob("*")):
            if path.suffix not in (".h", ".cpp"):
                continue
            file = path.relative_to(root)
            layer = layer_of(file)
            if layer not in LEVELS and (top == "src" or layer is not None):
                yield f"{file}: is in no layer"
            for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
                if include := INCLUDE.match(line):
                    if problem := problem_with(file, include[2], resolve(root, file, include[2])):
                        yield f"{file}:{number}: includes {include[2]}, but {problem}"
                elif GETENV.search(line.split("//")[0]) and file != READS_THE_ENVIRONMENT:
                    yield f"{file}:{number}: reads the environment itself. Use base/switches.h."


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent
    found = list(problems(root.resolve()))
    print("\n".join(found) or "Every include keeps to the layers.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
