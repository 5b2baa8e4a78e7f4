"""Attention, norms and gelu that are spelled out reach the kernels of the named ops, and keep their values."""

import math

import numpy as np
import pellucid as pel
import pytest
import torch

RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.standard_normal((2, 3, n, 16)).astype(np.float32) for n in (9, 20, 20))
KEEP = RANDOM.random((2, 1, 9, 20)) < 0.7
KEEP[0, 0, 4] = False
LOWEST = float(np.finfo(np.float32).min)


def softmax(xp, x):
    return pel.nn.softmax(x) if xp is pel else torch.softmax(x, -1)


def by_hand(xp, x):
    weights = xp.exp(x - (pel.max(x, axis=-1, keepdims=True) if xp is pel else x.amax(-1, keepdim=True)))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def cleared(xp, x):
    return xp.where(xp.isnan(x), 0.0, x)


def flat(xp, x):
    return xp.reshape(x, (6, *x.shape[2:]))


def regrouped(xp, q, k, v, keep, bias):
    scores = xp.reshape(flat(xp, q) @ flat(xp, k).mT, (2, 3, 9, 20)) + bias
    return softmax(xp, flat(xp, scores)) @ flat(xp, v)


ATTENTIONS = {
    "divided": lambda xp, q, k, v, keep, bias: softmax(xp, q @ k.mT / 4 + bias) @ v,
    "scaled on both sides": lambda xp, q, k, v, keep, bias: cleared(xp, softmax(xp, (q / 2) @ (k.mT / 2) + bias)) @ v,
    "scaled after the mask": lambda xp, q, k, v, keep, bias: by_hand(xp, (bias + q @ k.mT) * 0.25) @ v,
    "selected": lambda xp, q, k, v, keep, bias: softmax(xp, xp.where(~keep, -math.inf, q @ k.mT)) @ v,
    "filled": lambda xp, q, k, v, keep, bias: softmax(xp, xp.where(keep, q @ k.mT, LOWEST)) @ v,
    "a fill that still counts": lambda xp, q, k, v, keep, bias: softmax(xp, xp.where(keep, q @ k.mT, -1.0)) @ v,
    "filled twice and scaled": lambda xp, q, k, v, keep, bias: (
        softmax(xp, xp.where(bias < 1, xp.where(bias < 0, q @ k.mT, 3.0) / 2 + bias, -2.0)) @ v
    ),
    "shared keys": lambda xp, q, k, v, keep, bias: softmax(xp, q @ k[:, :1].mT) @ v[:, :1],
    "regrouped": regrouped,
}
OTHERS = {
    "weights that are also a result": lambda xp, q, k, v, keep, bias: (p := softmax(xp, q @ k.mT)) @ v + p[..., :16],
    "along the queries": lambda xp, q, k, v, keep, bias: softmax(xp, (q @ k.mT).mT).mT @ v,
}


def kernels_of(function, *arguments) -> list[str]:
    jitted = pel.jit(function)
    pel.record_decisions(capacity=4096)
    jitted.compile(*arguments)
    names = [decision.op for decision in pel.decisions() if decision.site == "tile"]
    pel.stop_recording_decisions()
    return names


def check_attention(target: str, function, dtype=np.float32, tolerance: float = 2e-5) -> bool:
    """Whether it streams. A query that sees no key must give NaN where PyTorch does."""
    arrays = [x.astype(dtype) for x in (Q, K, V)]
    arrays += [KEEP, np.where(KEEP, RANDOM.standard_normal(KEEP.shape), -np.inf).astype(dtype)]
    ours = [pel.asarray(x, device=target) for x in arrays]
    streams = any(name.startswith("attention") for name in kernels_of(lambda *x: function(pel, *x), *ours))
    want = function(torch, *(torch.from_numpy(x if x.dtype == bool else x.astype(np.float64)) for x in arrays))
    np.testing.assert_allclose(pel.jit(lambda *x: function(pel, *x))(*ours).numpy(), want.numpy(), atol=tolerance)
    return streams


@pytest.mark.parametrize("name", [*ATTENTIONS, *OTHERS])
def test_spelled_out_attention_streams_and_nothing_else_does(name: str) -> None:
    assert check_attention("cpu", (ATTENTIONS | OTHERS)[name]) == (name in ATTENTIONS)


@pytest.mark.parametrize("name", ["divided", "scaled on both sides"])
def test_spelled_out_attention_in_float16_reaches_the_matrix_unit(name: str) -> None:
    assert check_attention("interp:sm_90a", ATTENTIONS[name], np.float16, 5e-3)


