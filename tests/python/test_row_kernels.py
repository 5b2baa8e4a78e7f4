"""What a GPU's kernels of rows keep at hand, so that nothing reads the rows twice."""

import random

import numpy as np
import pellucid as pel
import pytest
import torch
import torch.nn.functional as F
from test_scheduling import assert_close, checked_cross_entropy, drawn, launched, on


def test_a_row_too_long_for_registers_is_read_once(gpu):
    (logits,) = drawn((264, 33000), dtype=torch.bfloat16)
    launches = checked_cross_entropy(gpu, logits, torch.arange(len(logits)) * 125)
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


ROW_STEPS = [
    lambda xp, y, b: y * b[0, 0] + b,
    lambda xp, y, b: y - xp.max(y, axis=-1, keepdims=True),
    lambda xp, y, b: y + xp.min(y * b, axis=-1, keepdims=True),
    lambda xp, y, b: xp.concat([y[..., :16], b[..., 16:]], axis=-1) + 1,
    lambda xp, y, b: xp.flip(y, axis=1) - b,
    lambda xp, y, b: xp.flip(y, axis=2) + y,
]
COLUMN_TERMS = [lambda xp, y, b: y, lambda xp, y, b: y * b, lambda xp, y, b: b, lambda xp, y, b: xp.flip(y, axis=1)]


@pytest.mark.parametrize("seed", range(8))
def test_random_rows_and_reductions_of_their_columns(gpu, seed):
    draw = random.Random(seed)
    axis, rows = draw.choice([(1, (100, 33)), (1, (104, 40)), ((0, 1), (32, 128))])
    shape = (*rows, draw.choice([128, 129, 136]))
    dtype = draw.choice([np.float32, np.int32])
    steps = draw.sample(ROW_STEPS, draw.choice([1, 2]))
    sums = [(draw.choice(["sum", "max"]), draw.choice(COLUMN_TERMS)) for _ in range(draw.randint(1, 4))]

    def program(xp, y, b):
        for step in steps:
            y = step(xp, y, b)
        return [y, *(getattr(xp, name)(term(xp, y, b), axis=axis) for name, term in sums)]

    inputs = np.random.default_rng(seed).integers(-3, 4, (2, *shape)).astype(dtype)
    got = launched(lambda *x: program(pel, *x), *on(gpu, inputs))[0]
    for ours, theirs in zip(got, program(np, *inputs), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs)
