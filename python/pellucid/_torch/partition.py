"""Cuts a graph of ATen operators into segments for Pellucid, and an outer graph that calls them and runs the rest."""

import dataclasses
import enum
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from pellucid import _core
from pellucid._torch.lowering import DTYPES, LOWERINGS, VIEWS, operators
from pellucid._torch.segment import Refused, Segment
from pellucid._torch.sizes import SYMBOLIC, Source, Unsupported, find_sources, formula, symbolic_in, symbols_in

Sources = Mapping[str, Source]

# Tracing has checked what these assert.
_SETTLED = operators("_assert_tensor_metadata")


class _Kind(enum.Enum):
    OURS = enum.auto()
    VIEW = enum.auto()  # Repeated on each side that needs it.
    SIZE = enum.auto()  # A formula over the graph's inputs, which each side works out for itself.
    TORCH = enum.auto()


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def _problem_with_sizes(value: Any, sources: Sources) -> str | None:
    if not symbols_in(value) <= sources.keys():
        return "a size depends on data"
    try:
        for size in symbolic_in(value):
            formula(size)
    except Unsupported as error:
        return str(error)
    return None


def reason_to_refuse(node: fx.Node, sources: Sources) -> str | None:
    """Why Pellucid cannot take a node, as far as its operator and its types tell."""
    if node.target not in LOWERINGS:
        return "Pellucid has no mapping for it"
    results = _tensors(node)
    if not results or any("val" not in each.meta for each in node.all_input_nodes):
        return "PyTorch does not say what its operands and results are"
    for x in results + [x for each in node.all_input_nodes for x in _tensors(each)]:
        if x.dtype not in DTYPES or x.layout is not torch.strided or x.device.type not in ("cpu", "cuda"):
            return f"Pellucid has no {x.layout} tensors of {x.dtype} on {x.device.type}"
        if x.device != results[0].device and not (x.ndim == 0 and x.device.type == "cpu"):
            return "it moves data between devices"
    return _problem_with_sizes([each.meta["val"] for each in (node, *node.all_input_nodes)], sources)


@dataclasses.dataclass
class _Run:
    """Nodes for one segment."""

    device: torch.device
    nodes: list[fx.Node] = dataclasses.field(default_factory=list)


class _Partition:
    def __init__(self, module: fx.GraphModule, sources: Sources, refused: Mapping[fx.Node, str]) -> None:
        self._module, self._sources = module, sources
        self.reasons = dict(refused)
        self._kinds: dict[fx.Node, _Kind] = {}
        for node in module.graph.nodes:
            if node.target not in _SETTLED:
                self._kinds[node] = self._classify(node)
        self._places = {node: place for place, node in enumerate(self._kinds)}
        self._graph = fx.Graph()
        self._outer: dict[fx.Node, fx.Node] = {}

    def _classify(self, node: fx.Node) -> _Kind:
        value = node.meta.get("val")
        if node.op != "call_function" or node in self.reasons:
            return _Kind.TORCH
        if isinstance(value, (*SYMBOLIC, int, float)) and _problem_with_sizes(value, self._sources) is None:
            return _Kind.SIZE
        if node.target is operator.getitem:
            return _Kind.OURS if self._kinds[node.args[0]] is _Kind.OURS else _Kind.TORCH
        reason = reason_to_refuse(node, self._sources)
        if reason is None:
            return _Kind.VIEW if node.target in VIEWS else _Kind.OURS
        if any(_tensors(each) for each in (node, *node.all_input_nodes)):
            self.reasons[node] = reason
        return _Kind.TORCH

    def _base(self, node: fx.Node) -> fx.Node:
        while self._kinds[node] is _Kind.VIEW:
            node = node.args[0]
        return node

    def _steps(self) -> list[_Run | fx.Node]:
        """A segment grows until PyTorch needs one of its results."""
        steps: list[_Run | fx.Node] = []
        run: _Run | None = None
        waiting: set[fx.Node] = set()
        for node, kind in self._kinds.items():
            if kind is _Kind.OURS:
                device = next((x.device for x in _tensors(node)), None) or _tensors(node.args[0])[0].device
                if run is None or run.device != device:
                    steps.append(run := _Run(device))
                    waiting = set()
                run.nodes.append(node)
                waiting.add(node)
            elif kind is _Kind.TORCH:
                if node.op == "output" or any(self._base(each) in waiting for each in node.all_input_nodes):
                    run, waiting = None, set()
                steps.insert(len(steps) - (run is not None), node)
        return steps

    def _is_needed_outside(self, node: fx.Node, members: set[fx.Node]) -> bool:
        users = [(user, self._kinds.get(user, _Kind.SIZE)) for user in node.users if user not in members]
        return any(
            self._is_needed_outside(user, members) if kind is _Kind.VIEW else kind is not _Kind.SIZE
            for user, kind in users
        )

    def _symbol(self, name: str) -> fx.Node:
        node, axis, *_ = self._sources[name]
        given = self._outer[node]
        return given if axis is None else self._graph.call_method("size", (given, axis))

    def _in_outer_graph(self, node: fx.Node) -> fx.Node:
        if node not in self._outer and self._kinds[node] is _Kind.SIZE:
            names, size = sorted(symbols_in(node.meta["val"])), formula(node.meta["val"])

            def size_formula(*values: int) -> Any:
                return size(dict(zip(names, values, strict=True)))

            self._outer[node] = self._graph.call_function(size_formula, tuple(map(self._symbol, names)))
        elif node not in self._outer:
            self._outer[node] = self._graph.node_copy(node, self._in_outer_graph)
        return self._outer[node]

    def _add_segment(self, run: _Run) -> None:
        members = set(run.nodes)
        outputs = [node for node in run.nodes if self._is_needed_outside(node, members) and _tensors(node)]
        inputs = set()
        for each in [each for node in run.nodes for each in node.all_input_nodes]:
            while self._kinds[each] is _Kind.VIEW:
                members.add(each)
                each = each.args[0]
            if each not in members and _tensors(each):
                inputs.add(each)
        ordered_nodes, ordered_inputs = (sorted(nodes, key=self._places.__getitem__) for nodes in (members, inputs))
        segment = Segment(ordered_nodes, ordered_inputs, outputs, run.device, self._sources)
        arguments = (*map(self._in_outer_graph, ordered_inputs), *map(self._symbol, segment.symbols))
        results = self._graph.call_function(segment, arguments)
        for position, node in enumerate(outputs):
            self._outer[node] = self._graph.call_function(operator.getitem, (results, position))

    def build(self) -> fx.GraphModule:
        for step in self._steps():
            self._add_segment(step) if isinstance(step, _Run) else self._in_outer_graph(step)
        return fx.GraphModule(self._module, self._graph)


def compile_graph(module: fx.GraphModule) -> Callable[..., Any]:
    module.graph.eliminate_dead_code()
    sources = find_sources(module.graph)
    refused: dict[fx.Node, str] = {}
    while True:
        partition = _Partition(module, sources, refused)
        try:
            outer = partition.build()
            break
        except Refused as error:
            refused |= error.reasons
    for name, reason in sorted({(str(node.target), reason) for node, reason in partition.reasons.items()}):
        _core._publish_fallback("torch", name, "running it in PyTorch", "a kernel of Pellucid's", reason)
    return outer.forward
