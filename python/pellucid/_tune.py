"""Searching for faster plans, and keeping them."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from pellucid import _core, _jit
from pellucid._core import TuneReport


def _printer() -> Callable[[str], None]:
    last = time.monotonic()

    def show(line: str) -> None:
        nonlocal last
        if time.monotonic() - last >= 1:
            last = time.monotonic()
            print(line, file=sys.stderr, flush=True)

    return show


def tune(
    function: Callable[..., Any],
    /,
    *args: Any,
    budget: float = 60.0,
    save: str | os.PathLike[str] | None = None,
    progress: bool | Callable[[str], bool | None] = True,
    **kwargs: Any,
) -> TuneReport:
    """Searches for about `budget` seconds for faster plans for the kernels of `function(*args, **kwargs)`.

    The function is captured as `jit` captures it, and no tensor changes. A plan wins only once the oracle has checked
    its result, and the whole process then uses it. `save` names a file for `pin_plans`. An interrupt keeps and saves
    what was found. `progress` prints to standard error, or is a function that gets each line, and stops the search by
    returning False.
    """
    jitted: Any = function if hasattr(function, "_bind") else _jit.jit(function)
    show = progress if callable(progress) else _printer() if progress else lambda _: None
    graph = jitted._bind(*args, **kwargs)
    if save is None:
        return _core._tune(graph, budget, show)
    _core._check_plans_path(os.fspath(save))
    try:
        report = _core._tune(graph, budget, show)
    except KeyboardInterrupt:
        save_plans(save)
        raise
    save_plans(save)
    return report


def pin_plans(path: str | os.PathLike[str]) -> None:
    """Has this process use the plans of a file, as setting PELLUCID_PLANS does."""
    _core._pin_plans(os.fspath(path))


def save_plans(path: str | os.PathLike[str]) -> None:
    """Writes every plan that was tuned or pinned. The file is replaced whole or not at all."""
    _core._save_plans(os.fspath(path))
