"""Conversions between tensors and what lives on the host. It is imported on first use, and NumPy with it."""

import functools
import sys
from types import ModuleType
from typing import Any

import numpy as np

from pellucid import _core
from pellucid._core import DType, Tensor


@functools.cache
def _numpy_type(dtype: DType) -> np.dtype[Any]:
    if dtype is not DType.bfloat16:
        return np.dtype(dtype.name)
    try:
        import ml_dtypes
    except ImportError:
        return np.dtype(np.float32)
    return np.dtype(ml_dtypes.bfloat16)


@functools.cache
def _own_type(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in DType.__members__:
        raise _core.TypeError(f"asarray: no tensor has elements of type {dtype}")
    return DType[dtype.name]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _from_python(value: object, dtype: DType | None) -> np.ndarray:
    try:
        if dtype is not None and dtype is not DType.bfloat16:
            return np.asarray(value, dtype=_numpy_type(dtype))
        array = np.asarray(value)
    except _core.Error:
        raise
    except (ValueError, OverflowError) as error:
        raise _core.ValueError(f"asarray: {error}") from None
    return array.astype(np.float32) if array.dtype == np.float64 and dtype is None else array


def to_tensor(value: Any, dtype: DType | None, device: str) -> Tensor:
    if isinstance(value, list | tuple | range):
        array = _from_python(value, dtype)
    elif isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__dlpack__"):
        array = np.asarray(value)
    else:
        on_host = value.__dlpack_device__()[0] == 1
        target = device or (_core.zeros(()).device if on_host else None)
        return _core.asarray(_core.from_dlpack(value, device=target, copy=True), dtype)
    own = _own_type(array.dtype)
    array = np.asarray(array, dtype=array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), order="C")
    tensor = _core._from_bytes(_bytes_of(array), own, array.shape, device)
    return tensor if dtype in (None, own) else tensor.astype(dtype)


def to_numpy(tensor: Tensor) -> np.ndarray:
    shape = tensor.shape
    # A run-time shape has no array, and reading the tensor then says why.
    array = np.empty(shape if all(isinstance(extent, int) for extent in shape) else 0, _numpy_type(tensor.dtype))
    _core._read_bytes(tensor, _own_type(array.dtype), _bytes_of(array))
    return array


def to_array(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    if copy is False:
        raise _core.ValueError("a tensor becomes a NumPy array by a copy. To share memory, use numpy.from_dlpack.")
    return np.asarray(to_numpy(tensor), dtype=dtype)


def _printable(tensor: Tensor) -> np.ndarray:
    array = to_numpy(tensor)
    return array.astype(np.float32) if tensor.dtype is DType.bfloat16 else array


def to_list(tensor: Tensor) -> Any:
    return _printable(tensor).tolist()


def reduce(tensor: Tensor) -> tuple[Any, ...]:
    return to_tensor, (_printable(tensor), tensor.dtype, tensor.device)


def describe(tensor: Tensor) -> str:
    facts = f"dtype={tensor.dtype}, device={tensor.device!r}"
    if _core._is_capturing() or tensor.size == 0:
        return f"Tensor(shape={tensor.shape}, {facts})"
    return f"Tensor({np.array2string(_printable(tensor), separator=', ', prefix='Tensor(')}, {facts})"


def format_tensor(tensor: Tensor, spec: str) -> str:
    return format(tensor.item(), spec) if spec else describe(tensor)


def namespace_of(tensor: Tensor, *, api_version: str | None = None) -> ModuleType:
    package = sys.modules["pellucid"]
    if api_version is not None and not "2021.12" <= api_version <= package.__array_api_version__:
        raise _core.ValueError(f"the Array API standard has no version {api_version} that Pellucid follows")
    return package
