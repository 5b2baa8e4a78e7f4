import warnings
from typing import Any

import ml_dtypes
import numpy as np
import pellucid as pel
import pytest
from op_cases import FLOATS, GROUPS, Case


def listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


def expected_of(case: Case) -> list[np.ndarray]:
    widen = case.dtype is not None
    inputs = [x.astype(np.float64) if widen and x.dtype.type in FLOATS else x for x in case.inputs]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = [np.asarray(result) for result in listed(case.reference(*inputs))]
        return [result.astype(case.dtype) if widen else result for result in results]


def assert_matches(case: Case, results: list[pel.Tensor]) -> None:
    for result, expected in zip(results, expected_of(case), strict=True):
        actual = result.numpy()
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.type not in FLOATS:
            np.testing.assert_array_equal(actual, expected)
            continue
        limits = ml_dtypes.finfo(expected.dtype)
        eps, least = float(limits.eps), float(limits.smallest_subnormal)
        # Vulkan lets a driver that does not promise to keep float32 subnormals give zero for one.
        flushed = (actual == 0) & (expected != 0) & (np.abs(expected) < np.finfo(np.float32).smallest_normal)
        if flushed.any() and limits.nexp == 8 and not pel.device(result.device).feature_verdict("subnormals").permits:
            expected = np.where(flushed, actual, expected)
        relative, absolute = case.relative * eps, case.absolute * eps + case.relative * least
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), relative, absolute)


def assert_all_match(cases: list[Case], results: list[Any]) -> None:
    pel.eval(results)
    failures = []
    for case, result in zip(cases, results, strict=True):
        try:
            assert_matches(case, listed(result))
        except AssertionError as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize("group", GROUPS)
def test_ops_agree_with_numpy_and_pytorch(group: str, device: str) -> None:
    cases = list(GROUPS[group]())
    assert_all_match(cases, [case.ours(*(pel.asarray(x, device=device) for x in case.inputs)) for case in cases])


@pytest.mark.parametrize(
    "group", ["reading", "writing", "reductions-float32", "products-float32", "layers-float32", "attention-float32"]
)
def test_ops_agree_when_every_extent_is_dynamic(group: str, device: str) -> None:
    # What a mask selects has a shape that depends on data, which a jitted function cannot have.
    cases = [case for case in GROUPS[group]() if not case.reads_a_mask]
    inputs = [x for case in cases for x in case.inputs]
    dynamic = {
        i: {axis: pel.Dim(f"n{extent}", max=64) for axis, extent in enumerate(x.shape) if extent != 1}
        for i, x in enumerate(inputs)
    }

    def run_all(*tensors: pel.Tensor) -> list[Any]:
        remaining = iter(tensors)
        return [case.ours(*(next(remaining) for _ in case.inputs)) for case in cases]

    assert_all_match(cases, pel.jit(run_all, dynamic=dynamic)(*(pel.asarray(x, device=device) for x in inputs)))


def test_zeros_keep_their_sign(device: str) -> None:
    x = np.float32([-0.0, 0.0, -0.25, 0.25, -0.5])
    for name in "abs negative round ceil floor trunc sinh asinh atanh asin atan expm1 log1p".split():
        actual = getattr(pel, name)(pel.asarray(x, device=device)).numpy()
        np.testing.assert_array_equal(np.signbit(actual), np.signbit(getattr(np, name)(x)), name)


