"""Convolution, its gradients and the order of its tensors in memory, against PyTorch in float64."""

import pellucid as pel
import pytest
import torch
import torch.nn.functional as F
from pellucid import nn
from test_families import assert_close, draw, upload


def check_with_gradients(device, ours, theirs, *shapes):
    inputs = draw("float32", *shapes)
    wide = [x.double().requires_grad_() for x in inputs]
    want = theirs(*wide)
    (seed,) = draw("float32", tuple(want.shape))
    gradients = torch.autograd.grad(want, wide, seed.double())
    arguments = [upload(x, device) for x in inputs]
    weighted = pel.grad(lambda all: pel.sum(ours(*all) * upload(seed, device)))
    assert_close((ours(*arguments), *weighted(arguments)), (want.detach(), *gradients), "float32")


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        ((2, 40, 7, 7), (35, 40, 3, 3), {"padding": 1}),
        ((1, 96, 5, 6), (80, 96, 3, 3), {"padding": 1, "stride": 2}),
        ((3, 3, 17, 16), (16, 3, 7, 7), {"padding": 3, "stride": 2}),
        ((2, 24, 7, 8), (17, 24, 1, 1), {"stride": 2}),
        ((4, 3, 8, 12), (20, 3, 4, 4), {"stride": 4}),
        ((2, 8, 9, 9), (24, 4, 3, 2), {"groups": 2, "dilation": (2, 1), "stride": (2, 3), "padding": (1, 4)}),
        ((2, 19, 8, 9), (19, 1, 3, 3), {"groups": 19, "padding": 1, "stride": (1, 2)}),
        ((1, 9, 10, 10), (9, 1, 8, 8), {"groups": 9}),
    ],
)
def test_a_convolution_and_its_gradients(x, weight, options):
    check_with_gradients(
        "cpu", lambda x, w: nn.conv2d(x, w, **options), lambda x, w: F.conv2d(x, w, **options), x, weight
    )


def network(lib, arrays, x, first, second, third):
    y = lib.relu(lib.conv2d(x, first, padding=1))
    y = lib.max_pool2d(y + lib.conv2d(y, second), 3, 2, 1)
    y = arrays.concat([y, lib.avg_pool2d(y, 3, 1, 1)], axis=1)
    return lib.conv2d(y * arrays.mean(y, axis=(2, 3), keepdims=True), third, stride=2).reshape(x.shape[0], -1)


def test_the_order_of_axes_passes_through_pools_joins_and_reductions(target):
    shapes = (2, 3, 9, 8), (8, 3, 3, 3), (8, 8, 1, 1), (10, 16, 2, 2)
    check_with_gradients(target, lambda *x: network(nn, pel, *x), lambda *x: network(F, torch, *x), *shapes)


def test_a_chain_of_convolutions_runs_products_and_nothing_else_between_its_ends():
    x, *weights = (upload(x, "cpu") for x in draw("float32", (1, 16, 10, 10), *[(16, 16, 3, 3)] * 3))

    @pel.jit
    def chain(y):
        for weight in weights:
            y = nn.relu(nn.conv2d(y, weight, padding=1))
        return y

    chain(x)
    with pel.profile() as profile:
        pel.eval(chain(x))
    kinds = [launch.kernel.split("_")[0] for launch in profile if launch.ops != ["fill"]]
    assert kinds == ["transpose", "matmul", "matmul", "matmul"]


def test_the_input_gradient_of_a_strided_convolution_multiplies_no_zeros():
    x, weight, seed = (upload(x, "cpu") for x in draw("float32", (1, 16, 32, 32), (16, 16, 3, 3), (1, 16, 16, 16)))
    with pel.profile() as profile:
        pel.eval(pel.grad(lambda x: pel.sum(nn.conv2d(x, weight, stride=2, padding=1) * seed))(x))
    forward = 2 * 16 * 16 * 16 * 16 * 9
    assert forward <= sum(launch.operations for launch in profile if launch.kernel.startswith("matmul")) < 1.3 * forward


@pytest.mark.parametrize("fill", [0, 1])
def test_a_pad_of_zeros_joins_the_convolution_after_it(fill):
    def ours(x, first, second):
        padded = pel.pad(nn.conv2d(x, first), [(0, 0), (0, 0), (0, 1), (2, 1)], fill)
        return nn.conv2d(padded, second, stride=2, padding=(1, 0), groups=16)

    inputs = x, first, second = draw("float32", (2, 4, 6, 7), (16, 4, 1, 1), (16, 1, 3, 3))
    arguments = [upload(each, "cpu") for each in inputs]
    with pel.profile() as profile:
        got = ours(*arguments)
        pel.eval(got)
    padded = F.pad(F.conv2d(x.double(), first.double()), (2, 1, 0, 1), value=fill)
    assert_close(got, F.conv2d(padded, second.double(), stride=2, padding=(1, 0), groups=16), "float32")
    assert any("concat" in launch.ops for launch in profile) == (fill != 0)


@pytest.mark.parametrize(
    "window", [(3, 2, 1, 1), (2, 3, 0, 1), ((3, 2), (1, 2), 1, (2, 3)), (5, 1, 2, 1), (2, 2, 0, 1), (1, 1, 0, 1)]
)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_the_gradient_of_max_pooling_goes_to_the_first_maximum_and_stores_no_windows(window, ceil_mode):
    x = torch.randint(3, (2, 3, 8, 9), generator=torch.Generator().manual_seed(0)).float().requires_grad_()
    y = F.max_pool2d(x, *window, ceil_mode)
    seed = torch.arange(float(y.numel())).reshape(y.shape)
    gradient = pel.grad(lambda x, seed: pel.sum(nn.max_pool2d(x, *window, ceil_mode) * seed))
    with pel.profile() as profile:
        got = gradient(*(pel.asarray(each.detach(), device="interp:x86-avx2") for each in (x, seed))).numpy()
    assert got.tolist() == torch.autograd.grad(y, x, seed)[0].tolist()
    assert len(profile) <= 3 and all(launch.bytes <= 3 * x.nbytes for launch in profile)