@pytest.mark.parametrize("name", ["divided", "scaled on both sides", "selected", "filled", "filled twice and scaled"])
@pytest.mark.parametrize(
    ("target", "dtype", "queries", "keys"),
    [
        ("cpu", np.float32, 5, 20),
        ("interp:sm_90a", np.float16, 5, 20),
        ("interp:sm_80", np.float16, 5, 20),
        ("interp:sm_90a", np.float32, 1, 600),
        ("cuda", np.float16, 5, 20),
        ("vulkan", np.float32, 5, 20),
    ],
    indirect=["target"],
)
def test_spelled_out_attention_keeps_the_meaning_of_scores_that_are_not_finite(name, target, dtype, queries, keys):
    random = np.random.default_rng(1)
    q, k, v = (random.uniform(0.1, 1, (6, 1, n, 16)).astype(dtype) for n in (queries, keys, keys))
    keep = random.random((6, 1, queries, keys)) < 0.7
    q[0, 0, 0, 0] = -np.inf  # All scores of a query are -inf.
    k[1, 0, 3], keep[1, ..., 3] = np.nan, False  # A hidden score is NaN.
    k[2, 0, 3], keep[2, ..., 3] = np.inf, True
    k[3, 0, 3], v[3, 0, 3, :8], keep[3, ..., 3] = np.nan, np.nan, True
    keep[4, ..., : keys // 2] = False  # So are whole shares of the keys.
    keep[5] = False
    arrays = [q, k, v, keep, np.where(keep, -0.5, -np.inf).astype(dtype)]
    function = ATTENTIONS[name]
    if name == "filled":
        function = lambda xp, q, k, v, keep, bias: softmax(xp, xp.where(keep, q @ k.mT, float(np.finfo(dtype).min))) @ v  # noqa: E731
    ours = [pel.asarray(x, device=target) for x in arrays]
    assert any(each.startswith("attention") for each in kernels_of(lambda *x: function(pel, *x), *ours))
    want = function(torch, *(torch.from_numpy(x if x.dtype == bool else x.astype(np.float64)) for x in arrays))
    np.testing.assert_allclose(function(pel, *ours).numpy(), want.numpy(), atol=5e-3 if dtype == np.float16 else 2e-5)


def test_clearing_nans_takes_no_pass_over_the_result(gpu: str) -> None:
    q, k, v = (pel.asarray(RANDOM.standard_normal((2, 64, 32)), pel.float16, gpu) for _ in range(3))
    pel.eval(q, k, v)
    with pel.profile() as profile:
        weights = pel.nn.softmax(q @ k.mT)
        pel.eval(pel.where(pel.isnan(weights), 0.0, weights) @ v)
    assert [launch.kernel.split("_")[0] for launch in profile] == ["reduce", "attention"]


def test_spelled_out_attention_over_no_keys_is_an_empty_sum() -> None:
    keys = pel.Dim("keys", min=0, max=64)
    attend = pel.jit(lambda q, k: pel.nn.softmax(q @ k.mT) @ k, dynamic={1: {0: keys}})
    np.testing.assert_array_equal(attend(pel.asarray(Q[0, 0]), pel.asarray(K[0, 0, :0])).numpy(), np.zeros((9, 16)))


def test_a_spelled_out_norm_and_gelu_give_the_bits_of_the_named_ones() -> None:
    x, w, b = (pel.asarray(RANDOM.standard_normal(shape, np.float32), device="cpu") for shape in [(33, 70), 70, 70])
    centered = x - pel.mean(x, axis=-1, keepdims=True)
    norm = centered / pel.sqrt(pel.mean(centered * centered, axis=-1, keepdims=True) + 1e-5) * w + b
    np.testing.assert_array_equal(norm.numpy(), pel.nn.layer_norm(x, w, b).numpy())
    for gelu in (x * (pel.erf(x / math.sqrt(2)) + 1) * 0.5, 0.5 * x * (1 + pel.erf(x * math.sqrt(0.5)))):
        np.testing.assert_array_equal(gelu.numpy(), pel.nn.gelu(x).numpy())
    other = torch.from_numpy(x.numpy())
    np.testing.assert_allclose(
        (x * (pel.erf(x / 1.41) + 1) * 0.5).numpy(), other * (torch.erf(other / 1.41) + 1) * 0.5, atol=1e-6
    )