def test_powers_of_the_base_have_whole_logarithms(device: str) -> None:
    powers = np.arange(-9, 10)
    assert pel.log2(pel.asarray(2.0 ** (powers * 9), pel.float32, device)).tolist() == (powers * 9).tolist()
    assert pel.log10(pel.asarray(10.0 ** abs(powers), pel.float32, device)).tolist() == abs(powers).tolist()


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        ("x + x.T", ValueError, r"add: shapes \[2, 3\] and \[3, 2\] do not broadcast"),
        ("x @ x", ValueError, r"matmul: inner dimensions differ: \[2, 3\] @ \[2, 3\]. Transpose the second operand\?"),
        ("pel.ones((2, 1, 3)) @ pel.ones((3, 3, 1))", ValueError, "batch dimensions"),
        ("x.reshape(4, -1)", ValueError, r"cannot reshape \[2, 3\] to \[4, -1\]"),
        ("x.reshape(-1, -1)", ValueError, "only one extent"),
        ("x.reshape(-2, -3)", ValueError, "negative extent"),
        ("pel.zeros((1,) * 17)", ValueError, "17 axes"),
        ("pel.zeros((2**40, 2**40))", ValueError, "too many elements"),
        ("pel.sum(x, axis=2)", IndexError, "sum: axis 2 is out of range"),
        ("pel.sum(x, axis=(1, -1))", ValueError, "twice"),
        ("pel.max(x[:0])", ValueError, "max: axis 0 .* has no element"),
        ("pel.concat([x, x.T])", ValueError, r"concat: shapes \[2, 3\] and \[3, 2\]"),
        ("pel.concat([])", ValueError, "at least one"),
        ("pel.stack([x, x[0]])", ValueError, "stack: shapes"),
        ("pel.pad(x, [(0, 0), (-1, 0)])", ValueError, "pad: .* negative"),
        ("pel.squeeze(x, 0)", ValueError, "not of extent 1"),
        ("pel.split(x, 2, axis=1)", ValueError, "equal parts"),
        ("pel.topk(x, 4)", ValueError, "topk"),
        ("pel.einsum('ij,ij->k', x, x)", ValueError, "'k' must appear"),
        ("pel.einsum('ij,jk', x, x)", ValueError, "should have extent 3"),
        ("pel.einsum('i', x)", ValueError, "does not fit the shape"),
        ("x[2]", IndexError, "index 2 is out of range"),
        ("x[0, -4]", IndexError, "index -4 is out of range"),
        ("x[0, 0, 0]", IndexError, "too many"),
        ("x[::0]", ValueError, "step"),
        ("x[0.5]", IndexError, "not of float"),
        ("x[x]", TypeError, "indices are integers"),
        ("x[x[0] > 0]", IndexError, "mask of shape"),
        ("x[:0][[0]]", IndexError, "no element"),
        ("x.__setitem__(0, x)", ValueError, "assignment: cannot broadcast"),
        ("x[0].__iadd__(x)", ValueError, "cannot broadcast"),
        ("x.astype(pel.int32).__iadd__(0.5)", TypeError, "cannot store float32 in int32"),
        ("x & x", TypeError, "bitwise_and: takes integers"),
        ("-(x > 0)", TypeError, "negative: does not take bools"),
        ("x.astype(pel.uint8) + 256", ValueError, "256 does not fit in uint8"),
        ("x.astype(pel.int32) ** -1", ValueError, "negative power"),
        ("x + x.to('cpu')", ValueError, "on INTERP and CPU"),
        ("bool(x)", ValueError, r"shape \[2, 3\]"),
        ("pel.nn.linear(x, x.T)", ValueError, "linear: the input"),
        ("pel.nn.layer_norm(x, x.T[0])", ValueError, "layer_norm: a weight"),
        ("pel.nn.attention(pel.ones((3, 1, 2)), pel.ones((2, 1, 2)), pel.ones((2, 1, 2)))", ValueError, "divides"),
        ("pel.nn.attention(x, x, x, x > 0)", ValueError, "attention: mask"),
        ("pel.nn.cross_entropy(x, pel.arange(3))", ValueError, "last axis is the classes"),
        ("pel.asarray([[1], [2, 3]])", ValueError, "asarray"),
        ("pel.asarray([1j])", TypeError, "complex"),
    ],
)
def test_a_mistake_is_refused_at_its_call(source: str, error: type[Exception], words: str) -> None:
    with pytest.raises(error, match=words) as raised:
        eval(source, {"pel": pel, "x": pel.ones((2, 3), device="interp")})
    assert isinstance(raised.value, pel.Error)


@pytest.mark.parametrize(
    "source",
    [
        "x[i + 2]",
        "x[-3 - i]",
        "x[i * 0, i + 3]",
        "(x.__setitem__(i + 2, 0), x)[1]",
        "pel.nn.embedding(i - 1, x)",
        "pel.nn.cross_entropy(x[:1], i - 1)",
    ],
)
def test_an_index_outside_its_array_is_an_error(source: str, device: str) -> None:
    names = {"pel": pel, "x": pel.asarray(np.ones((2, 3), "f"), device=device), "i": pel.asarray([0], device=device)}
    with pytest.raises(pel.IndexError):
        eval(source, names).numpy()
