"""PyTorch's symbolic sizes as formulas, which give ints for ints and run-time sizes for run-time sizes."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from pellucid import _core
from pellucid._core import Dim

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Formula = Callable[[Mapping[str, Any]], Any]

_INT32_MAX = 2**31 - 1
_FAR = 2**62


class Unsupported(Exception):
    """Says why a node is left to PyTorch."""


def _square_root(x: Any) -> Any:
    return math.sqrt(x) if isinstance(x, int | float) else _core.sqrt(x)


def _whole_power(base: Any, exponent: Any) -> Any:
    return math.prod([base] * exponent) if isinstance(exponent, int) and exponent >= 0 else base**exponent


# By the name of SymPy's class. Those with more than two operands fold from the left.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": _core._greater_size,
    "Min": _core._lesser_size,
    "Pow": _whole_power,
    "PowByNatural": _whole_power,
    "FloatPow": operator.pow,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "ToFloat": lambda x: x * 1.0,
    "OpaqueUnaryFn_sqrt": _square_root,
}


@functools.lru_cache(maxsize=4096, typed=True)
def _formula(expression: Any) -> Formula:
    if expression.is_Symbol:
        return operator.itemgetter(expression.name)
    if expression.is_Integer or expression.is_Float:
        number = int(expression) if expression.is_Integer else float(expression)
        return lambda _: number
    name = type(expression).__name__
    if name not in _FUNCTIONS or (name in ("Max", "Min") and not expression.is_integer):
        raise Unsupported(f"it depends on {expression}, which is no arithmetic on sizes")
    function, parts = _FUNCTIONS[name], [_formula(part) for part in expression.args]
    if len(parts) == 1:
        return lambda values: function(parts[0](values))
    return lambda values: functools.reduce(function, [part(values) for part in parts])


def formula(size: Any) -> Formula:
    """A function from the symbols' values, by name, to the value of a number or a symbolic one."""
    return _formula(size.node.expr) if isinstance(size, SYMBOLIC) else lambda _: size


def symbol_of(size: Any) -> str | None:
    """The name of a size that is one symbol."""
    return size.node.expr.name if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def symbolic_in(value: Any) -> Iterator[Any]:
    """The symbolic numbers among a node's values and their extents."""
    for leaf in tree_leaves(value):
        yield from (s for s in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]) if isinstance(s, SYMBOLIC))


def symbols_in(value: Any) -> set[str]:
    return {symbol.name for size in symbolic_in(value) for symbol in size.node.expr.free_symbols}


def dim_like(name: str, example: int, least: int = 0, greatest: int = _FAR) -> Dim:
    """An extent is held to 32 bits, which makes addresses cheaper, unless the first one needs more."""
    return Dim(name, min=least, max=min(greatest, _INT32_MAX if example <= _INT32_MAX else _FAR))


class Source(NamedTuple):
    """The input of a graph that gives a symbol its value: an integer or, with an axis, a tensor."""

    node: fx.Node
    axis: int | None
    dim: Dim
    example: int


def find_sources(graph: fx.Graph) -> dict[str, Source]:
    inputs = [(node, node.meta.get("val")) for node in graph.nodes if node.op == "placeholder"]
    places: list[tuple[Any, ...]] = [(node, None, value) for node, value in inputs if isinstance(value, torch.SymInt)]
    places += [(n, *axis) for n, value in inputs if isinstance(value, torch.Tensor) for axis in enumerate(value.shape)]
    extents = set().union(*(symbols_in(value) for _, value in inputs if isinstance(value, torch.Tensor)))
    sources: dict[str, Source] = {}
    for node, axis, size in places:
        name = symbol_of(size)
        if name is None or name in sources or size.node.hint is None:
            continue
        bounds = size.node.shape_env.var_to_range[size.node.expr]
        least, greatest = int(max(bounds.lower, -_FAR)), int(min(bounds.upper, _FAR))
        is_extent = name in extents and least >= 0
        dim = dim_like(name, size.node.hint, least, greatest) if is_extent else Dim(name, min=least, max=greatest)
        sources[name] = Source(node, axis, dim, size.node.hint)
    return sources
