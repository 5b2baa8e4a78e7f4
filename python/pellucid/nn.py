"""Layers and the functions of neural networks, with PyTorch's names, defaults and weight layouts."""

from collections.abc import Callable, Sequence
from typing import Any

from pellucid import _core
from pellucid._core import DType, Tensor, _nn, _training
from pellucid._core._nn import (
    attention,
    cross_entropy,
    dropout,
    embedding,
    gelu,
    layer_norm,
    linear,
    log_softmax,
    relu,
    rms_norm,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from pellucid._core._training import (
    batch_norm,
    binary_cross_entropy_with_logits,
    elu,
    group_norm,
    huber_loss,
    l1_loss,
    leaky_relu,
    mse_loss,
)
from pellucid._gradients import module_value_and_grad as value_and_grad
from pellucid._module import Module

__all__ = [
    "AvgPool2d",
    "BatchNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "MaxPool2d",
    "Module",
    "MultiheadAttention",
    "RMSNorm",
    "Sequential",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "huber_loss",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "value_and_grad",
]

PerAxis = int | Sequence[int]


class Sequential(Module):
    """Calls layers in turn, and names them by their places. A layer is a module or any function, such as `relu`."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for place, layer in enumerate(layers):
            if not callable(layer):
                raise _core.TypeError(f"Sequential: layer {place} is a {type(layer).__name__}, which cannot be called")
            setattr(self, str(place), layer)
        self._count = len(layers)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: int) -> Any:
        return getattr(self, str(range(self._count)[place]))

    def forward(self, x: Any) -> Any:
        for place in range(self._count):
            x = self[place](x)
        return x


class Linear(Module):
    """x @ weight.T + bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DType = DType.float32,
        device: str | None = None,
    ) -> None:
        state = _nn.linear_state(in_features, out_features, bias, dtype, device)
        self.weight = state["weight"]
        self.bias = state.get("bias")

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(Module):
    """A table with one row for each id."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, *, dtype: DType = DType.float32, device: str | None = None
    ) -> None:
        self.weight = _nn.embedding_state(num_embeddings, embedding_dim, dtype, device)["weight"]

    def forward(self, ids: Tensor) -> Tensor:
        return embedding(ids, self.weight)


class LayerNorm(Module):
    """Gives the last axes mean 0 and variance 1, and then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float = 1e-5,
        *,
        bias: bool = True,
        dtype: DType = DType.float32,
        device: str | None = None,
    ) -> None:
        self.weight = _core.ones(normalized_shape, dtype).to(device or "")
        self.bias = _core.zeros_like(self.weight) if bias else None
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """Gives the last axes mean square 1, and then scales them."""

    def __init__(
        self,
        normalized_shape: int | tuple[int, ...],
        eps: float = 1e-5,
        *,
        dtype: DType = DType.float32,
        device: str | None = None,
    ) -> None:
        self.weight = _core.ones(normalized_shape, dtype).to(device or "")
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class Dropout(Module):
    """While training, zeroes each element with probability p and scales the others by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


def _items(*given: PerAxis) -> list[list[int]]:
    return [list(each) if isinstance(each, Sequence) else [each] for each in given]


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates x [batch, in, length] with weight [out, in / groups, kernel]."""
    return _training.conv1d(x, weight, bias, *_items(stride, padding, 0, dilation), groups)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates x [batch, in, height, width] with weight [out, in / groups, height, width]."""
    return _training.conv2d(x, weight, bias, *_items(stride, padding, 0, dilation), groups)


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of conv2d, for weight [in, out / groups, height, width]."""
    return _training.conv_transpose2d(x, weight, bias, *_items(stride, padding, output_padding, dilation), groups)


