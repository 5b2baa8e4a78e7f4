"""Which launches a graph becomes on a GPU, and that they give PyTorch's values."""

import re

import numpy as np
import pellucid as pel
import pytest
import torch
import torch.nn.functional as F


def drawn(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def launched(function, *arguments):
    """The results, the launches, and the decisions."""
    pel.eval(arguments)
    pel.record_decisions(capacity=1000)
    with pel.profile() as profile:
        result = function(*arguments)
        pel.eval(result)
    decisions = pel.decisions()
    pel.stop_recording_decisions()
    return result, list(profile), decisions


def on(device, tensors):
    return [pel.asarray(x, device=device) for x in tensors]


def assert_close(got, want, tolerance=2e-5):
    got, want = pel.astype(got, pel.float32).numpy(), want.detach().float().numpy()
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max())


@pytest.mark.parametrize("width", [96, 520])
@pytest.mark.parametrize("norm", ["rms_norm", "layer_norm"])
def test_a_norm_a_gate_and_a_residual_join_the_products_of_a_vector(gpu, norm, width):
    x, scale, gate, up, down = tensors = drawn((1, width), (width,), (267, width), (267, width), (width, 267))

    def block(x, scale, gate, up, down):
        y = getattr(pel.nn, norm)(x, scale, eps=1e-5)
        return x + pel.nn.linear(pel.nn.silu(pel.nn.linear(y, gate)) * pel.nn.linear(y, up), down)

    got, launches, _ = launched(block, *on(gpu, tensors))
    y = getattr(F, norm)(x, (width,), scale, eps=1e-5)
    assert_close(got, x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down))
    assert len(launches) == 2


def test_a_rotation_and_the_cache_write_join_the_products_of_keys_and_values(gpu):
    x, scale, key, value, cosine, sine, cache = tensors = drawn(
        (1, 512), (512,), (144, 512), (144, 512), (2, 8), (2, 8), (2, 9, 5, 16)
    )

    def write(x, scale, key, value, cosine, sine, cache):
        y = pel.nn.rms_norm(x, scale, eps=1e-5)
        pairs = pel.reshape(pel.nn.linear(y, key), (9, 2, 8))
        keys = pel.reshape(pairs * cosine + pel.flip(pairs, axis=1) * sine, (9, 16))
        cache[:, :, 3] = pel.stack([keys, pel.reshape(pel.nn.linear(y, value), (9, 16))])
        return cache

    got, launches, _ = launched(pel.jit(write), *on(gpu, [each.clone() for each in tensors]))
    y = F.rms_norm(x, (512,), scale, eps=1e-5)
    pairs = F.linear(y, key).view(9, 2, 8)
    cache[:, :, 3] = torch.stack([(pairs * cosine + pairs.flip(1) * sine).view(9, 16), F.linear(y, value).view(9, 16)])
    assert_close(got, cache)
    (product,) = [each for each in launches if "reduce" in each.ops]
    assert {"sqrt", "update"} <= set(product.ops)


@pytest.mark.parametrize("masked", [False, True])
def test_one_query_shares_its_keys_out_among_blocks(gpu, masked):
    keys = pel.Dim("keys", min=1, max=1 << 17)
    attend = pel.jit(
        lambda q, k, v, mask: pel.nn.attention(q, k, v, mask=mask if masked else None),
        dynamic={1: {2: keys}, 2: {2: keys}, 3: {3: keys}},
    )
    for count in (131, 1, 17):
        q, k, v, noise = drawn((1, 4, 1, 16), (1, 2, count, 16), (1, 2, count, 8), (1, 4, 1, count))
        mask = noise > 0 if masked else torch.ones_like(noise, dtype=torch.bool)
        got, launches, decisions = launched(attend, *on(gpu, [q, k, v, mask]))
        assert_close(got, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
        assert len(launches) == 2 and launches[0].blocks == 4 * 16
        assert count != 131 or any(each.site == "split" for each in decisions)


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float16, 4136), (torch.float32, 2048)])
def test_a_long_sum_with_few_tiles_is_split(gpu, dtype, depth):
    a, b = (x.round() for x in drawn((depth, 72), (depth, 64), dtype=dtype))
    got, _, decisions = launched(lambda a, b: a.T @ b, *on(gpu, [a, b]))
    assert any(each.site == "split" for each in decisions)
    assert_close(got, (a.double().T @ b.double()).to(dtype), 0)


