"""Makes a program smaller for as long as it fails in the same way."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from random_programs import reference
from random_programs.builder import listed
from random_programs.program import VARIABLE, Program


def is_valid(program: Program) -> bool:
    try:
        for call in program.calls:
            reference.run(program, call)
    except (*reference.REFUSALS, AttributeError, KeyError, NameError):
        return False
    return bool(program.results)


def with_body(program: Program, body: list[str], old: str, new: str) -> Program:
    """With other lines, in which one variable takes the place of another."""

    def renamed(lines: tuple[str, ...] | list[str]) -> tuple[str, ...]:
        return tuple(re.sub(rf"\b{old}\b", new, line) for line in lines)

    return replace(program, body=renamed(body), results=tuple(dict.fromkeys(renamed(program.results))))


def shorter(program: Program) -> Iterator[Program]:
    values = [reference.run(program, call) for call in program.calls]
    for name in values[0]:
        if name[0] == "v" and program.results != (name,):
            yield replace(program, results=(name,))
    spare = f"x{max([int(line.split()[0][1:]) for line in program.inputs], default=0) + 1}"
    sizes = {tuple(program.sizes_in(call)[name] for call in program.calls): name for name in program.sizes}
    for i, line in reversed(list(enumerate(program.body))):
        rest = [*program.body[:i], *program.body[i + 1 :]]
        target, *operands = VARIABLE.findall(line)
        if not line.startswith(f"{target} = "):
            yield replace(program, body=tuple(rest))
            continue
        if target not in program.results and not any(target in VARIABLE.findall(each)[:1] for each in rest):
            shape = [sizes.get(x, x[0]) for x in zip(*(each[target].shape for each in values), strict=False)]
            made = f'{spare} = data({i}, "{values[0][target].dtype}", {listed(shape)}, "normal")'
            yield replace(with_body(program, rest, target, spare), inputs=(*program.inputs, made))
        for operand in dict.fromkeys(operands):
            yield with_body(program, rest, target, operand)


def plainer(program: Program) -> Iterator[Program]:
    for word in program.mode:
        if word != "jit" or set(program.mode) <= {"jit", "grad"}:
            yield replace(program, mode=tuple(each for each in program.mode if each != word))
    for name, values in program.sizes.items():
        fewer = [(value,) for value in values if len(values) > 1]
        lower = [tuple(min(value, most) for value in values) for most in (1, 2, 3, max(values) // 2)]
        for each in dict.fromkeys(fewer + lower):
            if each != values and max(each) > 0 and len(set(each)) == len(each):
                yield replace(program, sizes=program.sizes | {name: each})


def shrink(program: Program, still_fails: Callable[[Program], bool], seconds: float) -> Program:
    end = time.monotonic() + seconds
    while True:
        for candidate in (each.pruned() for make in (shorter, plainer) for each in make(program)):
            if time.monotonic() > end:
                return program
            if is_valid(candidate) and still_fails(candidate):
                program = candidate
                break
        else:
            return program
