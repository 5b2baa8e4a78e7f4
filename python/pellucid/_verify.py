"""Checking what runs: against the oracle, and for NaNs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from pellucid import _core, _jit
from pellucid._core import VerifyReport


def verify(function: Callable[..., Any], /, *args: Any, budget: float | None = None, **kwargs: Any) -> VerifyReport:
    """Runs each kernel of `function(*args, **kwargs)` on its real inputs, and compares it with the oracle.

    The function is captured as `jit` captures it, and no tensor, optimizer or random state changes. An output that
    would take the oracle more than `budget` multiply-adds is sampled.
    """
    jitted: Any = function if hasattr(function, "_bind") else _jit.jit(function)
    return _core._verify(jitted._bind(*args, **kwargs), budget)


@contextlib.contextmanager
def check_nans() -> Iterator[None]:
    """Makes this thread raise a ValueError that names the first kernel to make a NaN from inputs that hold none.

    Tensors are lazy, so read or `eval` them inside the block.
    """
    with contextlib.closing(_core._CheckNans()):
        yield
