"""16-bit convolutions on Hopper's matrix unit, with windows that the copy engine gathers, against PyTorch."""

import numpy as np
import pellucid as pel
import pytest
import torch
import torch.nn.functional as F

# The input, the weight, and the options.
CASES = [
    ((3, 64, 7, 9), (64, 64, 3, 3), {"padding": 1}),
    ((2, 72, 9, 8), (24, 72, 3, 2), {"stride": 2, "padding": (1, 0)}),
    ((1, 20, 11, 12), (16, 20, 2, 3), {"dilation": (3, 2), "padding": 2, "stride": (1, 3)}),
    ((2, 64, 6, 6), (16, 64, 3, 3), {}),
    ((3, 128, 10, 10), (32, 128, 1, 1), {"stride": 2}),
    ((2, 24, 5, 6), (16, 24, 3, 1), {"padding": 1}),
    ((2, 3, 18, 20), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    ((2, 80, 40), (16, 80, 3), {"stride": 2, "padding": 1}),
]


@pytest.fixture(params=["interp:sm_90a", "cuda"])
def hopper(request: pytest.FixtureRequest) -> str:
    try:
        verdict = pel.device(request.param).matrix_verdict(
            pel.MatrixConfig(64, 64, 16, pel.float16, pel.float16, pel.float32, pel.float32)
        )
    except pel.Error as error:
        pytest.skip(str(error))
    if request.param == "cuda" and not verdict.permits:
        pytest.skip(verdict.reason)
    return request.param


@pytest.mark.parametrize(("image", "weight", "options"), CASES)
def test_one_product_reads_the_windows_in_place(hopper: str, image, weight, options) -> None:
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, shape).astype(np.float16) for shape in (image, weight))
    # It must reach the windows that hold it, and no others.
    x[(0, 1) + (4,) * (x.ndim - 2)] = np.nan
    name = f"conv{x.ndim - 2}d"
    dynamic = {0: {0: pel.Dim("batch")}} if len(x) > 1 else {}
    convolve = pel.jit(lambda x, w: getattr(pel.nn, name)(x, w, **options), dynamic=dynamic)
    pel.record_decisions()
    got = convolve(pel.asarray(x, device=hopper), pel.asarray(w, device=hopper)).numpy()
    decisions = pel.decisions()
    pel.stop_recording_decisions()
    assert [d.chose for d in decisions if d.site in ("matrix", "operand")] == ["wgmma"]
    want = getattr(F, name)(torch.from_numpy(x).double(), torch.from_numpy(w).double(), **options)
    np.testing.assert_array_equal(got, want.numpy())


@pytest.mark.parametrize(("image", "weight", "options"), [CASES[i] for i in (1, 4, 6)])
def test_the_gradient_of_the_weight_runs_on_the_unit(hopper: str, image, weight, options) -> None:
    rng = np.random.default_rng(0)
    x, w = (torch.from_numpy(rng.integers(-2, 3, shape)).double().requires_grad_() for shape in (image, weight))
    y = F.conv2d(x, w, **options)
    seed = torch.from_numpy(rng.integers(-2, 3, y.shape)).double()
    ours = [pel.asarray(each.detach().half(), device=hopper) for each in (w, x, seed)]
    pel.record_decisions()
    got = pel.grad(lambda w, x, seed: pel.sum(pel.nn.conv2d(x, w, **options) * seed))(*ours).numpy()
    decisions = pel.decisions()
    pel.stop_recording_decisions()
    assert [d.chose for d in decisions if d.site in ("matrix", "operand")] == ["wgmma"]
    np.testing.assert_array_equal(got, torch.autograd.grad(y, w, seed)[0].numpy())
