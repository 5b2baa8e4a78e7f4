"""What a GPU's kernels of rows keep at hand, so that nothing reads the rows twice."""

import pellucid as pel
import pytest
import torch
import torch.nn.functional as F
from test_scheduling import assert_close, drawn, launched, on


def test_a_row_too_long_for_registers_is_read_once(gpu):
    (logits,) = drawn((264, 33000), dtype=torch.bfloat16)
    targets = torch.arange(len(logits)) * 125
    (loss, slope), launches, _ = launched(pel.value_and_grad(pel.nn.cross_entropy), *on(gpu, [logits, targets]))
    wide = logits.float().requires_grad_()
    want = F.cross_entropy(wide, targets)
    want.backward()
    assert_close(loss, want, 2**-8)
    assert_close(slope, wide.grad, 2**-7)
    assert "stages=2" in max(launches, key=lambda each: each.bytes).plan


@pytest.mark.parametrize("width", [128, 131, 776])
@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_the_gradient_of_a_norm_also_sums_those_of_its_parameters(gpu, norm, width):
    shape = (2, 2048, width)
    *inputs, slope = drawn(shape, (width,), (width,), shape)

    def gradients(x, scale, bias, slope):
        def loss(x, scale, bias):
            return pel.sum(getattr(pel.nn, norm)(x + bias, scale, eps=1e-5) * slope)

        return pel.grad(loss, argnums=(0, 1, 2))(x, scale, bias)

    got, launches, _ = launched(gradients, *on(gpu, [*inputs, slope]))
    x, scale, bias = inputs = [each.double().requires_grad_() for each in inputs]
    getattr(F, norm)(x + bias, (width,), scale, eps=1e-5).backward(slope.double())
    for ours, theirs in zip(got, inputs, strict=True):
        assert_close(ours, theirs.grad)
    assert sum(each.bytes > slope.numel() * 4 for each in launches) == 1


@pytest.mark.parametrize("rows", [33, 100])
@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_a_concatenation_also_reduces_its_columns(gpu, reduction, rows):
    parts = drawn(*[(50, 5, rows, 32)] * 2)

    def joined(a, b):
        whole = pel.reshape(pel.permute_dims(pel.concat([a, b], axis=1), (0, 2, 1, 3)), (-1, rows, 320)) - 9
        return whole, getattr(pel, reduction)(whole, axis=1)

    (whole, reduced), launches, _ = launched(joined, *on(gpu, parts))
    want = torch.cat(parts, 1).permute(0, 2, 1, 3).flatten(2) - 9
    assert_close(whole, want, 0)
    assert_close(reduced, want.sum(1) if reduction == "sum" else want.amax(1))
    assert len(launches) == 1
