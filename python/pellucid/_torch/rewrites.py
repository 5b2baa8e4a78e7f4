"""Changes to a graph of ATen operators that spare memory traffic and keep every bit."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from pellucid._torch.lowering import VIEWS, stride_order

aten = torch.ops.aten


def _call(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*fx.node.map_arg(args, lambda each: each.meta["val"]), **kwargs)
    return node


def _has_shape(x: Any, shape: Any) -> bool:
    value = x.meta.get("val") if isinstance(x, fx.Node) else None
    return isinstance(value, torch.Tensor) and statically_known_true(sym_eq(tuple(value.shape), tuple(shape)))


def _commutes(source: fx.Node, dim: int, index: fx.Node) -> bool:
    """Whether it converts a tensor, or subtracts a number from each row, and `index` picks one element of each."""
    if source.target not in (aten.sub.Tensor, aten._to_copy.default) or source.kwargs.keys() - {"dtype"}:
        return False
    shape = source.meta["val"].shape
    rows = [1 if axis == dim % len(shape) else extent for axis, extent in enumerate(shape)]
    return _has_shape(source.args[0], shape) and all(_has_shape(x, rows) for x in (index, *source.args[1:]))


def gather_first(graph: fx.Graph) -> None:
    """A loss then picks each target's logit, and no log-probability of another class is stored."""
    for node in graph.find_nodes(op="call_function", target=aten.gather.default):
        source, dim, index = node.args[:3]
        while node.meta["val"].ndim > 0 and _commutes(source, dim, index):
            with graph.inserting_before(node):
                picked = _call(graph, aten.gather.default, source.args[0], dim, index)
                result = _call(graph, source.target, picked, *source.args[1:], **source.kwargs)
            node.replace_all_uses_with(result)
            node, source = picked, source.args[0]


def _images(graph: fx.Graph) -> set[fx.Node]:
    """The results of convolutions and what is computed from them, which Pellucid holds with their channels last."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        follows = node.target is aten.convolution.default or not found.isdisjoint(node.all_input_nodes)
        if follows and node.target not in VIEWS and getattr(node.meta.get("val"), "ndim", 4) == 4:
            found.add(node)
    return found


def keep_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, visible: int) -> None:
    """What only the backward graph reads need not have the strides of eager. The clones cost nothing in a segment."""
    output, images = forward.graph.output_node(), _images(forward.graph)
    results = list(output.args[0])
    inputs = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    for position, node in enumerate(results):
        if node not in images or node in results[:visible] or node.name not in inputs:
            continue
        if not isinstance(node.meta["val"], torch.Tensor) or stride_order(node.meta["val"]):
            continue
        with forward.graph.inserting_before(output):
            results[position] = _call(forward.graph, aten.clone.default, node, memory_format=torch.channels_last)
        kept = inputs[node.name]
        kept.meta = kept.meta | {"val": results[position].meta["val"]}
        with backward.graph.inserting_before(start):
            restored = _call(backward.graph, aten.clone.default, kept, memory_format=torch.contiguous_format)
        kept.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()
