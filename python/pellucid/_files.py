"""Saving trees of tensors."""

import os
from collections.abc import Iterator, Mapping

from pellucid import _core
from pellucid._core import Tensor


def _named_leaves(prefix: str, tree: object) -> Iterator[tuple[str, object]]:
    if isinstance(tree, _core._nn.NativeModule):
        tree = tree.state_dict()
    if isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _named_leaves(f"{prefix}{key}.", item)
    elif prefix:
        yield prefix[:-1], tree
    else:
        raise _core.TypeError(f"save: takes a dict, a list or a module, not a {type(tree).__name__}")


def save(path: str | os.PathLike[str], tree: object, metadata: Mapping[str, str] | None = None) -> None:
    """Writes tensors to one safetensors file, which is replaced atomically.

    Those in nested dicts, lists, tuples and modules get dotted names.
    """
    tensors: dict[str, Tensor] = {}
    for name, leaf in _named_leaves("", tree):
        if name in tensors:
            raise _core.ValueError(f"save: the name {name!r} occurs twice")
        tensors[name] = leaf if isinstance(leaf, Tensor) else _core.asarray(leaf)
    _core._save(path, tensors, dict(metadata or {}))
