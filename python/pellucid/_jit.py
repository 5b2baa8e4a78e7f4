"""When tensors are computed, and under which policy."""

import contextlib
import functools
import gc
import itertools
import numbers
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from pellucid import _core
from pellucid._core import Dim, DType, Tensor
from pellucid._trees import leaves

Argument = int | str
Dynamic = Mapping[Argument, Mapping[int, Dim] | Dim]
Width = Literal["wide", "narrow"]

_MAX_STATIC_VALUES = 4096


def eval(*tensors: object) -> None:
    """Computes tensors together, also inside lists, tuples and dicts, and waits for them."""
    _core._eval([leaf for leaf in leaves(tensors) if isinstance(leaf, Tensor)])


@contextlib.contextmanager
def numerics(
    *,
    tf32: bool | None = None,
    fp16_accumulate: Width | None = None,
    bf16_accumulate: Width | None = None,
    flush_denormals: bool | None = None,
    deterministic: bool | None = None,
) -> Iterator[None]:
    """Sets what the tensors that this thread builds may trade for speed. What is left out stays as it is."""
    narrow = {None: None, "wide": False, "narrow": True}
    if fp16_accumulate not in narrow or bf16_accumulate not in narrow:
        raise _core.ValueError("numerics: an accumulation is 'wide' or 'narrow'")
    given = (tf32, narrow[fp16_accumulate], narrow[bf16_accumulate], flush_denormals, deterministic)
    policy = (old if new is None else new for old, new in zip(_core._current_numerics(), given, strict=True))
    with contextlib.closing(_core._NumericsScope(*policy)):
        yield


def _positions_of(function: Callable[..., Any], named: Iterable[Argument]) -> dict[str, int]:
    """A number for each parameter's name. One that can only be given by keyword gets a number that no position has."""
    import inspect

    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        return {}
    positions = {p.name: i for i, p in enumerate(parameters) if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)}
    keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    kinds = {p.kind for p in parameters}
    if inspect.Parameter.VAR_KEYWORD in kinds:
        keywords += [name for name in named if isinstance(name, str) and name not in positions]
    for argument in named:
        if isinstance(argument, str):
            known = argument in positions or argument in keywords
        else:
            known = argument >= 0 and (argument < len(positions) or inspect.Parameter.VAR_POSITIONAL in kinds)
        if not known:
            raise _core.ValueError(f"jit: the function has no argument {argument!r}")
    return positions | {name: -2 - i for i, name in enumerate(keywords)}


