"""Compiles a function's kernels while PyTorch goes on, with the next graph or with its guards."""

import functools
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pellucid as pel


class CompiledAhead:
    """A jitted function that is captured at once, and compiled on another thread. Its first call waits for that."""

    def __init__(self, function: Callable[..., Any], dynamic: Mapping[Any, Any], examples: Sequence[Any]) -> None:
        captured: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        @functools.wraps(function)
        def announcing(*arguments: Any) -> Any:
            results = function(*arguments)
            captured.put(None)
            return results

        def work() -> None:
            try:
                self._function.compile(*examples)
            except BaseException as error:
                # After the capture, a call meets the same error when it compiles what is missing.
                captured.put(error)
            captured.put(None)

        self._function = pel.jit(announcing, dynamic=dynamic)
        self._thread = threading.Thread(target=work, name="pellucid compile")
        self._thread.start()
        if error := captured.get():
            raise error

    def __call__(self, *arguments: Any) -> Any:
        self._thread.join()
        return self._function(*arguments)
