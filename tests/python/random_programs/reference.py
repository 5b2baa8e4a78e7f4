"""Runs a program with NumPy and PyTorch, as a correct device might: each op in float64, and rounded to its type."""

import enum
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pellucid as pel
import torch

from random_programs.meanings import LAYERS, MOVEMENTS, NUMPY, REAL, TORCH
from random_programs.program import FLOATS, INTEGERS, Program, draw_data, execute, numpy_type, variables_of

# The operands whose sign matters even if they are zero. Nothing says which zero a sum or a maximum gives.
READS_SIGNS = {
    **dict.fromkeys(["bitcast", "reciprocal", "rsqrt", "signbit", "pow"], slice(0, 1)),
    **dict.fromkeys(["copysign", "divide", "floor_divide"], slice(1, 2)),
    "atan2": slice(0, 2),
}
FIRST_POSITION = 2.0**40
# How NumPy and PyTorch say that a line has no meaning.
REFUSALS = (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError)


class Doubt(enum.IntEnum):
    NONE = 0
    CONVENTION = 1  # Layers and einsum promise nothing of infinities and NaN, so the oracle alone says what is right.
    OPEN = 2  # More than one answer is right.


@dataclass
class Value:
    array: np.ndarray
    shadow: torch.Tensor | None = None  # The same in float64, with its history.
    computed: bool = False
    doubt: Doubt = Doubt.NONE

    shape = property(lambda self: self.array.shape)
    dtype = property(lambda self: self.array.dtype.name)
    is_float = property(lambda self: self.dtype in FLOATS)

    @property
    def wide(self) -> np.ndarray:
        return self.array.astype(np.float64) if self.is_float else self.array

    def __getitem__(self, index: Any) -> "Value":
        return apply("get", self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        vars(self).update(vars(apply("put", self, index, value)))

    def __iadd__(self, other: Any) -> "Value":
        self[...] = apply("add", self, other)
        return self


def mapped(function: Callable[[Value], Any], tree: Any) -> Any:
    if isinstance(tree, list | tuple):
        return (
            [mapped(function, x) for x in tree] if isinstance(tree, list) else tuple(mapped(function, x) for x in tree)
        )
    return function(tree) if isinstance(tree, Value) else tree


def float_type(values: list[Value]) -> str:
    """The type of a float result."""
    floats = {each.dtype for each in values if each.is_float}
    if floats:
        return floats.pop() if len(floats) == 1 else "float64" if "float64" in floats else "float32"
    return "float64" if values and np.result_type(*(each.array for each in values)) == np.float64 else "float32"


def as_torch(value: Value) -> torch.Tensor:
    return torch.tensor(value.wide.copy()) if value.shadow is None else value.shadow


def compute(name: str, args: tuple[Any, ...], options: dict[str, Any], values: list[Value]) -> Any:
    dtype = float_type(values)
    if name == "bitcast":
        return args[0].array.view(numpy_type(args[1]))
    if name == "nextafter":
        return np.nextafter(args[0].array, args[1].array)
    if name == "stop_gradient":
        return args[0].array
    has_float = dtype == "float64" or any(isinstance(x, float) or getattr(x, "is_float", False) for x in args)
    promotes = name in REAL or (has_float and isinstance(getattr(np, name, None), np.ufunc))

    def widened(x: Value) -> np.ndarray:
        return x.array.astype("d" if dtype == "float64" else "f").astype("d") if promotes and not x.is_float else x.wide

    if name in LAYERS:
        return LAYERS[name](*mapped(lambda x: torch.tensor(widened(x).copy()), args), **options).numpy()
    return (NUMPY.get(name) or getattr(np, name))(*mapped(widened, args), **options)


def moved_shadows(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Has NumPy move the positions of the elements, and PyTorch fetch them."""
    parts = [torch.zeros(1, dtype=torch.float64)]

    def positions(x: Value) -> np.ndarray:
        if not x.is_float:
            return x.array
        first = sum(map(len, parts))
        parts.append(as_torch(x).reshape(-1))
        return np.asarray(FIRST_POSITION + first + np.arange(x.array.size).reshape(x.shape))

    def fetched(at: np.ndarray) -> torch.Tensor:
        at = np.where(np.isfinite(at) & (at > FIRST_POSITION), at - FIRST_POSITION, 0).astype(np.int64)
        return torch.cat(parts)[torch.tensor(at.copy())]

    moved = (NUMPY.get(name) or getattr(np, name))(*mapped(positions, args), **options)
    return [fetched(each) for each in moved] if isinstance(moved, list | tuple) else fetched(moved)


def shadows_of(name: str, args: tuple[Any, ...], options: dict[str, Any], result: Any) -> Any:
    if name in MOVEMENTS:
        return moved_shadows(name, args, options)
    if name == "topk":
        return [
            torch.take_along_dim(args[0].shadow, torch.tensor(result[1].copy()), args[2] % len(args[0].shape)),
            None,
        ]
    if isinstance(getattr(np, name, None), np.ufunc):
        args = tuple(Value(np.asarray(x, np.float64)) if isinstance(x, int | float) else x for x in args)
    return (TORCH.get(name) or getattr(torch, name))(*mapped(as_torch, args), **options)


def doubt_of(name: str, args: tuple[Any, ...], values: list[Value]) -> Doubt:
    doubts = [each.doubt for each in values]
    if (name in LAYERS or name == "einsum") and not all(np.isfinite(each.wide).all() for each in values):
        doubts.append(Doubt.CONVENTION)
    for x in args[READS_SIGNS.get(name, slice(0))]:
        if isinstance(x, Value) and x.is_float:
            shows_nan = name in ("bitcast", "signbit", "copysign") and np.isnan(x.wide).any()
            doubts.append(Doubt.OPEN if shows_nan or (x.computed and (x.wide == 0).any()) else Doubt.NONE)
    return max(doubts, default=Doubt.NONE)


def apply(name: str, *args: Any, **options: Any) -> Any:
    values: list[Value] = []
    mapped(values.append, args)
    result = compute(name, args, options, values)
    asked = options.get("dtype") or (args[1] if name == "astype" else None)
    computed = name not in MOVEMENTS or any(each.computed for each in values)
    doubt = doubt_of(name, args, values)

    def rounded(array: Any) -> Value:
        array = np.asarray(array)
        if array.dtype == np.float64:
            array = array.astype(numpy_type(asked or float_type(values)))
        return Value(array, None, computed, doubt)

    several = isinstance(result, list | tuple)
    results = [rounded(each) for each in (result if several else [result])]
    if results and results[0].is_float and any(x.shadow is not None for x in values) and not name.endswith("_like"):
        shadows = shadows_of(name, args, options, result)
        for value, shadow in zip(results, shadows if several else [shadows], strict=True):
            if shadow is not None:
                # With the rounded values, so that both libraries see the same ties.
                value.shadow = shadow.clone(memory_format=torch.contiguous_format)
                value.shadow.data.copy_(torch.tensor(value.wide.copy()))
    return results if several else results[0]


class Functions:
    """Stands for both `pellucid` and `pellucid.nn`."""

    def __getattr__(self, name: str) -> Any:
        return name if name in (*FLOATS, *INTEGERS, "bool") else functools.partial(apply, name)


def draw(kind: str, seed: int, *args: Any) -> Value:
    """No other library has our random numbers, so the interpreter's are the right ones."""
    return Value(getattr(pel.random, kind)(*args, state=pel.random.new_state(seed, "interp")).numpy(), computed=True)


def namespace(sizes: dict[str, int], call: int) -> dict[str, Any]:
    names = {"xp": Functions(), "nn": Functions(), "inf": np.inf, "nan": np.nan, "draw": draw, **sizes}
    return names | {"data": lambda *args: Value(draw_data(call, *args)), "settle": lambda x: None}


def run_lines(lines: tuple[str, ...] | list[str], names: dict[str, Any], differentiated: bool = False) -> None:
    """With `differentiated`, gradients are kept for the floats that the lines make."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        execute(lines, names)
    for value in [names[line.split()[0]] for line in lines if differentiated]:
        if isinstance(value, Value) and value.is_float:
            value.shadow = as_torch(value).requires_grad_()


def run(program: Program, call: int) -> dict[str, Value]:
    """Every tensor of the program as it is at the end, and the gradient by `x0` as `dx0`."""
    names = namespace(program.sizes_in(call), call)
    run_lines(program.inputs, names, "grad" in program.mode)
    leaves = {name: Value(**vars(names[name])) for name in program.float_inputs()}
    run_lines(program.body, names)
    values = {name: x for name, x in variables_of(names).items() if isinstance(x, Value)}
    loss = [values[name] for name in program.results][0]
    if "grad" in program.mode:
        found = torch.autograd.grad(loss.shadow, [x.shadow for x in leaves.values()], materialize_grads=True)
        # Where a slope is infinite or NaN, it is a matter of convention whether a factor of zero removes it.
        finite = all(np.isfinite(x.wide).all() for x in [*values.values(), *leaves.values()])
        finite = finite and all(each.isfinite().all() for each in found)
        doubt = max(loss.doubt, Doubt.NONE if finite else Doubt.CONVENTION)
        with np.errstate(over="ignore"):
            for (name, leaf), gradient in zip(leaves.items(), found, strict=True):
                values[f"d{name}"] = Value(gradient.numpy().astype(leaf.array.dtype), doubt=doubt)
    return values
