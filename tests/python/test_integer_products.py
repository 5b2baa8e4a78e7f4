"""Products and convolutions of integers, against NumPy and ONNX Runtime, which must be matched exactly."""

import numpy as np
import onnxruntime
import pellucid as pel
import pytest
from test_onnx import write

RANDOM = np.random.default_rng(0)


def integers(dtype, *shape):
    """With many of the type's extremes, whose products are the first to overflow."""
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    drawn = RANDOM.integers(least, most, shape, dtype=dtype, endpoint=True)
    return np.choose(RANDOM.integers(4, size=shape), [drawn, drawn, dtype(least), dtype(most)])


def with_plans(work):
    with pel.profile() as profile:
        result = work().numpy()
    return result, " ".join(launch.plan for launch in profile if launch.kernel.startswith("matmul"))


@pytest.mark.parametrize(
    ("operands", "sums", "shape", "instruction"),
    [
        (np.int16, np.int32, (19, 70, 83), "pmaddwd"),
        (np.uint8, np.int32, (50, 9, 3), "pmaddwd"),
        (np.uint16, np.int32, (9, 20, 33), "fma"),
        (np.uint16, np.uint16, (13, 17, 64), "pmaddwd"),
        (np.uint32, np.uint32, (8, 33, 20), "fma"),
    ],
)
def test_sums_wrap_as_numpys_do(target, operands, sums, shape, instruction):
    m, n, k = shape
    a, b = integers(operands, m, k), integers(operands, k, n)
    x, y = (pel.asarray(each, device=target) for each in (a, b))
    dtype = getattr(pel, sums.__name__)
    got, plans = with_plans(lambda: pel.astype(x, dtype) @ pel.astype(y, dtype))
    np.testing.assert_array_equal(got, a.astype(sums) @ b.astype(sums), strict=True)
    if target in ("cpu", "cpu:x86-avx2") and "x86" in pel.device(target).description:
        assert instruction in plans


def test_pairs_serve_every_depth():
    product = pel.jit(
        lambda a, b: pel.astype(a, pel.int32) @ (pel.astype(b, pel.int32) - 3).T,
        dynamic={0: {1: pel.Dim("depth")}, 1: {1: pel.Dim("depth")}},
    )
    for depth in (2, 16, 33, 9000):
        a, b = integers(np.int8, 10, depth), integers(np.uint8, 24, depth)
        got = product(pel.asarray(a, device="cpu"), pel.asarray(b, device="cpu"))
        np.testing.assert_array_equal(got.numpy(), a.astype(np.int32) @ (b.astype(np.int32) - 3).T)


@pytest.mark.parametrize(
    ("body", "x", "weight", "tiled"),
    [
        ("MatMulInteger", (1, 2, 21, 70), (70, 40), True),
        ("ConvInteger<pads = [1, 1, 1, 1]>", (2, 20, 7, 6), (24, 20, 3, 3), True),
        ("ConvInteger<group = 20, strides = [2, 1], pads = [1, 0, 1, 2]>", (1, 20, 7, 6), (20, 1, 3, 3), False),
    ],
)
def test_quantised_operators_take_their_zero_points(tmp_path, device, body, x, weight, tiled):
    text = f"g (uint8{list(x)} x, uint8 zero) => (int32[?, ?, ?, ?] y) {{ y = {body}(x, w, zero, w_zero) }}"
    path = write(tmp_path, text, w=integers(np.uint8, *weight), w_zero=np.array(250, np.uint8))
    inputs = {"x": integers(np.uint8, *x), "zero": np.array(7, np.uint8)}
    got, plans = with_plans(lambda: pel.onnx.load(path, device=device)(inputs)["y"])
    np.testing.assert_array_equal(got, onnxruntime.InferenceSession(path).run(None, inputs)[0], strict=True)
    if "x86" in pel.device(device).description:
        assert ("pmaddwd" in plans) == tiled


def test_dynamic_quantisation_of_any_number_of_rows_keeps_its_bytes(tmp_path):
    text = """g (float[n, s, 64] x) => (int32[n, s, 24] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(q, w, zero, w_zero)
    }"""
    path = write(tmp_path, text, w=integers(np.uint8, 64, 24), w_zero=integers(np.uint8, 24))
    model, inputs = pel.onnx.load(path, device="cpu"), {"x": RANDOM.standard_normal((2, 9, 64), np.float32)}
    with pel.profile() as profile:
        got = model(inputs)["y"].numpy()
    np.testing.assert_array_equal(got, onnxruntime.InferenceSession(path).run(None, inputs)[0], strict=True)
    assert not any("concat" in launch.ops for launch in profile)
    if "x86" in pel.device("cpu").description:
        assert any("pmaddwd" in launch.plan for launch in profile)
