"""From a seed to a program."""

import contextlib
import random

from random_programs import idioms, reference  # noqa: F401 (It adds to the weights.)
from random_programs.builder import Builder, Rejected
from random_programs.program import VARIABLE, Program
from random_programs.statements import WEIGHTS

# So many neighbouring seeds have one mode, and so can share an evaluation and a run of the toolchain.
BATCH = 8


def mode_of(seed: int) -> tuple[str, ...]:
    draw = random.Random(f"mode {seed // BATCH}").random
    shares = {"dynamic": 0.35, "captured": 0.3, "plans": 0.5, "verify": 0.2} if draw() < 0.7 else {}
    mode = ["jit"] * bool(shares) + [word for word, share in shares.items() if draw() < share]
    return (*mode, "grad") if draw() < 0.25 else tuple(mode)


def add_loss(g: Builder) -> str:
    x = next((x for x in reversed(g.variables) if x.kind == "f" and x.name.startswith("v")), None)
    if x is None:
        raise Rejected
    loss = g.let(f"xp.sum(xp.multiply({x}, {g.fresh(x.dtype, x.shape, 'whole')}))").name
    shadow = g.names[0][loss].shadow
    if shadow is None or not shadow.requires_grad:
        raise Rejected
    return loss


def attempt(g: Builder) -> Program:
    # A program that leaves most statements out meets the others more often in a row.
    statements = [each for each in WEIGHTS if g.chance(0.5)] if g.chance(0.6) else list(WEIGHTS)
    wanted, added = g.randint(2, 9), 0
    for _ in range(5 * wanted if statements else 0):
        with contextlib.suppress(Rejected):
            g.choices(statements, [WEIGHTS[each] for each in statements])[0](g)
            added += 1
        if added == wanted:
            break
    if not g.body or added < 2:
        raise Rejected
    used = {name for line in g.body for name in VARIABLE.findall(line)[1:]}
    results = [x.name for x in g.variables if x.name.startswith("v") and (x.name not in used or g.chance(0.1))][-3:]
    program = g.program([add_loss(g), *results[-1:]] if "grad" in g.mode else results or [g.variables[-1].name])
    try:
        for call in program.calls:
            reference.run(program, call)
    except reference.REFUSALS as error:
        raise Rejected from error
    return program


def generate(seed: int) -> Program:
    seeds = random.Random(seed)
    while True:
        with contextlib.suppress(Rejected):
            return attempt(Builder(seeds.getrandbits(64), mode_of(seed)))