def _name_integers(error: Exception, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> None:
    """Adds to a message which argument each run-time integer in it comes from, since a graph only numbers them."""
    mentioned = set(re.findall(r"\b_n\d+\b", str(error)))
    names = {position: name for name, position in _positions_of(function, []).items()}
    for argument, value in [*((names.get(i, i), value) for i, value in enumerate(args)), *kwargs.items()]:
        for leaf in leaves(value):
            if isinstance(leaf, _core.Size) and str(leaf) in mentioned:
                advice = f"static=[{argument!r}] makes it a constant"
                error.args = (f"{error}\n{leaf} is a run-time integer from the argument {argument!r}: {advice}",)


class Jitted(_core._Function):
    """A function that is captured once for each signature, and then replayed. See `jit`."""

    def __init__(self, function: Callable[..., Any], dynamic: Dynamic, static: Iterable[Argument]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._name = getattr(function, "__name__", type(function).__name__)
        static = [static] if isinstance(static, int | str) else list(static)
        positions = _positions_of(function, [*dynamic, *static]) if dynamic or static else {}

        def position(argument: Argument) -> int:
            return positions[argument] if isinstance(argument, str) else argument

        dims = [
            (position(argument), axis, dim)
            for argument, axes in dynamic.items()
            for axis, dim in (axes.items() if isinstance(axes, Mapping) else [(None, axes)])
        ]
        for _, axis, dim in dims:
            if not isinstance(dim, Dim) or not isinstance(axis, numbers.Integral | None):
                given = dim if axis is None else {axis: dim}
                raise _core.TypeError(f"jit: dynamic takes {{axis: Dim(...)}} or a Dim for an argument, not {given!r}")
        super().__init__(self._name, dims, [position(argument) for argument in static], positions)
        self._keys = itertools.count()
        self._value_keys: dict[object, int] = {}
        self._object_keys: dict[int, tuple[weakref.ref[Any], int]] = {}

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _JittedMethod(self, instance)

    def __repr__(self) -> str:
        return f"<jitted {self._name}>"

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Captures and compiles for arguments like these, and runs nothing."""
        self._compile_for(self, args, kwargs)

    def _bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """The graph and the inputs of a call, for the tools that explain and verify it."""
        return self._bind_to(self, args, kwargs)

    def _static_key(self, value: object) -> int:
        """A number that is the same for equal static arguments."""
        if isinstance(value, Tensor) or type(value).__eq__ is object.__eq__:
            with contextlib.suppress(TypeError):
                return self._object_key(value)
        # Floats go by their text, since NaN is not equal to itself, and 0.0 is equal to -0.0.
        name = (type(value), repr(value) if isinstance(value, float) else value)
        if len(self._value_keys) > _MAX_STATIC_VALUES:
            self._value_keys.clear()
        try:
            return self._value_keys.setdefault(name, next(self._keys))
        except TypeError:
            raise _core.TypeError(
                f"{self._name}: a {type(value).__name__} is neither a tensor, a number, a list, a tuple nor a dict, "
                "so it is static, and must be hashable"
            ) from None

    def _object_key(self, value: object) -> int:
        """The key of an object that is only equal to itself. It does not keep the object alive."""
        keys, address = self._object_keys, id(value)
        if address not in keys:
            keys.setdefault(address, (weakref.ref(value, lambda _: keys.pop(address, None)), next(self._keys)))
        return keys[address][1]

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], containers: list[Any]) -> tuple[Any, ...]:
        """The result, and then a (container, key, value) for each item that the function set in its arguments."""

        def items_of(container: Any) -> dict[Any, Any]:
            return dict(container if isinstance(container, dict) else enumerate(container))

        before = [items_of(container) for container in containers]
        try:
            result = self.__wrapped__(*args, **kwargs)
        except _core.Error as error:
            _name_integers(error, self.__wrapped__, args, kwargs)
            raise
        # Garbage that still held one of its tensors would look like a tensor that the function kept.
        gc.collect(1)
        changes = []
        for i, (container, old) in enumerate(zip(containers, before, strict=True)):
            new = items_of(container)
            if old.keys() - new.keys() or (isinstance(container, list) and len(new) != len(old)):
                raise _core.ValueError(f"{self._name}: a jitted function may not resize a list or remove from a dict")
            changes += [(i, key, value) for key, value in new.items() if key not in old or old[key] is not value]
        return (result, *changes)

    def _constant_result(self, value: object) -> object:
        if value is None or isinstance(value, numbers.Number | str | bytes | DType):
            return value
        raise _core.TypeError(
            f"{self._name}: a jitted function returns tensors, numbers and strings, in lists, tuples and dicts, "
            f"not a {type(value).__name__}"
        )


class _JittedMethod:
    """A jitted function with its first argument given."""

    def __init__(self, function: Jitted, instance: object) -> None:
        self._function = function
        self._instance = instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        self._function.compile(self._instance, *args, **kwargs)

    def _bind(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function._bind(self._instance, *args, **kwargs)


def jit(
    function: Callable[..., Any] | None = None, *, dynamic: Dynamic | None = None, static: Iterable[Argument] = ()
) -> Any:
    """Captures a function once for each signature, and replays it. Also a decorator, with or without arguments.

    Tensors, floats and ints are run-time inputs, also inside lists, tuples and dicts. Everything else is static, as are
    the arguments that `static` names by position or by name: each value has a capture of its own.

    `dynamic={argument: {axis: Dim("seq", max=512)}}` lets an axis change without recompiling, and
    `dynamic={argument: Dim("position", max=511)}` names and bounds an int.

    Each call sees the current values of the tensors that the function captured, and repeats its writes to them and to
    its arguments. A function that keeps a tensor which it made, as `total = total + x` does with a global, is captured
    at every call: write `total += x`. Nothing else that the function does is repeated.
    """
    if function is None:
        return functools.partial(jit, dynamic=dynamic, static=static)
    return Jitted(function, dynamic or {}, static)
