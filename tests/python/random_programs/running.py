"""Runs programs with Pellucid: on a device, and with the bounded oracle."""

import functools
import random
import types
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pellucid as pel

from random_programs.program import Program, draw_data, execute, variables_of

Tensors = dict[str, Any]


class Bounded(NamedTuple):
    centre: np.ndarray
    radius: np.ndarray


class WrongKernel(Exception):
    """What `verify` found."""


def namespace(device: str) -> dict[str, Any]:
    def draw(kind: str, seed: int, *args: Any) -> pel.Tensor:
        return getattr(pel.random, kind)(*args, state=pel.random.new_state(seed, device))

    def settle(x: pel.Tensor) -> None:
        if not pel._core._is_capturing():
            pel.eval(x)

    # A formula that meets no tensor would otherwise be computed on the default device.
    formulas = "arange eye full linspace ones zeros".split()
    placed = {name: functools.partial(getattr(pel, name), device=device) for name in formulas}
    xp = types.SimpleNamespace(**vars(pel) | placed)
    return {"xp": xp, "nn": pel.nn, "inf": np.inf, "nan": np.nan, "draw": draw, "settle": settle}


def inputs_of(program: Program, call: int, device: str) -> Tensors:
    names = namespace(device) | program.sizes_in(call)
    names["data"] = lambda *args: pel.asarray(draw_data(call, *args), device=device)
    execute(program.inputs, names)
    return variables_of(names)


def build(program: Program, inputs: Tensors, device: str, everything: bool = False) -> Tensors:
    """The program's results or all its tensors, and its gradients."""

    def body(changed: Tensors) -> tuple[pel.Tensor, Tensors]:
        names = namespace(device) | inputs | changed
        try:
            execute(program.body, names)
            kept = variables_of(names) if everything else {name: names[name] for name in program.results}
            return names[program.results[0]], {name: x for name, x in kept.items() if isinstance(x, pel.Tensor)}
        finally:
            names.clear()

    if "grad" not in program.mode:
        return body({})[1]
    floats = {name: inputs[name] for name in program.float_inputs()}
    gradients, results = pel.grad(body, has_aux=True)(floats)
    return results | {f"d{name}": x for name, x in gradients.items()}


def dims_of(program: Program, name: str, number: int) -> dict[int, pel.Dim]:
    def dim(size: str) -> pel.Dim:
        values = program.sizes[size]
        return pel.Dim(f"{size}{number}", max=max(*values, 1 if sum(values) % 2 else 1024))

    return {axis: dim(size) for axis, size in program.dynamic_axes(name).items()}


def oracle(program: Program, call: int) -> dict[str, Bounded]:
    """Every tensor of the program as it is at the end, and its gradients."""
    inputs = inputs_of(program, call, "interp")
    numbers = {name for name, x in inputs.items() if not isinstance(x, pel.Tensor)}
    order: list[str] = []

    def function(*values: Any) -> list[pel.Tensor]:
        copies = [x.__copy__() if isinstance(x, pel.Tensor) else x for x in values]
        results = build(program, dict(zip(inputs, copies, strict=True)), "interp", everything=True)
        order[:] = [name for name in results if name not in numbers]
        return [results[name] for name in order]

    dynamic = {i: dims_of(program, name, 0) for i, name in enumerate(inputs)}
    # Without jit an index is a constant. A write there may replace a whole tensor, which then passes back no gradient.
    static = [i for i, x in enumerate(inputs.values()) if isinstance(x, int) and "jit" not in program.mode]
    found = pel._core._oracle_results(pel.jit(function, dynamic=dynamic, static=static)._bind(*inputs.values()))
    return {
        name: Bounded(np.frombuffer(values, dtype.name).reshape(shape), np.frombuffer(radii).reshape(shape))
        for name, (dtype, shape, values, radii) in zip(order, found, strict=True)
    }


def choose_plans(graph: Any) -> None:
    # The choice depends on the offer alone, so that it outlasts shrinking.
    pel._core._choose_plans(graph, lambda plans: random.Random(zlib.crc32(plans[0].encode())).choice(plans))


def run(programs: list[Program], device: str) -> Iterator[list[dict[str, np.ndarray]]]:
    """Runs programs of one mode as one function. For each call, gives the results and the inputs of each afterwards."""
    mode = programs[0].mode
    inputs = [inputs_of(program, 0, device) for program in programs]
    captured = [
        (i, name)
        for i, program in enumerate(programs)
        for name, x in inputs[i].items()
        if "captured" in mode and int(name[1:]) % 2 and isinstance(x, pel.Tensor) and not program.dynamic_axes(name)
    ]
    passed = [(i, name) for i, each in enumerate(inputs) for name in each if (i, name) not in captured]

    def function(*values: Any) -> list[Tensors]:
        seen = [dict(each) for each in inputs]
        for (i, name), value in zip(passed, values, strict=True):
            seen[i][name] = value
        return [build(program, each, device) for program, each in zip(programs, seen, strict=True)]

    dynamic = {position: dims_of(programs[i], name, i) for position, (i, name) in enumerate(passed)}
    runs = pel.jit(function, dynamic=dynamic) if "jit" in mode else function
    pel.clear_plans()
    for call in programs[0].calls:
        for i, program in enumerate(programs if call > 0 else []):
            for name, value in inputs_of(program, call, device).items():
                if (i, name) in captured:
                    inputs[i][name].assign(value)
                else:
                    inputs[i][name] = value
        arguments = [inputs[i][name] for i, name in passed]
        if "plans" in mode and call == 0 and pel.device(device).name != "INTERP":
            choose_plans(runs._bind(*arguments))
        if "verify" in mode and call == 0 and (wrong := pel.verify(runs, *arguments).first_wrong):
            raise WrongKernel(f"{wrong.kernel}: {wrong.detail}")
        results = runs(*arguments)
        if "grad" not in mode:
            results = [given | each for given, each in zip(inputs, results, strict=True)]
        pel.eval(results)
        yield [{name: x.numpy() for name, x in each.items() if isinstance(x, pel.Tensor)} for each in results]
