"""Prints docs/api.md, from the signatures and docstrings of the Python module."""

import ast
import enum
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import array_api_strict
import pellucid as pel

MODULES = (pel, pel.nn, pel.optim, pel.random, pel.models, pel.onnx, pel.distributed, pel.custom)

INTRODUCTION = """\
# API

`python scripts/api_reference.py >docs/api.md` generates this page. It has the first sentence of each docstring, and
`help(name)` has the rest, with the types.

## C++

C++ has the same names in `namespace pellucid`. Keywords become options structs, context managers become scope guards,
and `std` is `stddev`. `<pellucid/pellucid.h>` has all that builds and runs models. The headers are the reference:

| Folder of `include/pellucid` | Has |
| --- | --- |
| `tensor` | `Tensor`, the array functions, `jit`, gradients, custom kernels, sharding, `explain`, `verify`, `tune` |
| `nn` | layers, losses, optimizers |
| `models`, `onnx`, `formats`, `export` | language models and the tokenizer; ONNX; safetensors and `.npy`; export to C |
| `base` | errors, element types, decisions, switches, threads |
| `device`, `runtime` | devices, buffers and back ends; executables, profiles and plans |
| the others | the compiler, [layer by layer](architecture.md#layers). Include them one by one |
"""


def public_names(module: ModuleType) -> list[str]:
    names = getattr(module, "__all__", None) or [name for name in dir(module) if not name.startswith("_")]
    return sorted((name for name in names if getattr(module, name) not in MODULES), key=str.lower)


def first_sentence(value: Any) -> str:
    overloads = getattr(value, "__nb_signature__", None)
    text = overloads[0][1] if overloads else value.__doc__
    return re.split(r"(?<=[^.]\.) (?=[A-Z`])", " ".join((text or "").partition("\n\n")[0].split()))[0]


def parameters(function: Any) -> str:
    """With their defaults, and without their types or `self`."""
    if hasattr(function, "__nb_signature__"):
        source = f"def {function.__doc__.splitlines()[0]}: ..."
    else:
        source = textwrap.dedent(inspect.getsource(function))
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    text = re.sub(r"^self(, /)?(, )?", "", ast.unparse(definition.args))
    return re.sub(r"\b[\w.]*DType\.", "", text).replace("_distributed.BUCKET_BYTES", "25 MiB").replace("'", '"')


def is_function(value: Any) -> bool:
    return inspect.isfunction(value) or hasattr(value, "__nb_signature__")


def members(cls: type) -> Iterator[str]:
    """Those that no public base class has. Every layer has `forward`, so that is left out."""
    public = [getattr(module, name) for module in MODULES for name in public_names(module)]
    bases = [base for base in cls.__mro__[1:] if base in public or not base.__module__.startswith("pellucid")]
    for name in dir(cls):
        if not name.startswith("_") and name != "forward" and not any(hasattr(base, name) for base in bases):
            member = getattr(cls, name)
            yield f"{name}({parameters(member)})" if is_function(member) else name


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def escaped(text: str) -> str:
    """For a table's cell. The odd parts are code."""
    parts = [part if i % 2 else part.replace("*", "\\*") for i, part in enumerate(text.split("`"))]
    return "`".join(parts).replace("|", "\\|")


def row(name: str, value: Any) -> str:
    meaning = first_sentence(value)
    if isinstance(value, type) and not issubclass(value, enum.Enum):
        if own := listed(members(value)):
            meaning += f" Has {own}."
        value = inspect.getattr_static(value, "__init__")
    if is_function(value):
        name += f"({parameters(value)})"
    return f"| `{name}` | {escaped(meaning)} |"


def section(module: ModuleType) -> Iterator[str]:
    yield f"\n## {module.__name__}\n"
    names = public_names(module)
    if module is pel:
        standard = [name for name in names if name in array_api_strict.__all__ and not name[0].isupper()]
        names = [name for name in names if name not in standard and not isinstance(getattr(pel, name), pel.DType)]
        yield textwrap.fill(f"The Array API standard defines {listed(standard)}.", 120)
        yield "\n`float16` and `bfloat16` are types too. The other names are:\n"
    yield "| Name | |\n| --- | --- |"
    first_names: dict[int, str] = {}
    for name in names:
        value = getattr(module, name)
        first = first_names.setdefault(id(value), name)
        yield row(name, value) if first == name else f"| `{name}` | The same as `{first}`. |"


if __name__ == "__main__":
    print(INTRODUCTION + "\n".join(line for module in MODULES for line in section(module)))