@pytest.mark.parametrize(("depth", "residual"), [(72, False), (392, True)])
def test_an_epilogue_runs_among_the_products_of_the_next_tile(gpu, depth, residual):
    x, weight, bias, other = tensors = drawn(
        (137, 20, depth), (137, 120, depth), (120,), (137, 20, 120), dtype=torch.bfloat16
    )

    def layer(x, weight, bias, other):
        y = pel.nn.relu(x @ weight.mT + bias)
        return y + other if residual else y

    got, (launch,), _ = launched(layer, *on(gpu, tensors))
    assert "overlap" in launch.plan
    assert_close(got, F.relu(x.float() @ weight.float().mT + bias) + other * residual, 2**-7)


@pytest.mark.parametrize(
    ("widths", "columns", "pattern"),
    [
        ((264,), 264, "192x192x64.*band=4$"),
        ((264,), 264, "192x128x64.*cluster=2 band=2$"),
        ((256, 8), 259, "128x128x64.*cluster=2.*fringe=3"),
        ((256, 8), 264, " tile=64x64x64.*fringe=8"),
        ((768, 8), 776, "192x192x64.*fringe=8"),
    ],
)
def test_three_groups_share_a_tile_and_a_fringe_needs_none(gpu, widths, columns, pattern):
    if pel.device(gpu).target != "sm_90a":
        pytest.skip("these plans need a copy engine")
    shapes = [(200, 72), (200, columns), *((72, width) for width in widths)]
    tensors = [x.round() for x in drawn(*shapes, dtype=torch.bfloat16)]

    def layer(library, a, other, *parts):
        return a @ library.concat([*parts[:-1], parts[-1][:, : columns - sum(widths[:-1])]], axis=1) + other

    function, inputs = pel.jit(lambda *x: layer(pel, *x)), on(gpu, tensors)
    pel._core._choose_plans(
        function._bind(*inputs), lambda plans: next((plan for plan in plans if re.search(pattern, plan)), plans[0])
    )
    try:
        got, launches, _ = launched(function, *inputs)
    finally:
        pel.clear_plans()
    assert re.search(pattern, launches[-1].plan)
    assert_close(got, layer(torch, *(x.float() for x in tensors)), 0)


def test_the_blocks_of_a_scatter_each_find_their_own_entries(gpu):
    table, slope = drawn((50, 8), (2100, 8))
    ids = torch.arange(2100) ** 2 % 50 - torch.arange(2100) % 3 // 2 * 50
    gradient = pel.grad(lambda table, ids, slope: pel.sum(table[ids] * slope))
    got = gradient(*on(gpu, [table, ids, slope.round()]))
    assert_close(got, torch.zeros_like(table).index_add(0, ids % 50, slope.round()), 0)


@pytest.mark.parametrize("turns", [0, 1, 2])
def test_the_shares_of_a_product_are_stored_in_the_order_of_its_result(gpu, turns):
    a, b = (x.round() for x in drawn((72, 4136), (4136, 64), dtype=torch.float16))

    def product(a, b):
        result = a @ b
        for _ in range(turns):
            result = pel.astype(result.T, pel.float32)
        return result

    got, (_, total), _ = launched(product, *on(gpu, [a, b]))
    assert total.kernel.startswith(f"reduce_{72 * 64}_")
    want = (a.double() @ b.double()).half()
    assert_close(got, want.T if turns == 1 else want, 0)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((12, 2248), torch.float32), ((140, 1100), torch.float32), ((136, 1160), torch.float16)]
)
def test_a_transpose_in_bands_leaves_no_row_out(gpu, shape, dtype):
    (x,) = drawn(shape, dtype=dtype)
    got, launches, _ = launched(lambda x: x.T + 1, *on(gpu, [x]))
    assert "band=" in launches[0].plan and ("stages=2" in launches[0].plan) == (shape[0] > 12)
    assert_close(got, x.T + 1, 0)


def test_adam_takes_one_launch_for_a_parameter(gpu):
    layer = pel.nn.Linear(300, 256, bias=False, device=gpu)
    theirs = torch.tensor(layer.weight.numpy(), requires_grad=True)
    (theirs.grad,) = drawn((256, 300))
    optimizer = pel.optim.AdamW(layer, lr=0.1)
    step = pel.jit(lambda slope: optimizer.step({"weight": slope}))
    their_optimizer = torch.optim.AdamW([theirs], lr=0.1)
    # The first step also fills the optimizer's state.
    for _ in range(2):
        _, launches, _ = launched(step, *on(gpu, [theirs.grad]))
        their_optimizer.step()
    assert_close(layer.weight, theirs)
    assert sum(each.bytes > 256 * 300 for each in launches) == 1