def max_pool2d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of x [batch, channels, height, width]. Without a stride, they lie side by side."""
    return _training.max_pool2d(x, *_items(kernel_size, () if stride is None else stride, padding, dilation), ceil_mode)


def avg_pool2d(
    x: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of x [batch, channels, height, width]. Without a stride, they lie side by side."""
    sizes = _items(kernel_size, () if stride is None else stride, padding)
    return _training.avg_pool2d(x, *sizes, ceil_mode, count_include_pad)


class _Convolution(Module):
    _initial_state: Callable[..., dict[str, Tensor]]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: DType = DType.float32,
        device: str | None = None,
    ) -> None:
        state = self._initial_state(in_channels, out_channels, *_items(kernel_size), groups, bias, dtype, device or "")
        self.weight = state["weight"]
        self.bias = state.get("bias")
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups


class Conv1d(_Convolution):
    """conv1d with a weight and a bias of its own."""

    _initial_state = staticmethod(_training.conv1d_state)

    def forward(self, x: Tensor) -> Tensor:
        return conv1d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv2d(_Convolution):
    """conv2d with a weight and a bias of its own."""

    _initial_state = staticmethod(_training.conv2d_state)

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class ConvTranspose2d(_Convolution):
    """conv_transpose2d with a weight and a bias of its own."""

    _initial_state = staticmethod(_training.conv_transpose2d_state)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        *,
        dtype: DType = DType.float32,
        device: str | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, dtype=dtype, device=device
        )
        self.output_padding = output_padding

    def forward(self, x: Tensor) -> Tensor:
        return conv_transpose2d(
            x, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation
        )


class MaxPool2d(Module):
    """max_pool2d as a layer."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self._arguments = (kernel_size, stride, padding, dilation, ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(x, *self._arguments)


class AvgPool2d(Module):
    """avg_pool2d as a layer."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self._arguments = (kernel_size, stride, padding, ceil_mode, count_include_pad)

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(x, *self._arguments)


class BatchNorm(Module):
    """Normalises each channel: by the batch's statistics while training, and otherwise by their running averages."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        *,
        dtype: DType = DType.float32,
        device: str | None = None,
    ) -> None:
        self.weight = _core.ones(num_features, dtype).to(device or "")
        self.bias = _core.zeros_like(self.weight)
        self.register_buffer("running_mean", _core.zeros_like(self.weight))
        self.register_buffer("running_var", _core.ones_like(self.weight))
        self.register_buffer("num_batches_tracked", _core.zeros((), DType.int64).to(device or ""))
        self.eps, self.momentum = eps, momentum

    def forward(self, x: Tensor) -> Tensor:
        y = batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training, self.momentum, self.eps
        )
        if self.training:
            self.num_batches_tracked += 1
        return y


BatchNorm1d = BatchNorm2d = BatchNorm


class GroupNorm(Module):
    """Normalises each group of channels in each sample."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        *,
        dtype: DType = DType.float32,
        device: str | None = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise _core.ValueError(f"GroupNorm: {num_channels} features do not divide into {num_groups} groups")
        self.weight = _core.ones(num_channels, dtype).to(device or "")
        self.bias = _core.zeros_like(self.weight)
        self.num_groups, self.eps = num_groups, eps

    def forward(self, x: Tensor) -> Tensor:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class MultiheadAttention(Module):
    """Has the parameters of PyTorch's layer.

    Its inputs are [batch, length, embed_dim], its mask is that of `attention`, and it returns no attention weights.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        bias: bool = True,
        dtype: DType = DType.float32,
        device: str | None = None,
    ) -> None:
        state = _training.attention_state(embed_dim, num_heads, bias, dtype, device or "")
        self.in_proj_weight = state["in_proj_weight"]
        self.in_proj_bias = state.get("in_proj_bias")
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype, device=device)
        self.num_heads = num_heads
        self.load_state_dict(state)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None = None, causal: bool = False
    ) -> Tensor:
        return self.out_proj(
            _training.multi_head_attention(
                query, key, value, self.num_heads, self.in_proj_weight, self.in_proj_bias, mask, causal
            )
        )
