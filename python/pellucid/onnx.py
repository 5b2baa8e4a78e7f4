"""ONNX models as functions of tensors."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pellucid._core import Dim, _onnx
from pellucid._core._onnx import Model, ValueInfo

__all__ = ["Model", "ValueInfo", "backend", "load"]

if TYPE_CHECKING:
    from pellucid import _onnx_backend as backend
else:

    def __getattr__(name: str) -> object:
        # What it imports would double the time that importing the package takes.
        if name != "backend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pellucid import _onnx_backend

        return _onnx_backend


def load(
    path: str | os.PathLike[str], device: object = None, dims: Mapping[str, int | Dim] | None = None, mmap: bool = True
) -> Model:
    """Reads a model, or raises one error that lists all in it that is not supported.

    `dims` fixes named dimensions of its inputs to numbers, or gives them the bounds of a `Dim`. With `mmap`, the
    model's files must not be overwritten while it lives.
    """
    bounds = {name: dim if isinstance(dim, Dim) else Dim(name, min=dim, max=dim) for name, dim in (dims or {}).items()}
    return _onnx.load(os.fsencode(path), device, bounds, mmap)
