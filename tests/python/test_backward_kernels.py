"""What a backward pass launches and stores, on a processor and on Hopper."""

import numpy as np
import pellucid as pel
import pytest
from op_cases import normal
from pellucid import nn

pytestmark = pytest.mark.parametrize("name", ["cpu", "interp:sm_90a"])


def tensor(name, *shape):
    return pel.asarray(normal(*shape), dtype=pel.bfloat16, device=name)


def run(name, loss, *inputs):
    """The kinds of the kernels of the value and the gradients, and the bytes of their temporaries."""
    step = pel.jit(pel.value_and_grad(loss, argnums=range(len(inputs))))
    pel.eval(inputs)
    pel.trim_memory(name)
    with pel.profile() as profile:
        results = step(*inputs)
    pel.eval(results)
    return [launch.kernel.split("_")[0] for launch in profile], pel.memory(name).cached


def test_attention_stores_no_scores(name):
    length = 256
    inputs = [tensor(name, 1, 1, length, 16) * scale for scale in (1, 2, 3)]
    kinds, temporaries = run(name, lambda q, k, v: pel.sum(nn.attention(q, k, v, causal=True) ** 2), *inputs)
    assert "matmul" not in kinds
    assert temporaries < length * length


def test_cross_entropy_stores_nothing_as_large_as_its_logits(name):
    logits, targets = tensor(name, 32, 2048), pel.asarray(np.arange(32), device=name)
    kinds, temporaries = run(name, lambda x: nn.cross_entropy(x, targets), logits)
    assert len(kinds) <= 4
    assert temporaries < logits.size / 4


@pytest.mark.parametrize("norm", [nn.layer_norm, nn.rms_norm])
def test_a_norm_stores_only_its_statistics(name, norm):
    x, seed = tensor(name, 64, 512), tensor(name, 1, 64, 512)
    pel.eval(seed)
    kinds, temporaries = run(name, lambda x, w: pel.sum(norm(x, w) * seed), x, tensor(name, 512))
    assert len(kinds) <= 4
    assert temporaries < x.size


def test_a_convolution_and_both_gradients_are_products(name):
    x, weight = tensor(name, 2, 16, 8, 8), tensor(name, 16, 16, 3, 3)
    kinds, _ = run(name, lambda x, w: pel.sum(nn.conv2d(x, w, padding=1) ** 2), x, weight)
    assert kinds.count("matmul") + kinds.count("convolution") == 3, kinds
