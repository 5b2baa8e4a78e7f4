"""Watching what runs: profiles, explanations, and a guard against compiling."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pellucid import _core, _jit
from pellucid._core import Explanation, Profile


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Times each launch of this thread. The result is filled when the block ends, and `last_profile()` has it too.

    Tensors are lazy, so read or `eval` them inside the block.
    """
    result = Profile()
    scope = _core._Profiling()
    try:
        yield result
    finally:
        scope.close(result)


@contextlib.contextmanager
def forbid_compilation() -> Iterator[None]:
    """Makes this thread raise an Error for a graph that is not compiled already."""
    with contextlib.closing(_core._ForbidCompilation()):
        yield


def explain(
    function: Callable[..., Any], /, *args: Any, repeats: int = 5, measure_peaks: bool = True, **kwargs: Any
) -> Explanation:
    """The kernels of `function(*args, **kwargs)`, with their times and every choice behind them.

    A jitted function runs on copies of what it writes, so it changes nothing. Any other is called `repeats + 1` times.
    """
    title = getattr(function, "__name__", type(function).__name__)
    if hasattr(function, "_bind"):
        return _core._explain_graph(function._bind(*args, **kwargs), title, repeats, measure_peaks)
    return _core._explain_work(lambda: _jit.eval(function(*args, **kwargs)), title, repeats, measure_peaks)
