"""Kernels that a user writes, once for every device."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from pellucid import _core
from pellucid._core import Tensor
from pellucid._core._custom import Array, Matrix, Value, Variable, apply, call, is_number
from pellucid._core._custom import Builder as _NativeBuilder

__all__ = ["Array", "Builder", "Kernel", "Matrix", "Value", "Variable", "kernel"]

Scalar: TypeAlias = Value | Variable | Tensor | float


def _function(op: str) -> Any:
    def function(*operands: Scalar) -> Value:
        result: Value = apply(op, operands)
        return result

    function.__name__ = op
    return staticmethod(function)


class Builder(_NativeBuilder):
    """Records what each thread of a kernel does."""

    exp = _function("exp")
    log = _function("log")
    sqrt = _function("sqrt")
    sin = _function("sin")
    cos = _function("cos")
    tanh = _function("tanh")
    erf = _function("erf")
    floor = _function("floor")
    minimum = _function("min")
    maximum = _function("max")
    fma = _function("fma")
    where = _function("where")

    @contextlib.contextmanager
    def loop(self, start: Scalar, stop: Scalar | None = None, step: Scalar = 1) -> Iterator[Value]:
        """Runs the block for each index that `range` would give. The step is positive."""
        yield self._begin_loop(0, start, step) if stop is None else self._begin_loop(start, stop, step)
        self._end()

    @contextlib.contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        """Runs the block in the threads where the condition holds."""
        self._begin_when(condition)
        yield
        self._end()

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """Runs the block in the threads that skipped the `when` just before."""
        self._begin_otherwise()
        yield
        self._end()


class Kernel:
    """A function from tensors to tensors that runs a user's kernel. See `kernel`."""

    def __init__(self, body: Callable[..., None]) -> None:
        functools.update_wrapper(self, body, updated=())
        self._body = body
        self._name = getattr(body, "__name__", type(body).__name__)

    def __call__(
        self,
        /,
        *args: Any,
        out: Tensor | Sequence[Tensor],
        blocks: int | Sequence[int] = 1,
        threads: int | Sequence[int] = 1,
        **kwargs: Any,
    ) -> Any:
        outputs = list(out) if isinstance(out, list | tuple) else [out]
        if not all(isinstance(x, Tensor) for x in outputs):
            raise _core.TypeError(f"{self._name}: `out` is a tensor or a sequence of tensors")
        positions = [i for i, x in enumerate(args) if isinstance(x, Tensor) and not is_number(x)]

        def trace(arrays: list[Array]) -> None:
            given = list(args)
            for position, array in zip(positions, arrays, strict=False):
                given[position] = array
            if self._body(Builder(), *given, *arrays[len(positions) :], **kwargs) is not None:
                raise _core.TypeError(f"{self._name}: a kernel returns nothing. Store to an output.")

        sizes = list(threads) if isinstance(threads, Sequence) else [threads]
        results = call(self._name, trace, [args[i] for i in positions], outputs, blocks, sizes)
        return tuple(results) if isinstance(out, list | tuple) else results[0]


def kernel(body: Callable[..., None]) -> Kernel:
    """Makes a kernel of `body(k, *args, *outputs, **kwargs)`, which says with the Builder `k` what one thread does.

    Call it as `f(*args, out=zeros, blocks=n, threads=256, **kwargs)`. The body gets each tensor among `args` as an
    Array that it may read, an Array for each tensor of `out`, and everything else as it is. `out` holds what the
    outputs start as, and does not change: the call returns new tensors.
    """
    return Kernel(body)
