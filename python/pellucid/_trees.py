"""Nested lists, tuples and dicts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pellucid._core import Tensor


def leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_tree(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tree(function, item) for item in tree]
        return getattr(tree, "_make", type(tree))(items)
    return function(tree)


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_tree(lambda leaf: next(remaining) if isinstance(leaf, Tensor) else leaf, tree)