def test_the_gradient_of_a_tied_table_does_not_wait_for_the_first_layer(gpu):
    table, first, second = tensors = drawn((64, 8), (8, 8), (8, 8))
    ids = torch.arange(160) % 64

    def loss(table, first, second, ids, library=pel):
        return library.sum(library.tanh(library.tanh(library.tanh(table[ids] @ first) @ second) @ table.T))

    got, _, decisions = launched(pel.grad(loss), *on(gpu, [*tensors, ids]))
    loss(table.requires_grad_(), first, second, ids, torch).backward()
    assert_close(got, table.grad)
    assert any("runs much later" in each.because for each in decisions)


def test_a_transpose_that_is_rounded_and_turned_back_moves_nothing(gpu):
    a, b = (x.round() for x in drawn((72, 64), (64, 80)))

    def results(a, b):
        product = pel.astype((a @ b).T, pel.float16).T
        return pel.cumulative_sum(product, axis=1), product * product

    got, launches, _ = launched(results, *on(gpu, [a, b]))
    assert_close(got[0], (a @ b).cumsum(1), 0)
    assert_close(got[1], (a @ b).half() ** 2, 0)
    assert not any(each.kernel.startswith("transpose") for each in launches)


def test_the_gradients_of_attention_store_no_scores(gpu):
    length = 256
    *inputs, slope = drawn(*[(1, 1, length, 16)] * 4, dtype=torch.float16)

    def gradients(q, k, v, slope):
        return pel.grad(lambda *x: pel.sum(pel.nn.attention(*x, causal=True) * slope), argnums=(0, 1, 2))(q, k, v)

    got, launches, _ = launched(gradients, *on(gpu, [*inputs, slope]))
    inputs = [x.float().requires_grad_() for x in inputs]
    F.scaled_dot_product_attention(*inputs, is_causal=True).backward(slope.float())
    for ours, theirs in zip(got, inputs, strict=True):
        assert_close(ours, theirs.grad, 4e-3)
    assert max(each.bytes for each in launches) < 2 * length * length


def checked_cross_entropy(gpu, logits, targets):
    """The launches of the loss and its gradient, which are held against PyTorch's."""
    (loss, slope), launches, _ = launched(pel.value_and_grad(pel.nn.cross_entropy), *on(gpu, [logits, targets]))
    wide = logits.float().requires_grad_()
    want = F.cross_entropy(wide, targets)
    want.backward()
    assert_close(loss, want, 2**-8)
    assert_close(slope, wide.grad, 2**-7)
    return launches


def test_cross_entropy_stores_nothing_wider_than_its_logits(gpu):
    (logits,) = drawn((140, 520), dtype=torch.bfloat16)
    launches = checked_cross_entropy(gpu, logits, torch.arange(140) * 3)
    # The logits are read and their gradient is written, once each.
    assert sum(each.bytes for each in launches) < 2.1 * 2 * logits.numel()


@pytest.mark.parametrize("device", ["cpu", "interp:sm_90a"])
def test_a_write_of_no_elements_keeps_the_order_of_the_launches_around_it(device):
    def written(x, rows, library):
        sums = library.sum(x, axis=1)
        sums[rows] = 1
        sums[5] = 7
        return sums

    x, rows = np.ones((8, 4096), np.float32), np.zeros(0, np.int64)
    np.testing.assert_array_equal(written(*on(device, [x, rows]), pel).numpy(), written(x, rows, np))


def test_branches_that_share_their_scratch_memory_replay_to_the_same_values(gpu):
    size = 24 if gpu.lower().startswith("interp") else 1024
    x, *weights = drawn(*[(size, size)] * 7)

    def branches(tanh, x, *weights):
        return [tanh(tanh(x[: size >> i % 3] @ w / size) @ w) @ w for i, w in enumerate(weights)]

    ours, arguments = pel.jit(lambda *x: branches(pel.tanh, *x)), on(gpu, [x, *weights])
    wanted = branches(torch.tanh, x, *weights)
    for results in [ours(*arguments) for _ in range(5)]:
        for got, want in zip(results, wanted, strict=True):
            assert_close(got, want, 1e-4)


@pytest.mark.parametrize(
    "spans", [[(0, 2), (2, 5), (5, 9)], [(6, 8), (1, 3)], [(0, 4), (3, 9)], [(2, 4), (6, 7), (2, 4)], [(0, 1), (0, 9)]]
)
def test_the_gradients_of_slices_are_joined_only_if_they_lie_apart(gpu, spans):
    (x,) = drawn((3, 9))

    def loss(x, total):
        return sum(total(x[:, start:end] ** 2) * (i + 1) for i, (start, end) in enumerate(spans))

    assert_close(pel.grad(loss)(*on(gpu, [x]), pel.sum), torch.func.grad(loss)(x, torch.sum))
