"""The parts of the Array API standard that are Python's conventions: constants, type facts and named results."""

from math import e, inf, nan, pi
from typing import Any, NamedTuple, TypeAlias

from pellucid import _core
from pellucid._core import DType, Tensor

__all__ = [
    "can_cast",
    "e",
    "finfo",
    "iinfo",
    "inf",
    "isdtype",
    "nan",
    "newaxis",
    "nonzero",
    "pi",
    "result_type",
    "topk",
    "unique_all",
    "unique_counts",
    "unique_inverse",
]

__array_api_version__ = "2024.12"
newaxis = None

_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float", "bfloat"),
    "complex floating": (),
    "numeric": ("int", "uint", "float", "bfloat"),
}

# The bits of the fraction, and the greatest exponent.
_FLOATS = {DType.float16: (10, 15), DType.bfloat16: (7, 127), DType.float32: (23, 127), DType.float64: (52, 1023)}

Kind: TypeAlias = DType | str | tuple[DType | str, ...]


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


class Topk(NamedTuple):
    values: Tensor
    indices: Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _dtype_of(x: DType | Tensor) -> DType:
    return x.dtype if isinstance(x, Tensor) else x


def isdtype(dtype: DType, kind: Kind) -> bool:
    """Whether a type is this one, or of a kind such as "integral" or "real floating"."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return dtype is kind
    if kind not in _KINDS:
        raise _core.ValueError(f"isdtype: the kinds are {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return dtype.name.startswith(_KINDS[kind])


def finfo(type: DType | Tensor, /) -> FloatInfo:
    """The limits of a float type."""
    dtype = _dtype_of(type)
    if dtype not in _FLOATS:
        raise _core.ValueError(f"finfo: {dtype} is not a float type")
    fraction, exponent = _FLOATS[dtype]
    greatest = (2 - 2.0**-fraction) * 2.0**exponent
    return FloatInfo(8 * dtype.itemsize, 2.0**-fraction, greatest, -greatest, 2.0 ** (1 - exponent), dtype)


def iinfo(type: DType | Tensor, /) -> IntegerInfo:
    """The limits of an integer type."""
    dtype = _dtype_of(type)
    if not isdtype(dtype, "integral"):
        raise _core.ValueError(f"iinfo: {dtype} is not an integer type")
    bits = 8 * dtype.itemsize
    least = -(2 ** (bits - 1)) if isdtype(dtype, "signed integer") else 0
    return IntegerInfo(bits, least + 2**bits - 1, least, dtype)


def result_type(*arrays_and_dtypes: DType | Tensor | float) -> DType:
    """The type of the result when these meet."""
    return _core._result_type([_core.zeros((), x) if isinstance(x, DType) else x for x in arrays_and_dtypes])


def can_cast(from_: DType | Tensor, to: DType, /) -> bool:
    """Whether promotion leads from one type to the other without changing the kind of number."""
    return bool(_core._can_cast(_dtype_of(from_), to))


def topk(x: Tensor, k: int, axis: int = -1, largest: bool = True) -> Topk:
    """The k largest or smallest elements along an axis, in order, and their positions."""
    return Topk(*_core._topk(x, k, axis, largest))


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the positions of the elements that are not 0. It computes x at once."""
    return tuple(_core._nonzero(x))


def unique_all(x: Tensor, /) -> UniqueAll:
    """The distinct elements, sorted, with where each first occurs, which one each element is, and their counts."""
    return UniqueAll(*_core._unique(x))


def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The distinct elements, sorted, and how often each occurs."""
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The distinct elements, sorted, and which of them each element is."""
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


class __array_namespace_info__:
    """The standard's questions about what this namespace offers."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": _core._MAX_RANK}

    def default_device(self) -> str:
        return str(_core.zeros(()).device)

    def devices(self) -> list[str]:
        return list(_core._device_names())

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        return {"real floating": DType.float32, "integral": DType.int64, "indexing": DType.int64}

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, DType]:
        return {dtype.name: dtype for dtype in DType if kind is None or isdtype(dtype, kind)}
