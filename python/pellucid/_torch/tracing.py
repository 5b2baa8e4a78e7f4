"""What AOTAutograd is told: which operators to break up, and what to keep for the backward graph."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition

from pellucid._torch.lowering import LOWERINGS, operators
from pellucid._torch.partition import reason_to_refuse
from pellucid._torch.sizes import find_sources

aten = torch.ops.aten

# Core operators, and a few others, that PyTorch can also write in simpler ones.
_ALSO_DECOMPOSED = """_batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    batch_norm_backward grid_sampler_2d linalg_vector_norm native_batch_norm upsample_bicubic2d
    upsample_bilinear2d upsample_trilinear3d"""


def _split(x: torch.Tensor, sizes: Sequence[Any], dim: int = 0) -> list[torch.Tensor]:
    ends = list(itertools.accumulate(sizes))
    return [aten.slice(x, dim, start, end) for start, end in zip([0, *ends], ends, strict=False)]


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = dict(core_aten_decompositions().items()) | get_decompositions(operators(_ALSO_DECOMPOSED))
    # As slices, the parts are views that the backward graph can take again from the whole.
    table[aten.split_with_sizes.default] = _split
    kept = LOWERINGS.keys() - {aten._unsafe_view.default, aten.detach.default}
    # This decomposition gives another second result than the one that the operator's own gradient takes.
    kept |= {aten._scaled_dot_product_flash_attention_for_cpu.default}
    return {operator: function for operator, function in table.items() if operator not in kept}


def split_forward_from_backward(joint: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    # The gradient of max pooling finds the maxima again, so their positions need be neither computed nor kept.
    sources = find_sources(joint.graph)
    for node in joint.graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices_backward.default):
        if reason_to_refuse(node, sources) is None:
            node.args = (*node.args[:-1], None)
    # A view that is kept would arrive with gaps between its elements, and be copied.
    with config.patch(recompute_views=True):
        return min_cut_rematerialization_partition(joint, inputs, **options)
