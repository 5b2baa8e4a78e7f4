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
from pellucid._torch.rewrites import keep_channels_last
from pellucid._torch.sizes import find_sources

aten = torch.ops.aten

# Core operators, and a few others, that PyTorch can also write in simpler ones. Of a log-softmax in parts, the backward
# graph keeps two numbers a row and not a wide copy of the logits.
_ALSO_DECOMPOSED = """_log_softmax _batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional
    batch_norm_backward grid_sampler_2d linalg_vector_norm native_batch_norm upsample_bicubic2d
    upsample_bilinear2d upsample_trilinear3d"""


def _split(x: torch.Tensor, sizes: Sequence[Any], dim: int = 0) -> list[torch.Tensor]:
    ends = list(itertools.accumulate(sizes))
    return [aten.slice(x, dim, start, end) for start, end in zip([0, *ends], ends, strict=False)]


def _nll_loss_backward(
    seed: torch.Tensor, x: torch.Tensor, target: torch.Tensor, weight: Any, reduction: int, ignored: Any, total: Any
) -> torch.Tensor:
    """PyTorch's own scatters into zeros. This fuses with what follows, and reads nothing of `x`."""
    share, target = -(seed / total if reduction == 1 else seed), target.reshape(*x.shape[:-1], 1)
    share = share.reshape(target.shape) if share.ndim else share
    hit = (torch.arange(x.shape[-1], device=x.device) == target) & (target != ignored)
    return torch.where(hit, share if weight is None else share * weight, 0)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = dict(core_aten_decompositions().items()) | get_decompositions(operators(_ALSO_DECOMPOSED))
    # As slices, the parts are views that the backward graph can take again from the whole.
    table[aten.split_with_sizes.default] = _split
    table[aten.nll_loss_backward.default] = _nll_loss_backward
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
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    if forward.graph.find_nodes(op="call_function", target=aten.convolution.default):
        keep_channels_last(forward, backward, options["num_fwd_outputs"])
    return forward, backward
