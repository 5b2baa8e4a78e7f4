"""Checks the programs of some seeds, and reports each failure at its smallest."""

from collections import Counter
from collections.abc import Iterator

from random_programs.checking import NEEDS_FIXED_SIZES, Failure, check
from random_programs.generate import BATCH, generate
from random_programs.program import Program
from random_programs.shrinking import shrink


def batches(first: int, end: int) -> list[range]:
    return [range(max(start, first), min(start + BATCH, end)) for start in range(first - first % BATCH, end, BATCH)]


def smallest(program: Program, failure: Failure, device: str, seconds: float) -> str:
    def still_fails(candidate: Program) -> bool:
        nonlocal failure
        [found] = check([candidate], device)
        same = found is not None and found.kind == failure.kind and not NEEDS_FIXED_SIZES.search(found.detail)
        failure = found if same else failure
        return same

    program = shrink(program, still_fails, seconds)
    return f"{failure.detail}\n{program}"


def reports(seeds: range, device: str, tally: Counter[str], seconds_to_shrink: float = 20) -> Iterator[str]:
    """For the seeds of one batch."""
    programs = [generate(seed) for seed in seeds]
    together = check(programs, device, tally)
    explained = False
    for seed, program, failure in zip(seeds, programs, together, strict=True):
        tally["programs"] += 1
        if failure and NEEDS_FIXED_SIZES.search(failure.detail) and program != program.with_fixed_sizes():
            tally["with fixed sizes"] += 1
            program = program.with_fixed_sizes()
            explained = True
        if failure and (alone := check([program], device)[0]):
            explained = True
            tally["failed"] += 1
            yield f"seed {seed} on {device}: {smallest(program, alone, device, seconds_to_shrink)}"
    if any(together) and not explained:
        tally["failed"] += 1
        detail = next(filter(None, together)).detail
        yield f"seeds {seeds.start} to {seeds.stop} on {device}, only as one graph: {detail}"
