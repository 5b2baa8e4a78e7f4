"""What Hopper does only for products too large for the interpreter, against PyTorch in float32."""

import itertools

import pellucid as pel
import pytest
import torch
import torch.nn.functional as F
from test_scheduling import assert_close, drawn, launched, on

pytestmark = pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def hopper(gpu):
    if pel.device(gpu).target != "sm_90a":
        pytest.skip("these plans need a copy engine")


@pytest.mark.parametrize("depth", [64, 200, 776, 3080])
@pytest.mark.parametrize("loaded", [[HALF], [torch.float32], [HALF, HALF]], ids=str)
def test_the_copy_engine_feeds_an_epilogue(gpu, depth, loaded):
    a, b = drawn((9000, depth), (depth, 1000), dtype=HALF)
    others = [x.to(dtype) for x, dtype in zip(drawn(*[(9000, 1000)] * len(loaded)), loaded, strict=True)]

    def layer(a, b, *others):
        return (a @ b) * others[0] + others[-1]

    got, launches, _ = launched(layer, *on(gpu, [a, b, *others]))
    assert len(launches) == 1
    assert "fed=1" in launches[0].plan
    assert_close(got, layer(*(x.float() for x in (a, b, *others))), 1e-2)


@pytest.mark.parametrize(("side", "axis"), list(itertools.product([0, 1], [0, 1])))
@pytest.mark.parametrize("transposed", [False, True])
def test_a_joined_operand_is_read_where_its_parts_lie(gpu, side, axis, transposed):
    shapes = [(extent, 2056) if axis == transposed else (2056, extent) for extent in (512, 256, 1288)]
    *parts, other = drawn(*shapes, (2056, 2056), dtype=HALF)

    def product(join, other, *parts):
        joined = join([x.T if transposed else x for x in parts], axis=axis)
        return other @ joined if side else joined @ other

    got, launches, _ = launched(lambda *x: product(pel.concat, *x), *on(gpu, [other, *parts]))
    assert [launch.kernel.split("_")[0] for launch in launches] == ["matmul"]
    assert_close(got, product(torch.concatenate, *(x.float() for x in (other, *parts))), 1e-2)


@pytest.mark.parametrize("stored", ["in, out", "out, in"])
def test_the_gradients_of_packed_projections_are_neither_joined_nor_summed_apart(gpu, stored):
    width = 768
    x, seed, *weights = drawn((128, 128, width), (128, 128, width), *[(width, 3 * width), (3 * width,)] * 2)
    weights = [(w.T.contiguous() if w.ndim == 2 and stored == "out, in" else w) / 25 for w in weights]
    x, seed, *weights = (each.to(HALF) for each in (x, seed, *weights))

    def loss(library, attend, permute, x, seed, *weights):
        for w, bias in zip(weights[::2], weights[1::2], strict=True):
            packed = x @ (w.T if stored == "out, in" else w) + bias
            qkv = permute(library.reshape(packed, (128, 128, 3, 12, 64)), (2, 0, 3, 1, 4))
            x = library.reshape(permute(attend(qkv[0], qkv[1], qkv[2]), (0, 2, 1, 3)), x.shape)
        return library.sum(x * seed)

    step = pel.grad(lambda *x: loss(pel, pel.nn.attention, pel.permute_dims, *x), argnums=(2, 3, 4, 5))
    got, launches, decisions = launched(step, *on(gpu, [x, seed, *weights]))
    assert any("column of ones" in decision.chose for decision in decisions)
    assert not any("concat" in launch.ops and not launch.kernel.startswith("matmul") for launch in launches)
    wide = [each.float().requires_grad_() for each in (x, seed, *weights)]
    wanted = torch.autograd.grad(loss(torch, F.scaled_dot_product_attention, torch.permute, *wide), wide[2:])
    for each, want in zip(got, wanted, strict=True):
        assert_close(each, want, 3e-2)
