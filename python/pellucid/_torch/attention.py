"""Attention as one operator with one gradient, whichever kernel PyTorch itself would have picked for the device."""

import functools
import types
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import fx

import pellucid as pel
from pellucid import _core
from pellucid._core import Tensor
from pellucid._torch.lowering import DTYPES, Call, lowers, pull_back, same, stride_order

Maybe: TypeAlias = torch.Tensor | None
Parts = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

_SPELLINGS = (
    F.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default,
)


def _scores(q: torch.Tensor, k: torch.Tensor, mask: Maybe, causal: bool, scale: float | None) -> torch.Tensor:
    scores = q @ _for_each_head(k, q).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    return scores


def _weights(q: torch.Tensor, k: torch.Tensor, mask: Maybe, causal: bool, scale: float | None) -> torch.Tensor:
    return torch.ops.aten._safe_softmax(_scores(q, k, mask, causal, scale), -1).to(q.dtype)


def _for_each_head(x: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    shared = min(x.ndim, q.ndim) > 2 and 1 < x.shape[-3] < q.shape[-3]
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if shared else x


def _empty_parts(q: Any, k: Any, v: Any, _mask: Any, _causal: Any, _scale: Any, order: list[int]) -> Parts:
    batch = torch.broadcast_shapes(*(_for_each_head(x, q).shape[:-2] for x in (q, k, v)))
    shape, wide = (*batch, q.shape[-2], v.shape[-1]), torch.promote_types(q.dtype, torch.float32)
    output = torch.empty_permuted(shape, order or list(range(len(shape))), dtype=q.dtype, device=q.device)
    return output, q.new_empty(shape[:-1], dtype=wide), q.new_empty(shape[:-1], dtype=wide)


@torch.library.custom_op("pellucid::attention", mutates_args=())
def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Maybe, causal: bool, scale: float | None, order: list[int]
) -> Parts:
    """The output and, for the gradient, each query's highest score and its sum of exp(score - that)."""
    output, peak, total = _empty_parts(q, k, v, mask, causal, scale, order)
    scores = _scores(q.to(peak.dtype), k.to(peak.dtype), mask, causal, scale)
    peak.copy_(F.pad(scores, (0, 1), value=-torch.inf).amax(-1))
    total.copy_((scores - peak.masked_fill(peak.isneginf(), 0)[..., None]).exp().sum(-1))
    return output.copy_(_weights(q, k, mask, causal, scale) @ _for_each_head(v, q)), peak, total


@torch.library.custom_op("pellucid::attention_backward", mutates_args=())
def _attention_backward(
    seed: torch.Tensor,
    inputs: list[torch.Tensor],
    parts: list[torch.Tensor],
    mask: Maybe,
    causal: bool,
    scale: float | None,
) -> list[torch.Tensor]:
    """The gradients of q, k and v, and of the mask if that is a fourth input."""
    q, k, v = inputs[:3]
    weights = _weights(q, k, mask, causal, scale)
    of_weights = seed @ _for_each_head(v, q).mT
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    scaled = of_scores * (q.shape[-1] ** -0.5 if scale is None else scale)

    def summed(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if x is not mask and _for_each_head(x, q) is not x:
            gradient = gradient.unflatten(-3, (x.shape[-3], -1)).sum(-3)
        return torch.empty_like(x).copy_(gradient.sum_to_size(x.shape))

    return list(map(summed, (scaled @ _for_each_head(k, q), scaled.mT @ q, weights.mT @ seed, of_scores), inputs))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Parts) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[4:6]


def _gradients(ctx: Any, seed: torch.Tensor, *_none: Any) -> tuple[Maybe, ...]:
    saved = list(ctx.saved_tensors)
    gradients = _attention_backward(seed, saved[: 3 + ctx.needs_input_grad[3]], saved[4:], saved[3], *ctx.settings)
    return *gradients, *[None] * (7 - len(gradients))


_attention.register_fake(_empty_parts)
_attention.register_autograd(_gradients, setup_context=_save)
_attention_backward.register_fake(lambda _seed, inputs, *_settings: [torch.empty_like(x) for x in inputs])


def _masking(call: Call, q: Tensor, k: Tensor, mask: Any, causal: bool) -> tuple[Any, bool]:
    """PyTorch puts fewer queries than keys first, and Pellucid last."""
    if causal and not same(q.shape[-2], k.shape[-2]):
        return pel.tril(pel.ones((q.shape[-2], k.shape[-2]), pel.bool, call.device)), False
    return mask, causal


@lowers("pellucid::attention")
def _lower(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: Any, _order: Any) -> Any:
    return _core._nn._attention_parts(q, k, v, *_masking(call, q, k, mask, causal), scale)


@lowers("pellucid::attention_backward")
def _lower_backward(
    call: Call, seed: Tensor, inputs: list[Tensor], parts: list[Tensor], mask: Any, causal: bool, scale: Any
) -> Any:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Any = mask) -> Tensor:
        return _core._nn._known_attention(parts, q, k, v, *_masking(call, q, k, bias, causal), scale)

    return pull_back(attend, inputs, seed)


def _whole(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Maybe = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    order: tuple[int, ...] = (),
) -> torch.Tensor:
    """`scaled_dot_product_attention`. The program may rely on the strides of its result, so `order` gives them."""
    q, k, v, mask, kind = query, key, value, attn_mask, query.device.type
    if torch.is_autocast_enabled(kind):
        low = torch.get_autocast_dtype(kind)
        q, k, v, mask = (x.to(low) if x is not None and x.dtype is torch.float32 else x for x in (q, k, v, mask))
    if dropout_p == 0:
        return _attention(q, k, v, mask, is_causal, scale, list(order))[0]
    _core._publish_fallback(
        "torch", "attention", "stored scores", "streaming over the keys", "dropout is applied to its weights"
    )
    result = F.dropout(_weights(q, k, mask, is_causal, scale), dropout_p) @ _for_each_head(v, q)
    return _empty_parts(q, k, v, mask, is_causal, scale, list(order))[0].copy_(result)


@functools.cache
def _multi_head_attention() -> Any:
    """PyTorch's function, which TorchDynamo does not look into, calling `_whole`."""
    own = F.multi_head_attention_forward
    # Tracing has a function mode on, to which this copy would hand the call, and which would call the original.
    names = own.__globals__ | {"scaled_dot_product_attention": _whole, "has_torch_function": lambda _: False}
    function = types.FunctionType(own.__code__, names, "_whole_multi_head_attention", own.__defaults__)
    function.__module__ = __name__
    return function


def keep_attention_whole(root: fx.GraphModule) -> None:
    for module in root.modules():
        changed = False
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            example = node.meta.get("example_value")
            if node.target is F.multi_head_attention_forward:
                node.target, changed = _multi_head_attention(), True
            elif node.target in _SPELLINGS and example.dtype in DTYPES and not example.is_nested:
                node.target, changed = _whole, True
                node.kwargs = {**node.kwargs, "order": tuple(stride_order(example))}
        if changed:
            module.recompile()
