"""Models whose values decide a shape or a branch: they replay as segments, and new values compile nothing."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pellucid as pel
import pytest
from test_onnx import assert_agrees, floats, write

ONE = {"one": np.array(1), "ones": np.array([1]), "zeros": np.array([0])}


def some(n: int) -> dict[str, np.ndarray]:
    return {"x": floats(n + 8, 4)}


MODELS: dict[str, tuple[str, Callable[[int], dict[str, np.ndarray]]]] = {
    "NonZero": (
        """g (float[n, 4] x) => (float[?] y) {
            a = Relu(x) i = NonZero(a) j = Transpose(i) b = GatherND(x, j) y = Exp(b)
        }""",
        some,
    ),
    "Compress": (
        """g (float[n, 4] x) => (float[?, 4] y) {
            s = ReduceSum<keepdims = 0>(x, ones) t = Neg(s) c = Less(t, s) y = Compress<axis = 0>(x, c)
        }""",
        some,
    ),
    "TopK": (
        "g (float[n, 4] x, int64[1] k) => (float[?, 4] y) { m = Add(k, ones) a, i = TopK<axis = 0>(x, m) y = Tanh(a) }",
        lambda n: some(n) | {"k": np.array([n])},
    ),
    "Reshape": (
        "g (float[n, 4] x, int64[2] s) => (float[?, ?] y) { a = Exp(x) b = Reshape(a, s) y = Softmax(b) }",
        lambda n: some(n) | {"s": np.array([2, 2 * n + 16])},
    ),
    "If": (
        """g (float[n, 4] x, bool c) => (float[?, 4] y) {
            a = Exp(x) s = Shape(x)
            b = If(c) <then_branch = t () => (float[?, 4] p) { p = Neg(a) },
                       else_branch = e () => (float[?, 4] q) { r = Reshape(x, s) q = Concat<axis = 0>(a, r) }>
            y = Tanh(b)
        }""",
        lambda n: some(n) | {"c": np.array(n % 2 == 0)},
    ),
    "Loop": (
        """g (float[n, 4] x, int64 count) => (float[?, 4] y) {
            a = Tanh(x)
            y = Loop(count, , a) <body = b (int64 i, bool c, float[?, 4] rows) => (bool d, float[?, 4] more) {
                d = Identity(c) row = Gather(x, i) new = Unsqueeze(row, zeros) more = Concat<axis = 0>(rows, new)
            }>
        }""",
        lambda n: some(n) | {"count": np.array(n + 2)},
    ),
    "NonMaxSuppression": (
        """g (float[1, n, 4] x, float[1, 1, n] s) => (float[?, 4] y) {
            most = Constant<value_ints = [1000]>() two = Constant<value_int = 2>()
            p = Sigmoid(s) i = NonMaxSuppression(x, p, most) j = Gather<axis = 1>(i, two)
            boxes = Squeeze(x, zeros) y = Gather(boxes, j)
        }""",
        lambda n: {"x": floats(1, 9 * n, 4) / 4 + floats(1, 9 * n, 1) * n, "s": floats(1, 1, 9 * n)},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_new_values_compile_nothing_once_they_have_changed(tmp_path: Path, name: str) -> None:
    text, inputs = MODELS[name]
    path = write(tmp_path, text, **{key: value for key, value in ONE.items() if f"{key})" in text})
    model = pel.onnx.load(path, device="cpu")
    pel.record_decisions(capacity=4096)
    for n in (1, 2, 3, 9):
        assert_agrees(model, path, **inputs(n))
    splits = [decision.op.split()[0] for decision in pel.decisions() if decision.site == "onnx"]
    with pel.forbid_compilation():
        for n in (4, 7, 12):
            assert_agrees(model, path, **inputs(n))
    recaptures = [decision for decision in pel.decisions() if decision.site == "jit"]
    pel.stop_recording_decisions()
    assert splits == ["NonZero" if name == "Compress" else name]
    assert not recaptures


def test_a_scan_and_a_recurrent_layer_compile_nothing_for_a_new_length(tmp_path: Path, device: str) -> None:
    text = """g (float[n, b, 4] x, float[b, 4] h, int32[b] lengths) => (float[b, 4] last, float[n, b, 12] y) {
        last, all = Scan(h, x) <num_scan_inputs = 1, scan_input_directions = [1],
            body = b (float[b, 4] s, float[b, 4] t) => (float[b, 4] u, float[b, 4] v) {
                a = Add(s, t) u = Tanh(a) v = Mul(u, h)
        }>
        both = LSTM<hidden_size = 4, direction = "bidirectional">(all, w, r, , lengths)
        turned = Transpose<perm = [0, 2, 1, 3]>(both) flat = Reshape(turned, shape) y = Concat<axis = 2>(flat, x)
    }"""
    path = write(tmp_path, text, w=floats(2, 16, 4), r=floats(2, 16, 4), shape=np.array([0, 0, 8]))
    model = pel.onnx.load(path, device=device)

    def check(n: int, b: int) -> None:
        assert_agrees(model, path, x=floats(n, b, 4), h=floats(b, 4), lengths=np.int32([n, *range(1, b)]))

    check(3, 2)
    with pel.forbid_compilation():
        for n, b in [(70, 1), (1, 2), (5, 3)]:
            check(n, b)


def test_resizing_to_a_size_or_by_a_simple_scale_is_symbolic(tmp_path: Path) -> None:
    text = """g (float[n, 2, h, w] x) => (float[n, 4, h, w] y) {
        a = Resize<mode = "linear">(x, , scales)
        s = Shape(x) b = Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(a, , , s)
        y = Concat<axis = 1>(b, x)
    }"""
    path = write(tmp_path, text, scales=np.float32([1, 1, 3, 0.5]))
    model = pel.onnx.load(path, device="cpu")
    assert_agrees(model, path, x=floats(1, 2, 4, 6))
    with pel.forbid_compilation():
        for shape in [(2, 2, 1, 5), (1, 2, 7, 9)]:
            assert_agrees(model, path, x=floats(*shape))


def test_a_fault_of_the_caller_splits_nothing(tmp_path: Path) -> None:
    path = write(tmp_path, "g (float[a] x, float[b] z) => (float[?] y) { p = Exp(x) y = Add(p, z) }")
    model = pel.onnx.load(path, device="cpu")
    with pytest.raises(pel.ValueError, match="Add .y.: .*do not broadcast"):
        model({"x": floats(2), "z": floats(3)})
    for a, b in [(3, 1), (4, 4)]:
        assert_agrees(model, path, x=floats(a), z=floats(b))
    before = pel.counters()["kernels_launched"]
    with pel.forbid_compilation():
        assert_agrees(model, path, x=floats(5), z=floats(5))
    assert pel.counters()["kernels_launched"] - before == 1
