"""Gradients that compute a part of the function again, and the higher derivatives of products."""

import numpy as np
import pellucid as pel
import pytest
import torch
from pellucid import nn


class Block(nn.Module):
    def __init__(self, width):
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 8 * width), nn.Linear(8 * width, width)
        self.dropout = nn.Dropout(0.25)

    def forward(self, x):
        return x + self.dropout(self.down(nn.gelu(self.up(self.norm(x)))))


class Stack(nn.Module):
    def __init__(self, width, depth):
        self.blocks = [Block(width) for _ in range(depth)]

    def forward(self, x, wrap):
        for block in self.blocks:
            x = wrap(block)(x)
        return pel.mean(x * x)


@pytest.mark.parametrize("jitted", [False, True])
def test_a_checkpoint_keeps_the_gradients_of_captured_weights_under_dropout(device, jitted):
    model = Stack(4, 2).to(device)
    x = pel.random.normal((6, 4), device=device)
    pel.eval(x, model.parameters())
    found = []
    for wrap in (lambda f: f, pel.checkpoint, lambda f: pel.checkpoint(lambda x: pel.checkpoint(f)(x * 2 / 2))):
        pel.random.seed(1)
        step = nn.value_and_grad(model, lambda x, wrap=wrap: model(x, wrap))
        found.append((pel.jit(step) if jitted else step)(x)[1])
    for name, expected in found[0].items():
        for gradients in found[1:]:
            np.testing.assert_allclose(gradients[name].numpy(), expected.numpy(), rtol=1e-4, atol=1e-6)


def test_a_checkpoint_takes_trees_and_a_second_derivative():
    def f(lib, wrap, x):
        parts = wrap(lambda tree, power: {"a": lib.sin(tree[0]) ** power, "b": tree[0] * tree[1]})([x, x + 1], power=3)
        return lib.sum(parts["a"] * parts["b"])

    x = torch.tensor([0.3, -1.2], dtype=torch.float64)
    expected = torch.func.grad(lambda x: torch.func.grad(lambda x: f(torch, lambda g: g, x))(x).sum())(x)
    ours = pel.grad(lambda x: pel.sum(pel.grad(lambda x: f(pel, pel.checkpoint, x))(x)))(pel.asarray(x.numpy()))
    np.testing.assert_allclose(ours.numpy(), expected, rtol=1e-10)


def test_checkpoints_keep_one_block_of_activations_at_a_time():
    model = Stack(16, 8).to("cpu")
    optimizer = pel.optim.SGD(model)
    x = pel.random.normal((2048, 16), device="cpu")

    def held(wrap):
        def step(x):
            optimizer.step(nn.value_and_grad(model, lambda: model(x, wrap))()[1])

        pel.eval(x, model.parameters())
        pel.trim_memory("cpu")
        before = pel.memory("cpu")
        pel.jit(step)(x)
        return pel.memory("cpu").cached - before.cached

    assert held(pel.checkpoint) < 0.5 * held(lambda f: f)


@pytest.mark.parametrize("x", [[0, 2, 0, 3, 5], [0, 0, 0, 2, 3], [2, 0, 3, 4, 0], [1, 2, 3, 4, 5]])
@pytest.mark.parametrize("running", [False, True])
def test_higher_derivatives_of_products_hold_at_zeros(x, running):
    weights = np.array([[1.0, -2, 3, 5, -7], [2, 1, -1, 4, 3], [3, -1, 2, 1, 1]])

    def ours(x):
        return pel.sum(pel.cumulative_prod(x) * pel.asarray(weights[0], device="interp")) if running else pel.prod(x)

    def theirs(x):
        products = [x[0]]
        for factor in x[1:]:
            products.append(products[-1] * factor)
        return torch.stack(products) @ torch.tensor(weights[0]) if running else products[-1]

    def slope(lib, grad, f, direction):
        return lambda x: lib.sum(grad(f)(x) * direction)

    for w in weights[1:]:
        ours = slope(pel, pel.grad, ours, pel.asarray(w, device="interp"))
        theirs = slope(torch, torch.func.grad, theirs, torch.tensor(w))
        got = pel.grad(ours)(pel.asarray(x, dtype=pel.float64, device="interp"))
        np.testing.assert_allclose(got.numpy(), torch.func.grad(theirs)(torch.tensor(x, dtype=torch.float64)))
