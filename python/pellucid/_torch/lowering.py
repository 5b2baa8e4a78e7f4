"""The table from ATen operators to Pellucid's, and the walk that applies it."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

import pellucid as pel
from pellucid._core import DType, Tensor
from pellucid._torch.sizes import SYMBOLIC, Unsupported, formula

DTYPES = {getattr(torch, dtype.name): dtype for dtype in DType}

# Each takes a Call and then the operator's own arguments. It raises Unsupported for those that it cannot handle.
LOWERINGS: dict[Any, Callable[..., Any]] = {}
# The operators that PyTorch runs without touching memory, so that either side may repeat them.
VIEWS: set[Any] = set()

Function = TypeVar("Function", bound=Callable[..., Any])


def operators(names: str) -> list[Any]:
    """The overloads of "add.Tensor relu prims::iota". Those that this version of PyTorch lacks are left out."""
    found = []
    for name in names.split():
        space, _, name = name.rpartition("::")
        packet, _, overload = name.partition(".")
        overloads = getattr(getattr(torch.ops, space or "aten"), packet, None)
        found.append(getattr(overloads, overload or "default", None))
    return [overload for overload in found if overload is not None]


# These may name axis 0 of a tensor that has none.
_ALONG_AN_AXIS = set(
    operators("""_softmax _softmax_backward_data gather index_select sort
        sort.stable topk scatter.src scatter.value scatter_add scatter_reduce.two""")
)


def lowers(names: str, *, view: bool = False) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(operators(names), function))
        VIEWS.update(operators(names) if view else ())
        return function

    return register


def typical(size: Any) -> int:
    """The value that one of PyTorch's sizes had when the graph was traced."""
    return (size.node.hint or 0) if isinstance(size, SYMBOLIC) else size


def stride_order(example: torch.Tensor) -> list[int]:
    """The axes from the greatest stride to the least. Empty if that is their own order."""
    strides = [typical(stride) for stride in example.stride()]
    moving = [stride for stride, extent in zip(strides, example.shape, strict=True) if typical(extent) != 1]
    if moving == sorted(moving, reverse=True):
        return []
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call."""
    return (a == b) is True


def cast(x: Any, dtype: DType) -> Any:
    """A number stays one, since it takes the type of what it meets."""
    return x.astype(dtype) if isinstance(x, Tensor) and x.dtype is not dtype else x


def wide(x: Any) -> Any:
    return cast(x, pel.float32) if isinstance(x, Tensor) and x.dtype in (pel.float16, pel.bfloat16) else x


def pull_back(function: Callable[..., Tensor], inputs: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    """The gradients of the inputs, when that of the function's result is `seed`."""
    ending = pel.custom_gradient(pel.sum, lambda results, _output, _seed: cast(seed, results[0].dtype))
    return list(pel.grad(lambda given: ending(function(*given)))(list(inputs)))


class Scope:
    """What the nodes of one capture share."""

    def __init__(self, device: str, symbols: Mapping[str, Any], seed: Any) -> None:
        self.device, self.symbols, self._seed = device, symbols, seed

    def shape_of(self, example: torch.Tensor) -> tuple[Any, ...]:
        return tuple(formula(extent)(self.symbols) for extent in example.shape)

    def zeros_like(self, example: torch.Tensor) -> Tensor:
        return pel.zeros(self.shape_of(example), DTYPES[example.dtype], self.device)

    @functools.cached_property
    def random_state(self) -> Tensor:
        return pel.stack([pel.full((), word, pel.uint64, self.device) for word in (self._seed, 0)])


class Call:
    """One node, with the shape and the type that PyTorch gives its first result."""

    def __init__(self, node: fx.Node, scope: Scope) -> None:
        value = node.meta["val"]
        first = next(each for each in value if each is not None) if isinstance(value, tuple | list) else value
        self.node, self.scope, self.device = node, scope, scope.device
        self.shape, self.dtype = scope.shape_of(first), DTYPES[first.dtype]

    def uses(self, result: int) -> bool:
        return any(user.target is operator.getitem and user.args[1] == result for user in self.node.users)

    def full(self, value: Any) -> Tensor:
        return pel.full(self.shape, value, self.dtype, self.device)

    def positions(self, shape: Sequence[Any], axis: int) -> Tensor:
        """0, 1, 2, ... along one axis of a shape, with extent 1 along the others."""
        line = pel.arange(shape[axis], device=self.device)
        return line.reshape([extent if i == axis % len(shape) else 1 for i, extent in enumerate(shape)])


def _as_promised(result: Any, example: Any, scope: Scope) -> Any:
    """The result with the example's type, and with the same formulas for its extents."""
    if isinstance(example, tuple | list):
        return [_as_promised(*pair, scope) for pair in zip(result, example, strict=True)]
    if result is None or example is None:
        return None
    shape = scope.shape_of(example)
    if any(same(extent, 0) for extent in shape):
        return scope.zeros_like(example)
    own = result.shape
    if len(own) != len(shape) or any((a == b) is False for a, b in zip(own, shape, strict=True)):
        raise Unsupported(f"Pellucid's result has the shape {own}, and PyTorch's {shape}")
    return cast(result if all(map(same, own, shape)) else result.reshape(shape), DTYPES[example.dtype])


def _apply(call: Call, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function = LOWERINGS[call.node.target]
    if call.node.target not in _ALONG_AN_AXIS:
        return function(call, *args, **kwargs)
    result = function(call, *(x[None] if isinstance(x, Tensor) and x.ndim == 0 else x for x in args), **kwargs)
    return tree_map_only(Tensor, lambda y: y.reshape(()), result) if not call.shape else result


def lower(nodes: Sequence[fx.Node], values: dict[fx.Node, Any], scope: Scope) -> dict[fx.Node, str]:
    """Adds each node's value to `values`. Gives the nodes that it refuses, with the reasons, and zeros for values."""

    def value_of(node: fx.Node) -> Any:
        return values[node] if node in values else formula(node.meta["val"])(scope.symbols)

    refused = {}
    for node in nodes:
        example = node.meta["val"]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
        if node.target is operator.getitem:
            values[node] = args[0][args[1]]
            continue
        try:
            values[node] = _as_promised(_apply(Call(node, scope), args, kwargs), example, scope)
        except (Unsupported, pel.ValueError, pel.TypeError, pel.IndexError) as error:
            refused[node] = str(error)
            values[node] = tree_map_only(torch.Tensor, scope.zeros_like, example)
    return refused
