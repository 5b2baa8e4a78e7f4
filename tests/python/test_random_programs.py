"""Seeded random programs, and the smallest of those that once failed."""

import inspect
import re
import tracemalloc
from collections import Counter

import numpy as np
import pellucid as pel
import pytest
from random_programs import checking, running, statements
from random_programs.campaign import batches, reports
from random_programs.generate import generate
from random_programs.program import Program
from random_programs.regressions import REGRESSIONS

# The interpreter costs least, so it gets most of the programs.
SEEDS = {"interp": 240, "cpu": 32, "cpu:generic": 16, "interp:x86-avx2": 64, "interp:sm_90a": 48, "interp:sm_80": 32}
SEEDS |= {"cuda": 32, "vulkan": 16}

# Those that compute no tensor from tensors, and those whose results are unspecified or drawn from the device's state.
NO_STATEMENT = re.compile(
    r"asarray|broadcast_shapes|can_cast|dropout|empty.*|[fi]info|from_dlpack|isdtype|result_type"
    r"|autocast|check.*|configuration|counters|.*decisions.*|devices?|eval|explain|export|forbid_compilation|jit|kernel"
    r"|(value_and_)?grad|custom_gradient|load|.*memory.*|numerics|pipeline_stats|.*_plans|.*profile|save|.*thread.*|tune|verify"
)


@pytest.fixture(autouse=True)
def default_plans():
    yield
    pel.clear_plans()


@pytest.mark.parametrize("target", SEEDS, indirect=True)
def test_random_programs_agree(target: str) -> None:
    first, tally = 1000 * list(SEEDS).index(target), Counter[str]()
    found = [text for seeds in batches(first, first + SEEDS[target]) for text in reports(seeds, target, tally)]
    assert not found, "\n\n".join(found)
    assert tally["judged"] > tally["elements"] / 2


@pytest.mark.parametrize("name", REGRESSIONS)
def test_what_once_failed(name: str) -> None:
    device, text = REGRESSIONS[name]
    try:
        pel.device(device)
    except pel.Error as error:
        pytest.skip(str(error))
    assert checking.check([Program.parse(text)], device) == [None]


def test_writing_a_program_takes_little_memory() -> None:
    tracemalloc.start()
    try:
        generate(601494)  # It tries a grid of 20000 by 20000.
        assert tracemalloc.get_traced_memory()[1] < 2**30
    finally:
        tracemalloc.stop()


def test_every_function_has_a_statement() -> None:
    words = set(re.findall(r"\w+", inspect.getsource(statements)))
    public = [name for space in (pel, pel.nn) for name in getattr(space, "__all__", dir(space)) if name[0].islower()]
    functions = [name for name in public if callable(getattr(pel, name, getattr(pel.nn, name, None)))]
    assert [name for name in functions if name not in words and not NO_STATEMENT.fullmatch(name)] == []


def test_a_wrong_result_is_found_and_shrunk(monkeypatch: pytest.MonkeyPatch) -> None:
    def namespace(device: str, right=running.namespace) -> dict:
        names = right(device)
        if device != "interp":
            names["xp"].flip = lambda x, axis=None: x.__copy__()
        return names

    monkeypatch.setattr(running, "namespace", namespace)
    seeds = (range(seed, seed + 1) for seed in range(400) if "xp.flip" in str(generate(seed)))
    report = next(text for each in seeds for text in reports(each, "interp:generic", Counter(), np.inf))
    program = Program.parse(report.partition("\n")[2])
    assert len(program.body) <= 2
    assert "xp.flip" in str(program)
