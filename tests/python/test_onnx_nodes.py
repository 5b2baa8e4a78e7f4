"""ONNX's own node tests: each one passes or is refused by name, but for those listed here."""

import re
import warnings
from collections.abc import Iterator

import numpy as np
import pellucid as pel
import pytest
from onnx.backend.test.case.test_case import TestCase as Case
from onnx.backend.test.loader import load_model_tests

import onnx

OUR_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16}
PASSING = 1840

# These miss their tolerance. docs/onnx.md says why.
DIFFERING = re.compile(
    r"test_logsoftmax_small_log_probability_.*_expanded.*"
    r"|test_attention_4d_causal_fp16_expanded"
    r"|test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
)


@pytest.fixture(scope="module")
def cases() -> list[Case]:
    """Those in the standard domain whose inputs and outputs are tensors of our types."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = load_model_tests(kind="node")
    return [
        case
        for case in everything
        if all(node.domain in ("", "ai.onnx") for node in case.model.graph.node)
        and all(v.type.tensor_type.elem_type in OUR_TYPES for v in [*case.model.graph.input, *case.model.graph.output])
    ]


def arrays(values: list) -> list[np.ndarray]:
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


def check(case: Case, device: str) -> None:
    model = pel.onnx.backend.prepare(case.model, device)
    for inputs, outputs in case.data_sets:
        for got, expected in zip(model.run(arrays(inputs)), arrays(outputs), strict=True):
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(got, expected)
            else:
                # The tolerances of ONNX's runner, which allows bfloat16 two units in the last place.
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def outcomes(cases: list[Case], device: str) -> Iterator[tuple[str, str]]:
    for case in cases:
        try:
            check(case, device)
            yield case.name, "passed"
        except (pel.Error, AssertionError) as error:
            refused = isinstance(error, pel.Error) and "not supported" in str(error)
            yield case.name, "refused" if refused else f"{type(error).__name__}: {error}"


def count_passed(cases: list[Case], device: str) -> int:
    results = dict(outcomes(cases, device))
    failures = {name: result for name, result in results.items() if result not in ("passed", "refused")}
    assert {name: result for name, result in failures.items() if not DIFFERING.fullmatch(name)} == {}
    return list(results.values()).count("passed")


def test_all_in_the_interpreter(cases: list[Case]) -> None:
    assert count_passed(cases, "interp") >= PASSING


def test_a_sample_on_the_cpu(cases: list[Case]) -> None:
    sample = cases[::60]
    assert count_passed(sample, "cpu") == count_passed(sample, "interp") > 0
