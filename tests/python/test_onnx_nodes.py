"""ONNX's own node tests: each one passes or is refused by name, unless its expected value is shown to be at fault.

As a program, it runs them all on a device, and with --write puts the table of the results into the docs.
"""

import argparse
import collections
import multiprocessing
import re
import textwrap
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pellucid as pel
import pytest
from onnx.backend.test.case.test_case import TestCase as Case
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import onnx

OUR_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16}
TABLE = Path(__file__).parents[2] / "docs" / "onnx-operators.md"
OUTCOMES = ("passed", "refused", "disputed")


class Softmax(OpRun):
    """Correctly rounded, where ONNX's own rounds each of its steps to float16."""

    def _run(self, x: np.ndarray, axis: int) -> tuple[np.ndarray]:
        weights = np.exp(x.astype(np.float64))
        return ((weights / weights.sum(axis, keepdims=True)).astype(x.dtype),)


class DFT(OpRun):
    """The inverse along axis 1, in float64."""

    def _run(self, x: np.ndarray, *_: object, **__: object) -> tuple[np.ndarray]:
        y = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
        return (np.stack([y.real, y.imag], -1).astype(x.dtype),)


def onnx_runtime(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(model.SerializeToString())


# For these, the named evaluator misses the expected value too, and we must then agree with it. The docs say why.
WITNESSES = {
    r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?": ReferenceEvaluator,
    r"test_attention_4d_causal_fp16_expanded": lambda model: ReferenceEvaluator(model, new_ops=[Softmax]),
    r"test_dft_inverse(_opset19)?": lambda model: ReferenceEvaluator(model, new_ops=[DFT]),
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": onnx_runtime,
    r"test_resize_downsample_scales_(linear|cubic)_align_corners": onnx_runtime,
    r"test_maxunpool_export_with_output_shape": onnx_runtime,
}
# These expect one draw of NumPy's generator, where the standard allows any.
DRAWN = r"test_bernoulli(_double|_seed)?_expanded"


def load_cases() -> list[Case]:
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


def matches(case: Case, results: list[np.ndarray], outputs: list[np.ndarray]) -> bool:
    """By the tolerances of ONNX's runner, which allows bfloat16 two units in the last place."""
    for got, expected in zip(results, outputs, strict=True):
        if (got.dtype, got.shape) != (expected.dtype, expected.shape):
            return False
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        if expected.dtype.kind in "biu":
            close = np.array_equal(got, expected)
        else:
            close = np.allclose(got.astype(np.float64), expected.astype(np.float64), rtol, case.atol, equal_nan=True)
        if not close:
            return False
    return True


def outcome(case: Case, device: str) -> str:
    """One of OUTCOMES, or what went wrong."""
    try:
        model = pel.onnx.backend.prepare(case.model, device)
        runs = [(arrays(given), model.run(arrays(given)), arrays(expected)) for given, expected in case.data_sets]
    except pel.Error as error:
        return "refused" if "not supported" in str(error) else f"{type(error).__name__}: {error}"
    for inputs, results, expected in runs:
        if re.fullmatch(DRAWN, case.name) and matches(case, [x * (1 - x) for x in results], [0 * x for x in expected]):
            return "disputed"
        if matches(case, results, expected):
            continue
        for witness in (make for pattern, make in WITNESSES.items() if re.fullmatch(pattern, case.name)):
            theirs = witness(case.model).run(
                None, {v.name: x for v, x in zip(case.model.graph.input, inputs, strict=True)}
            )
            if matches(case, results, theirs) and not matches(case, theirs, expected):
                return "disputed"
        return f"gives {results} for {expected}"[:600]
    return "passed"


def failures(cases: list[Case], results: list[str]) -> dict[str, str]:
    return {case.name: result for case, result in zip(cases, results, strict=True) if result not in OUTCOMES}


def table(cases: list[Case], results: list[str]) -> str:
    """A test of an expanded function counts for the operator that it defines."""
    by_name = {case.name: case for case in cases}
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for case, result in zip(cases, results, strict=True):
        nodes = by_name.get(case.name.split("_expanded")[0], case).model.graph.node
        counts[nodes[0].op_type if len(nodes) == 1 else "several operators"][result] += 1
    whole = [f"{name} ({count['passed']})" for name, count in sorted(counts.items()) if count.keys() == {"passed"}]
    rows = [
        f"| {name} | {' | '.join(str(count[kind]) for kind in OUTCOMES)} |"
        for name, count in sorted(counts.items())
        if count.keys() != {"passed"}
    ]
    passed, refused, disputed = (results.count(kind) for kind in OUTCOMES)
    return "\n".join(
        [
            "# ONNX operators\n",
            "`python tests/python/test_onnx_nodes.py --write` generates this page from a run of ONNX's node tests.",
            "[onnx.md](onnx.md#conformance) says what a disputed test is.\n",
            f"Of {len(cases)} tests, {passed} pass, {refused} are refused by name, and {disputed} are disputed.\n",
            "## Operators that pass all their tests\n",
            textwrap.fill(", ".join(whole).replace(" (", "\0("), 120).replace("\0", " ") + "\n",
            "## The others\n",
            "| Operator | Pass | Refused | Disputed |\n| --- | --- | --- | --- |",
            *rows,
            "",
        ]
    )


@pytest.fixture(scope="module")
def cases() -> list[Case]:
    return load_cases()


def test_all_in_the_interpreter_as_the_docs_say(cases: list[Case]) -> None:
    results = [outcome(case, "interp") for case in cases]
    assert failures(cases, results) == {}
    assert results.count("passed") >= 0.9 * len(cases)
    assert table(cases, results) == TABLE.read_text()


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_a_sample_on_a_device(cases: list[Case], device: str) -> None:
    sample = cases[::60]
    results = [outcome(case, device) for case in sample]
    assert failures(sample, results) == {}
    assert [result == "refused" for result in results] == [outcome(case, "interp") == "refused" for case in sample]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="interp")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    cases = load_cases()
    with multiprocessing.Pool(options.jobs) as pool:
        results = pool.starmap(outcome, [(case, options.device) for case in cases], chunksize=8)
    wrong = failures(cases, results)
    for name, result in wrong.items():
        print(name, result)
    print(", ".join(f"{results.count(kind)} {kind}" for kind in OUTCOMES), f"and {len(wrong)} wrong")
    if options.write and not wrong:
        TABLE.write_text(table(cases, results))
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
