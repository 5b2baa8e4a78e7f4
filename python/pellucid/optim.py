"""Optimizers with PyTorch's definitions and defaults, and schedules for their learning rates."""

from collections.abc import Mapping
from typing import Any

from pellucid import _core
from pellucid._core import Tensor, _training
from pellucid._core._training import (
    accumulate,
    clip_grad_norm,
    cosine_decay,
    join_schedules,
    linear_schedule,
    step_decay,
)
from pellucid._module import native_module

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "accumulate",
    "clip_grad_norm",
    "cosine_decay",
    "join_schedules",
    "linear_schedule",
    "step_decay",
]


class Optimizer:
    """Updates the parameters that a model has when the optimizer is made, so move, convert and tie them first."""

    _native: Any

    def step(self, grads: Mapping[str, Tensor]) -> None:
        """Takes gradients by the names of their parameters. A parameter without one stays as it is."""
        self._native.step(dict(grads))

    @property
    def lr(self) -> Any:
        """The learning rate. A jitted step sees what is assigned to it, and recompiles nothing."""
        return self._native.lr

    @lr.setter
    def lr(self, value: float | Tensor) -> None:
        self._native.lr = value if isinstance(value, Tensor) else float(value)

    def state_dict(self) -> dict[str, Tensor]:
        """The learning rate as "lr", and the state of each parameter as "<parameter>.<name>"."""
        return dict(self._native.state_dict())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, as tensors or arrays."""
        self._native.load_state_dict({name: _core.asarray(value) for name, value in state.items()})


class SGD(Optimizer):
    """Gradient descent, with momentum if that is not 0."""

    def __init__(
        self, model: Any, lr: float = 1e-3, momentum: float = 0, *, weight_decay: float = 0, nesterov: bool = False
    ) -> None:
        self._native = _training.sgd(native_module("SGD", model), lr, momentum, weight_decay, nesterov)


class Adam(Optimizer):
    """Adam, whose weight decay is added to the gradient."""

    def __init__(
        self,
        model: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        self._native = _training.adam(native_module("Adam", model), lr, betas, eps, weight_decay, False)


class AdamW(Optimizer):
    """Adam, whose weight decay shrinks the parameter."""

    def __init__(
        self,
        model: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        self._native = _training.adam(native_module("AdamW", model), lr, betas, eps, weight_decay, True)
