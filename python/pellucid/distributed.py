"""Tensors on several devices, and collectives across the processes that mpirun or srun started."""

from collections.abc import Mapping
from typing import Any

from pellucid import _core
from pellucid._core import Tensor, _distributed
from pellucid._core._distributed import (
    Sharding,
    all_gather,
    barrier,
    broadcast,
    local_device,
    local_rank,
    pieces,
    place_like,
    rank,
    reduce_scatter,
    replicate,
    shard,
    sharding_of,
    world_size,
)
from pellucid._module import native_module
from pellucid._trees import leaves, tensors_in, with_tensors

__all__ = [
    "Sharding",
    "all_gather",
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast",
    "broadcast_state",
    "local_device",
    "local_rank",
    "pieces",
    "place_like",
    "rank",
    "reduce_scatter",
    "replicate",
    "shard",
    "sharding_of",
    "world_size",
]


def all_reduce(x: Any, op: str = "sum", *, bucket_bytes: int = _distributed.BUCKET_BYTES) -> Any:
    """The "sum", "mean", "max" or "min" over all processes of a tensor, or of each in nested lists, tuples and dicts.

    Neighbouring tensors share a collective until it has `bucket_bytes`. All processes list them in the same order.
    """
    for leaf in leaves(x):
        if not isinstance(leaf, Tensor):
            raise _core.TypeError(f"all_reduce: takes tensors, not a {type(leaf).__name__}. Convert it with asarray.")
    return with_tensors(x, _distributed.all_reduce(tensors_in(x), op, bucket_bytes))


def average_gradients(
    model: Any, grads: Mapping[str, Tensor], *, bucket_bytes: int = _distributed.BUCKET_BYTES
) -> dict[str, Tensor]:
    """The mean of each gradient over all processes. Inside `jit`, buckets travel while the backward pass goes on."""
    return _distributed.average_gradients(native_module("average_gradients", model), dict(grads), bucket_bytes)


def broadcast_state(model: Any, root: int = 0) -> None:
    """Gives the model the root's parameters and buffers."""
    _distributed.broadcast_state(native_module("broadcast_state", model), root)
