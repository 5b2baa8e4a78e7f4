"""Reverse-mode gradients of functions over trees of tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pellucid import _core
from pellucid._core import DType, Tensor, _training
from pellucid._module import native_module
from pellucid._trees import map_tree, tensors_in, with_tensors

Function = Callable[..., Any]


def _as_input(leaf: object) -> Tensor | None:
    if isinstance(leaf, _core._nn.NativeModule):
        raise _core.TypeError("grad: an argument is a module. Use nn.value_and_grad(model, function).")
    return leaf if leaf is None or isinstance(leaf, Tensor) else _core.asarray(leaf)


def _results_of(result: Any, has_aux: bool) -> list[Tensor]:
    """The tensors of a differentiated function's result, of which the first is the loss."""
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor)):
        raise _core.TypeError("grad: with has_aux, the function must return a tensor and one other value")
    if not has_aux and not isinstance(result, Tensor):
        raise _core.TypeError(f"grad: the function must return a tensor, not a {type(result).__name__}")
    return tensors_in(result)


def _differentiate(
    function: Function, argnums: int | Sequence[int], has_aux: bool, values: bool, args: Any, kwargs: Any
) -> tuple[Any, Any]:
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= i < len(args) for i in positions) or len({i % len(args) for i in positions}) < len(
        positions
    ):
        raise _core.ValueError(
            f"grad: argnums={argnums} does not name distinct ones of {len(args)} positional arguments"
        )
    inputs = tuple(map_tree(_as_input, args[i]) for i in positions)
    result = None

    def flat(tensors: list[Tensor]) -> list[Tensor]:
        nonlocal result
        given = list(args)
        for position, tree in zip(positions, with_tensors(inputs, tensors), strict=True):
            given[position] = tree
        result = function(*given, **kwargs)
        return _results_of(result, has_aux)

    results, gradients = _training.differentiate(flat, tensors_in(inputs), values)
    trees = with_tensors(inputs, gradients)
    return with_tensors(result, results) if values else None, trees[0] if isinstance(argnums, int) else trees


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function returns (the function's result, the gradients)."""

    @functools.wraps(function, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        return _differentiate(function, argnums, has_aux, True, args, kwargs)

    return transformed


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of `function`, which returns a float without axes.

    `argnums` names the arguments to differentiate, each a tensor or a tree of lists, tuples and dicts. The gradients
    have the same structure. With `has_aux`, the function returns (loss, other), and the new one (gradients, other).
    """

    @functools.wraps(function, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        result, gradients = _differentiate(function, argnums, has_aux, has_aux, args, kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return transformed


def module_value_and_grad(model: Any, function: Function, has_aux: bool = False) -> Function:
    """A function that returns (the result of `function`, its gradients by the names of the model's parameters).

    With `has_aux`, `function` returns (loss, other).
    """

    @functools.wraps(function, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        result = None

        def flat() -> list[Tensor]:
            nonlocal result
            result = function(*args, **kwargs)
            return _results_of(result, has_aux)

        results, gradients = _training.module_gradients(native_module("value_and_grad", model), flat)
        return with_tensors(result, results), gradients

    return transformed


def stop_gradient(tree: Any) -> Any:
    """The same values, as constants to every gradient."""
    return with_tensors(tree, [_training.stop_gradient(tensor) for tensor in tensors_in(tree)])


def custom_gradient(function: Function, rule: Function) -> Function:
    """`function`, which maps tensors to one tensor, with `rule(inputs, output, seed)` as its gradient.

    `seed` is the gradient of the output. The rule returns a gradient for each input, or None for zero. Tensors that
    the function captured get none through it.
    """

    def flat_rule(inputs: list[Tensor], output: Tensor, seed: Tensor) -> list[Tensor]:
        given = rule(tuple(inputs), output, seed)
        given = list(given) if isinstance(given, tuple | list) else [given]
        if len(given) != len(inputs):
            raise _core.ValueError(f"custom_gradient: the rule gave {len(given)} gradients for {len(inputs)} inputs")
        return [_core.zeros_like(x) if g is None else _core.asarray(g) for x, g in zip(inputs, given, strict=True)]

    def flat(inputs: list[Tensor]) -> Tensor:
        output = function(*inputs)
        if not isinstance(output, Tensor):
            raise _core.TypeError(f"custom_gradient: the function gave a {type(output).__name__}, not one tensor")
        return output

    @functools.wraps(function, updated=())
    def transformed(*args: Tensor) -> Tensor:
        return _training.custom_gradient(flat, flat_rule, [_as_input(x) for x in args])

    return transformed


def checkpoint(function: Function) -> Function:
    """`function`, except that a gradient keeps only its arguments and computes the rest again, once for each result.

    It may be a module. Tensors that it captured get their gradients as usual, and dropout drops the same elements.
    """

    @functools.wraps(function, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        result = None

        def flat(tensors: list[Tensor]) -> list[Tensor]:
            nonlocal result
            given, named = with_tensors((args, kwargs), tensors)
            result = function(*given, **named)
            return tensors_in(result)

        tensors = _training.checkpoint(flat, tensors_in((args, kwargs)))
        return with_tensors(result, tensors)

    return transformed


@contextlib.contextmanager
def autocast(dtype: DType | None) -> Iterator[None]:
    """Has this thread's products, convolutions and attention round float32 operands to bfloat16 or float16.

    Their gradients return in float32, and so do the losses. None turns it off.
    """
    with contextlib.closing(_training.Autocast(dtype)):
        yield
