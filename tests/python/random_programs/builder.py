"""The program that is being written: its variables so far, and new inputs on demand."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from random_programs import reference
from random_programs.program import FLOATS, INTEGERS, Program

Extent = tuple[int, ...]  # Its value in each call.
SMALL = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9)
EDGES = (12, 15, 16, 16, 17, 24, 31, 32, 32, 33, 48, 63, 64, 64, 65, 96, 127, 128, 128, 129, 255, 256, 257)
LONG = (511, 512, 1000, 1024, 1025, 2049, 4096, 4099, 20000)
# The reference computes a result before `run` sees that it does not fit, so no statement may ask for more than this.
MOST_TRIED = 2**25
TYPES = {"f": FLOATS, "i": INTEGERS, "b": ("bool",)}


class Rejected(Exception):
    """This statement does not fit the program. Another is tried."""


@dataclass
class Variable:
    name: str
    dtype: str
    shape: list[Extent]

    rank = property(lambda self: len(self.shape))
    kind = property(lambda self: next(kind for kind, types in TYPES.items() if self.dtype in types))

    def __str__(self) -> str:
        return self.name

    def least(self, axis: int) -> int:
        return min(self.shape[axis])


def listed(items: Sequence[Any]) -> str:
    return f"({', '.join(map(str, items))}{',' if len(items) == 1 else ''})"


class Builder(random.Random):
    def __init__(self, seed: int, mode: tuple[str, ...]) -> None:
        super().__init__(seed)
        self.mode = mode
        self.calls = 2 if "dynamic" in mode else 1
        self.most_elements = self.choice([300, 300, 3000, 3000, 30000])
        self.sizes = {name: self.new_size() for name in "abcd"}
        self.float_type = self.choice(["float32"] * 5 + ["bfloat16", "bfloat16", "float16", "float64"])
        self.kinds = "f" if "grad" in mode else self.choice(["f", "f", "f", "i", "ffib"])
        self.data = self.choice([["normal"], ["normal", "whole"], ["whole"], ["normal", "whole", "extreme"]])
        self.inputs: list[str] = []
        self.body: list[str] = []
        self.variables: list[Variable] = []
        self.names = [reference.namespace({n: x[i] for n, x in self.sizes.items()}, i) for i in range(self.calls)]

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def word(self, words: str) -> str:
        return self.choice(words.split())

    def new_size(self) -> Extent:
        pools = {300: [SMALL] * 4 + [EDGES], 3000: [SMALL, EDGES], 30000: [SMALL, EDGES, EDGES, EDGES, LONG]}
        pool = self.choice(pools[self.most_elements])
        if self.calls == 2 and self.chance(0.5):
            return self.choice(pool), self.choice(self.choice([pool, SMALL]))
        return self.fixed(self.choice(pool))

    def fixed(self, *choices: int) -> Extent:
        return (self.choice(choices),) * self.calls

    def size(self) -> Extent:
        return self.choice(list(self.sizes.values()))

    def elements(self, shape: Sequence[Extent]) -> int:
        return max(math.prod(x[call] or 1 for x in shape) for call in range(self.calls))

    def fits(self, shape: Sequence[Extent]) -> bool:
        return self.elements(shape) <= self.most_elements

    def values(self, operand: Variable | str) -> list[np.ndarray]:
        """Of a variable or a number, in each call."""
        found = [names.get(str(operand), operand) for names in self.names]
        return [x.wide if isinstance(x, reference.Value) else np.asarray(float(x)) for x in found]

    def spelled(self, extent: Extent) -> str:
        names = [name for name, values in self.sizes.items() if values == extent]
        if not names and len(set(extent)) > 1:
            raise Rejected
        return names[0] if names else str(extent[0])

    def dtype(self, kinds: str = "fib") -> str:
        kind = self.choice([kind for kind in self.kinds if kind in kinds] or kinds)
        return self.float_type if kind == "f" and self.chance(0.85) else self.choice(TYPES[kind])

    def run(self, line: str, is_input: bool = False) -> None:
        """Adds a line, if the reference can run it."""
        trials = [
            {n: reference.Value(**vars(x)) if isinstance(x, reference.Value) else x for n, x in names.items()}
            for names in self.names
        ]
        try:
            for names in trials:
                reference.run_lines([line], names, is_input and "grad" in self.mode)
        except reference.REFUSALS as error:
            raise Rejected from error
        name = line.split()[0]
        if name not in self.names[0] and isinstance(trials[0].get(name), reference.Value):
            shape = list(zip(*(names[name].shape for names in trials), strict=True))
            if not self.fits(shape) or len(shape) > 5:
                raise Rejected
            self.variables.append(Variable(name, trials[0][name].dtype, shape))
        self.names = trials
        (self.inputs if is_input else self.body).append(line)

    def input(self, expression: str) -> str:
        name = f"x{len(self.inputs)}"
        self.run(f"{name} = {expression}", is_input=True)
        return name

    def let(self, expression: str) -> Variable:
        self.run(f"v{len(self.body)} = {expression}")
        return self.variables[-1]

    def drawn(self, dtype: str, shape: Sequence[Extent], kind: str | Extent | None = None) -> str:
        """An expression for new data. An extent as its kind asks for positions in such an axis."""
        if not self.fits(shape):
            raise Rejected
        text = self.spelled(kind) if isinstance(kind, tuple) else f'"{kind or self.choice(self.data)}"'
        return f'data({self.randrange(1000)}, "{dtype}", {listed([self.spelled(x) for x in shape])}, {text})'

    def fresh(self, dtype: str, shape: Sequence[Extent], kind: str | Extent | None = None) -> Variable:
        self.input(self.drawn(dtype, shape, kind))
        return self.variables[-1]

    def pick(self, kinds: str = "fib", rank: int = 0, most: int = 5) -> Variable:
        """Mostly a recent variable, so that chains grow."""
        found = [x for x in self.variables if x.kind in kinds and rank <= x.rank <= most]
        if found and self.chance(0.92):
            return found[-1] if self.chance(0.6) else self.choice(found)
        count = min(most, max(rank, self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4])))
        return self.fresh(self.dtype(kinds), [self.size() for _ in range(count)])

    def shaped(self, dtype: str, *shape: Extent) -> Variable:
        """An operand of that shape: an earlier one, a new one, or a view of a new one."""
        found = [x for x in self.variables if x.dtype == dtype and x.shape == list(shape)]
        if found and self.chance(0.4):
            return self.choice(found)
        if len(shape) > 1 and self.chance(0.3):
            i, j = self.sample(range(len(shape)), 2)
            swapped = [shape[{i: j, j: i}.get(axis, axis)] for axis in range(len(shape))]
            return self.let(f"xp.swapaxes({self.fresh(dtype, swapped)}, {i}, {j})")
        if shape and len(set(shape[-1])) == 1 and self.chance(0.1):
            skipped = self.choice([1, 8])
            return self.let(f"{self.fresh(dtype, [*shape[:-1], self.fixed(shape[-1][0] + skipped)])}[..., {skipped}:]")
        return self.fresh(dtype, shape)

    def broadcasts(self, x: Variable, y: Variable) -> bool:
        pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
        if not all(a == b or self.fixed(1) in (a, b) for a, b in pairs):
            return False
        return math.prod(np.broadcast_shapes(*([max(*e, 1) for e in z.shape] for z in (x, y)))) <= self.most_elements

    def within(self, shape: Sequence[Extent]) -> list[Extent]:
        """A shape that broadcasts to this one."""
        kept = shape[self.randint(0, len(shape)) :] if self.chance(0.3) else shape
        return [self.fixed(1) if self.chance(0.2) else extent for extent in kept]

    def partner(self, x: Variable, kinds: str = "fib") -> Variable:
        found = [y for y in self.variables if y.kind in kinds and self.broadcasts(x, y)]
        if found and self.chance(0.65):
            return self.choice(found)
        dtype = x.dtype if x.kind in kinds and self.chance(0.75) else self.dtype(kinds)
        shape = [self.size() if extent == self.fixed(1) else extent for extent in x.shape]
        return self.shaped(dtype, *self.within(shape))

    def number(self, x: Variable) -> str:
        """A constant that the type of x holds, or such a number as an argument."""
        words = {"f": "0 1 2 3 -1 0.5 -2.5 0.0 1.0 0.125", "i": "0 1 2 3 5 7 8 64 127 -1 -3", "b": "True False"}
        text = self.word("inf -inf nan" if x.kind == "f" and self.chance(0.06) else words[x.kind])
        text = text.lstrip("-") if x.dtype.startswith("u") else text
        return self.input(text) if x.kind != "b" and self.chance(0.15) else text

    def axis(self, x: Variable) -> int:
        return self.randrange(-x.rank, x.rank)

    def axes(self, x: Variable) -> str:
        if x.rank == 0 or self.chance(0.15):
            return "None"
        return str(self.axis(x)) if self.chance(0.7) else listed(self.sample(range(x.rank), self.randint(0, x.rank)))

    def program(self, results: Sequence[str]) -> Program:
        sizes = {name: values if len(set(values)) > 1 else values[:1] for name, values in self.sizes.items()}
        return Program(self.mode, sizes, tuple(self.inputs), tuple(self.body), tuple(results)).pruned()
