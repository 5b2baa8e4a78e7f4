"""A part of a graph as one jitted function, which reads PyTorch's memory in place and lends it the results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

import pellucid as pel
from pellucid import _core
from pellucid._core import Dim, DType, Tensor
from pellucid._torch.ahead import CompiledAhead
from pellucid._torch.lowering import DTYPES, Scope, lower, stride_order
from pellucid._torch.sizes import Source, dim_like, formula, symbol_of, symbols_in

_SEEDS = 2**62
# Their calls return before their work is done.
_QUEUEING = {"cuda"}


class Refused(Exception):
    """Some nodes turned out to have arguments that their lowerings do not take."""

    def __init__(self, reasons: dict[fx.Node, str]) -> None:
        self.reasons = reasons


@dataclasses.dataclass(slots=True)
class _Input:
    dtype: DType
    order: list[int]
    extents: list[Any]  # In that order.
    is_fixed: bool
    is_elsewhere: bool
    # The address in the last call, and the tensor over it. Weights stay put, so most calls make few tensors.
    last: tuple[int, Tensor | None] = (-1, None)


class Segment:
    """Is called with a tensor for each of `inputs`, and then an integer for each of `symbols`."""

    __name__ = "pellucid_segment"

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        device: torch.device,
        sources: Mapping[str, Source],
    ) -> None:
        self._nodes, self._input_nodes, self._outputs = nodes, inputs, outputs
        self._torch_device, self._device = device, pel.device(str(device) if device.type == "cuda" else "cpu")
        self._inputs = [self._describe(node.meta["val"]) for node in inputs]
        self._orders = [stride_order(node.meta["val"]) for node in outputs]
        self._draws = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in nodes)
        self._tf32 = device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32

        used = symbols_in([each.meta["val"] for node in nodes for each in (node, *node.all_input_nodes)])
        self.symbols = sorted(used - {symbol_of(extent) for each in self._inputs for extent in each.extents})
        self._compile(sources)

    def _describe(self, example: torch.Tensor) -> _Input:
        order = stride_order(example)
        extents = [example.shape[axis] for axis in order or range(example.ndim)]
        return _Input(
            DTYPES[example.dtype], order, extents, not symbols_in(example), example.device != self._torch_device
        )

    def _compile(self, sources: Mapping[str, Source]) -> None:
        values = {name: source.example for name, source in sources.items()}
        examples: list[Any] = []
        dynamic: dict[Any, Any] = {}
        for position, each in enumerate(self._inputs):
            shape = [formula(extent)(values) for extent in each.extents]
            examples.append(pel.zeros(shape, each.dtype, self._device))
            for axis, extent in enumerate(each.extents):
                if name := symbol_of(extent):
                    dynamic.setdefault(position, {})[axis] = sources[name].dim
                elif symbols_in(extent):
                    dynamic.setdefault(position, {})[axis] = dim_like(f"input{position}_axis{axis}", shape[axis])
        integers = [(sources[name].dim, values[name]) for name in self.symbols]
        for dim, example in integers + [(Dim("seed", max=_SEEDS), 0)] * self._draws:
            dynamic[len(examples)] = dim
            examples.append(example)

        def torch_graph(*arguments: Any) -> list[Tensor]:
            with pel.numerics(tf32=self._tf32):
                results = self._trace(arguments)
            self._has_indices = _core._indices_fit(results) is not None
            return results

        def torch_indices(*arguments: Any) -> Tensor:
            return _core._indices_fit(self._trace(arguments))

        self._has_indices = False
        self._function = CompiledAhead(torch_graph, dynamic, examples)
        # A bad index must raise in its own call. If this finds none ahead, the host need not wait for the rest.
        checks = self._has_indices and self._torch_device.type in _QUEUEING
        self._check = CompiledAhead(torch_indices, dynamic, examples) if checks else None

    def _trace(self, arguments: Sequence[Any]) -> list[Tensor]:
        symbols = dict(zip(self.symbols, arguments[len(self._inputs) :], strict=False))
        for each, x in zip(self._inputs, arguments, strict=False):
            symbols |= {name: x.shape[axis] for axis, extent in enumerate(each.extents) if (name := symbol_of(extent))}
        values = {}
        for node, each, x in zip(self._input_nodes, self._inputs, arguments, strict=False):
            x = x.reshape([formula(extent)(symbols) for extent in each.extents])
            values[node] = pel.moveaxis(x, list(range(x.ndim)), each.order) if each.order else x
        if refused := lower(self._nodes, values, Scope(self._device.name, symbols, self._draws and arguments[-1])):
            raise Refused(refused)
        pairs = zip(self._outputs, self._orders, strict=True)
        return [pel.permute_dims(values[node], order) if order else values[node] for node, order in pairs]

    def _dense(self, each: _Input, x: torch.Tensor) -> torch.Tensor:
        x = x.permute(each.order) if each.order else x
        if not x.is_contiguous():
            because = f"its strides {x.stride()} leave gaps or repeat elements"
            _core._publish_fallback("torch", f"an input of {tuple(x.shape)}", "a copy", "reading it in place", because)
        return x.contiguous().to(self._torch_device)

    def __call__(self, *arguments: Any) -> list[torch.Tensor]:
        given: list[Any] = []
        copies = []  # They live until the work that reads them is queued.
        for each, x in zip(self._inputs, arguments, strict=False):
            if each.order or each.is_elsewhere or not x.is_contiguous():
                copies.append(x := self._dense(each, x))
            address, tensor = each.last
            if not each.is_fixed or address != x.data_ptr():
                tensor = _core._at_address(x.data_ptr(), each.dtype, x.shape, self._device)
                each.last = (x.data_ptr(), tensor)
            given.append(tensor)
        given += arguments[len(given) :]
        if self._draws:
            given.append(int(torch.randint(_SEEDS, (), device="cpu")))
        stream = -1
        if self._torch_device.type == "cuda":
            stream = torch._C._cuda_getCurrentRawStream(self._torch_device.index)
            _core._take_over_from(self._device, stream)
        fit = None if self._check is None else _core._Reading(self._check(*given))
        return [torch._C._from_dlpack(each) for each in _core._lend(self._function(*given), self._orders, stream, fit)]
