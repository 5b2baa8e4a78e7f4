"""Holds the oracle against the reference, and a device against the oracle."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pellucid as pel

from random_programs import reference, running
from random_programs.program import FLOATS, Program
from random_programs.reference import Doubt, Value
from random_programs.running import Bounded

# A refusal that names a Dim or an integer argument, as where one meets a constant. It runs once more, with fixed sizes.
NEEDS_FIXED_SIZES = re.compile(r"^(Value|Index)Error: .*\b([a-d]|_n)\d+\b")


class Failure(NamedTuple):
    kind: str  # It stays the same while the program is shrunk.
    detail: str


@dataclass
class Expected:
    """For one call."""

    reference: dict[str, Value]
    oracle: dict[str, Bounded]


def first_outside(actual: np.ndarray, right: Bounded, slack: np.ndarray | float) -> str | None:
    if actual.shape != right.centre.shape:
        return f"has the shape {actual.shape}, and the oracle gives {right.centre.shape}"
    with np.errstate(all="ignore"):
        a, b = actual.astype(np.float64), right.centre.astype(np.float64)
        if actual.dtype.name in FLOATS:
            # A number that is too large for its type has an unknown radius.
            inside = (a == b) | (np.isnan(a) & np.isnan(b)) | (np.abs(a - b) <= right.radius + slack)
        else:
            inside = (actual == right.centre) | ((right.radius > 0) & (np.abs(a - b) <= right.radius))
    wrong = np.argwhere(~(inside | ~np.isfinite(right.radius)))
    if len(wrong) == 0:
        return None
    at = tuple(wrong[0].tolist())
    return (
        f"is {actual[at]} at {list(at)}, and the oracle gives {right.centre[at]} within {right.radius[at]:.2g}"
        f" ({len(wrong)} of {actual.size} elements differ)"
    )


def reference_slack(name: str, values: dict[str, Value], right: Bounded) -> np.ndarray | float:
    """The radii cover the roundings of our formulas. The reference has its own, and for gradients other formulas."""
    value = values[name]
    if not value.is_float or value.shape != right.centre.shape:
        return 0
    size = np.nan_to_num(np.abs(right.centre), posinf=0)
    types = [each.array.dtype for each in values.values() if each.is_float] if name[0] == "d" else [value.array.dtype]
    limits = [ml_dtypes.finfo(each) for each in types]
    eps, least = max(float(each.eps) for each in limits), max(float(each.smallest_normal) for each in limits)
    return right.radius + 4 * eps * (size + least) + (4 * eps if name[0] == "d" else 1e-15) * size.max(initial=1)


def expect(program: Program) -> list[Expected]:
    return [Expected(reference.run(program, call), running.oracle(program, call)) for call in program.calls]


def oracle_failure(expected: list[Expected]) -> Failure | None:
    for call, each in enumerate(expected):
        for name, value in each.reference.items():
            right = each.oracle[name]
            if value.doubt == Doubt.NONE and (
                detail := first_outside(value.array, right, reference_slack(name, each.reference, right))
            ):
                return Failure("reference", f"with NumPy and PyTorch, {name} of call {call} {detail}")
    return None


def device_failure(
    results: dict[str, np.ndarray], expected: Expected, flushes: bool, tally: Counter[str]
) -> Failure | None:
    for name, actual in results.items():
        value, right = expected.reference[name], expected.oracle[name]
        if actual.dtype != value.array.dtype:
            return Failure("type", f"{name} is {actual.dtype}, and should be {value.dtype}")
        if name[0] != "x":
            tally["elements"] += actual.size
        if value.doubt == Doubt.OPEN:
            continue
        if detail := first_outside(actual, right, float(np.finfo(np.float32).smallest_normal) if flushes else 0):
            return Failure("device", f"{name} {detail}")
        if name[0] != "x":
            size = np.nan_to_num(np.abs(right.centre.astype(np.float64)), posinf=0)
            tally["judged"] += int((right.radius <= np.maximum(size, np.median(size) if size.size else 0) / 2).sum())
    return None


def failure_of(error: Exception) -> Failure:
    return Failure(type(error).__name__, f"{type(error).__name__}: {error}"[:600])


def run_together(
    programs: list[Program], expected: list[list[Expected]], device: str, tally: Counter[str]
) -> list[Failure | None]:
    failures: list[Failure | None] = [None] * len(programs)
    flushes = not pel.device(device).feature_verdict("subnormals").permits
    try:
        for call, results in enumerate(running.run(programs, device)):
            for i, each in enumerate(results):
                failures[i] = failures[i] or device_failure(each, expected[i][call], flushes, tally)
    except Exception as error:
        return [failure_of(error)] * len(programs)
    return failures


def check(programs: list[Program], device: str, tally: Counter[str] | None = None) -> list[Failure | None]:
    """What is wrong with each of some programs of one mode. `tally` counts elements, and those with a telling bound."""
    tally = Counter() if tally is None else tally
    failures: list[Failure | None] = [None] * len(programs)
    expected = {}
    for i, program in enumerate(programs):
        try:
            expected[i] = expect(program)
            failures[i] = oracle_failure(expected[i])
        except pel.Error as error:
            failures[i] = failure_of(error)
    sound = [i for i, failure in enumerate(failures) if failure is None]
    if sound:
        found = run_together([programs[i] for i in sound], [expected[i] for i in sound], device, tally)
        for i, failure in zip(sound, found, strict=True):
            failures[i] = failure
    return failures
