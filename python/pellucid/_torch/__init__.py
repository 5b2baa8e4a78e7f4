"""The back end of `torch.compile(model, backend="pellucid")`, which PyTorch finds by its entry point.

AOTAutograd turns a program into functional graphs of ATen operators, one forward and one backward. `partition` cuts
each into segments, which are jitted functions over PyTorch's own memory, and leaves the rest to PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.aot_autograd import make_boxed_func

from pellucid import _core
from pellucid._torch import arrays, elementwise, neural  # noqa: F401 (they fill the table of lowerings)
from pellucid._torch.attention import keep_attention_whole
from pellucid._torch.partition import compile_graph
from pellucid._torch.rewrites import gather_first
from pellucid._torch.tracing import decompositions, split_forward_from_backward


def _compile(module: fx.GraphModule, _examples: Sequence[Any]) -> Any:
    gather_first(module.graph)
    return make_boxed_func(compile_graph(module))


def backend(module: fx.GraphModule, examples: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compiles one graph that TorchDynamo has captured."""
    if settings:
        raise _core.ValueError(f"torch.compile: the back end 'pellucid' takes no {' and no '.join(settings)}")
    keep_attention_whole(module)
    trace = aot_autograd(
        fw_compiler=_compile, decompositions=dict(decompositions()), partition_fn=split_forward_from_backward
    )
    # The kernels of the backward graph are then compiled beside those of the forward one.
    at_once = {name: True for name in ["force_non_lazy_backward_lowering"] if hasattr(config, name)}
    with config.patch(at_once):
        return trace(module, examples)
