"""Writing a function or a model as C."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from pellucid import _core, _jit
from pellucid._core import Exported


def _named(function: Any, args: tuple[Any, ...]) -> list[str]:
    """The name of the parameter that takes each positional argument."""
    import inspect

    if isinstance(function, _jit._JittedMethod):
        return _named(function._function, (function._instance, *args))
    names: list[str] = []
    for parameter in inspect.signature(function.__wrapped__).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}_{i}" for i in range(len(args) - len(names))]
        else:
            names.append(parameter.name)
    return names


def export(
    function: Any,
    /,
    *args: Any,
    output: str | os.PathLike[str],
    name: str = "model",
    targets: str | Sequence[str] = (),
    results: Sequence[str] = (),
    shapes: Mapping[str, Sequence[int | tuple[int, int]]] | None = None,
) -> Exported:
    """Writes a C header, C sources with their built library, and a weights file to the folder `output`.

    A function or a module is captured for `args`, and a jitted one keeps its dynamic axes and run-time numbers.
    `results` names what it returns. An ONNX model or a language model takes no `args`: `shapes` may give an extent, or
    the least and the greatest, for each axis of an input. The best of `targets` is picked at load.
    """
    ranges = {key: [(n, n) if isinstance(n, int) else n for n in shape] for key, shape in (shapes or {}).items()}
    names: list[str] = []
    if args or not isinstance(function, _core._onnx.Model | _core._models.Model):
        if ranges:
            raise _core.ValueError("export: `shapes` is for models. Give a function its dynamic axes with `jit`.")
        jitted = function if hasattr(function, "_bind") else _jit.jit(function)
        function, names = jitted._bind(*args), _named(jitted, args)
    chosen = [targets] if isinstance(targets, str) else list(targets)
    return _core._export(function, os.fspath(output), name, chosen, names, list(results), ranges)
