"""The base of all layers, which keeps a native module in step with its attributes."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from pellucid import _core
from pellucid._core import DType, Tensor
from pellucid._core._nn import NativeModule

_State = tuple[dict[str, Any], bool, list[tuple[Tensor, Tensor]]]


def _members(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | NativeModule):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(f"{name}.{key}", item)


def _descendants(parent: object) -> Iterator[tuple[str, Any]]:
    """The tensors and modules inside a module, at any depth, with their dotted names."""
    for attribute, value in vars(parent).items():
        for name, member in [] if attribute.startswith("_") else _members(attribute, value):
            yield name, member
            if isinstance(member, Module):
                yield from ((f"{name}.{rest}", inner) for rest, inner in _descendants(member))


class _Caller:
    """A running module, which lists its members once for all the calls that it makes."""

    def __init__(self, module: "Module") -> None:
        self._module = module
        self._members: dict[int, tuple[str, object]] = {}  # A member is kept, so that its id stays its own.

    def name_of(self, callee: "Module") -> str:
        if id(callee) not in self._members:
            for path, member in _descendants(self._module):
                self._members.setdefault(id(member), (path, member))
        return self._members.get(id(callee), (type(callee).__name__,))[0]


_running = threading.local()


@contextlib.contextmanager
def _named_by_caller(module: "Module") -> Iterator[None]:
    """Adds a module's name in the module that calls it to the path of the ops that it makes."""
    caller: _Caller | None = getattr(_running, "caller", None)
    name = caller.name_of(module) if caller else ""
    _running.caller = _Caller(module)
    try:
        with contextlib.closing(_core._NameScope(name)):
            yield
    finally:
        _running.caller = caller


class Module(NativeModule):
    """A tree of named tensors. Calling it calls `forward`.

    Its parameters are its attributes that are tensors, and its children those that are modules, also inside lists,
    tuples and dicts. An attribute whose name begins with an underscore is neither.
    """

    _registered: dict[str, Any]
    _buffers: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> "Module":
        self = super().__new__(cls)
        NativeModule.__init__(self)
        self._registered = {}
        self._buffers = set()
        return self

    def __init__(self) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _core._is_capturing():
            return self.forward(*args, **kwargs)
        with _named_by_caller(self):
            return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if old is not value and isinstance(old, Tensor) and isinstance(value, Tensor) and _core._is_capturing():
            # A replay can repeat a write to a tensor, but not the binding of a name.
            old.assign(value)
            return
        if old is not value and name != "_registered":
            for _, member in _members(name, old):
                for tensor in [member] if isinstance(member, Tensor) else member.parameters():
                    tensor._retire()
        super().__setattr__(name, value)

    def __getstate__(self) -> _State:
        # The copy of a tensor is independent, so the copies of tied ones must be tied again.
        kept = {id(tensor): tensor for _, tensor in self.named_parameters()}
        others = [member for _, member in _descendants(self) if isinstance(member, Tensor) and id(member) not in kept]
        ties = [(tied, source) for tied in others for source in kept.values() if tied._is_alias_of(source)]
        return vars(self) | {"_registered": {}}, self.training, ties

    def __setstate__(self, state: _State) -> None:
        attributes, training, ties = state
        self.__dict__.update(attributes)
        NativeModule.train(self, training)
        for tied, source in ties:
            tied._alias(source)

    def __repr__(self) -> str:
        count = sum(tensor.size for tensor in self.parameters())
        return f"<{type(self).__name__} with {count:,} parameters>"

    def register_buffer(self, name: str, tensor: Tensor) -> None:
        """Adds an attribute that is saved with the parameters, but is not one."""
        self._buffers.add(name)
        setattr(self, name, tensor)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The parameters with their names. Tied ones are listed once."""
        return list(NativeModule.named_parameters(self._synced()))

    def state_dict(self) -> dict[str, Tensor]:
        """The values of all parameters and buffers, by PyTorch's names."""
        return dict(NativeModule.state_dict(self._synced()))

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> tuple[list[str], list[str]]:
        """Takes the values of tensors or arrays, in the module's types and on its devices.

        Returns the missing and the unexpected names, which with `strict` are errors.
        """
        return NativeModule.load_state_dict(self._synced(), dict(state), strict)

    def tie(self, name: str, source: str) -> None:
        """From now on the parameter `name` is the parameter `source`."""
        NativeModule.tie(self._synced(), name, source)

    def to(self, target: str | DType) -> "Module":
        """Moves every tensor to a device, or converts every float tensor to a type."""
        return NativeModule.to(self._synced(), target)

    def train(self, mode: bool = True) -> "Module":
        """Sets `training` on this module and all inside it."""
        return NativeModule.train(self._synced(), mode)

    def _synced(self, parents: tuple["Module", ...] = ()) -> "Module":
        """Tells the native module what the attributes hold now, since lists change without notice."""
        if any(parent is self for parent in parents):
            raise _core.ValueError(f"a {type(self).__name__} contains itself. Begin that attribute's name with '_'.")
        members = dict(pair for name, value in vars(self).items() if name[0] != "_" for pair in _members(name, value))
        for member in members.values():
            if isinstance(member, Module):
                member._synced((*parents, self))
        for name in self._registered:
            self._unregister(name)
        # The native module holds addresses, so this keeps what they point at alive.
        self._registered = members
        for name, member in members.items():
            if isinstance(member, NativeModule):
                self._register_module(name, member)
            elif name in self._buffers:
                self._register_buffer(name, member)
            else:
                self._register_parameter(name, member)
        return self


def native_module(op: str, model: Any) -> Any:
    """The module, with its native side told of its current attributes."""
    if not isinstance(model, NativeModule):
        raise _core.TypeError(f"{op}: takes a module, not a {type(model).__name__}")
    return model._synced() if hasattr(model, "_synced") else model
