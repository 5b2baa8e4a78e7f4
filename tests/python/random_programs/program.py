"""A program: a few lines of Python that mean the same with Pellucid and with the reference.

    # jit dynamic
    a = 3, 5
    x0 = data(7, "float32", (a, 4), "normal")
    v1 = xp.exp(x0)
    x0[:, 1] = 2
    return v1

The first line says how it runs, in the words of MODES. Single letters are sizes, with a value for each call. Each `x`
is an input, which is made outside the function. Each `v` is computed inside it.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

MODES = {
    "jit": "it is captured, and called twice with other data",
    "dynamic": "a size with two values is a Dim",
    "captured": "every other input is no argument, but a tensor that the function captures",
    "plans": "each kernel has a random one of the plans that its family offers",
    "verify": "verify checks each kernel too",
    "grad": "the first result is differentiated by every float input",
}
FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
VARIABLE = re.compile(r"\b[xv]\d+\b")
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 300.0, -300.0, 1e-4]


def numpy_type(name: str) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def draw_data(call: int, seed: int, dtype: str, shape: tuple[int, ...], kind: str | int) -> np.ndarray:
    """Values that are "normal", "whole" (small integers), "extreme", or positions in an axis of that extent."""
    random = np.random.default_rng([call, seed])
    low = 0 if dtype.startswith("u") else -1
    if not isinstance(kind, str):
        values = random.integers(low * kind, kind, shape)
    elif dtype == "bool":
        values = random.random(shape) < (0.5 if kind == "normal" else 0.9)
    elif kind == "whole":
        values = random.integers(3 * low, 4, shape)
    elif dtype in FLOATS:
        share = random.choice([0.02, 0.3]) if kind == "extreme" else 0
        values = np.where(random.random(shape) < share, random.choice(SPECIAL, shape), random.standard_normal(shape))
    elif kind == "extreme":
        limits = np.iinfo(dtype)
        edges = np.array([limits.min, limits.max, limits.min + 1, limits.max - 1, low, 0, 1], dtype)
        anywhere = random.integers(limits.min, limits.max, shape, dtype)
        values = np.where(random.random(shape) < 0.4, random.choice(edges, shape), anywhere)
    else:
        values = random.integers(40 * low, 41, shape)
    return np.asarray(values).astype(numpy_type(dtype))


@functools.lru_cache(maxsize=1024)
def compiled(line: str) -> Any:
    return compile(line, line, "exec")


def execute(lines: tuple[str, ...] | list[str], names: dict[str, Any]) -> None:
    for line in lines:
        exec(compiled(line), names)


def variables_of(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in names.items() if VARIABLE.fullmatch(name)}


@dataclass(frozen=True)
class Program:
    mode: tuple[str, ...]
    sizes: dict[str, tuple[int, ...]]
    inputs: tuple[str, ...]
    body: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def calls(self) -> range:
        return range(2 if "jit" in self.mode else 1)

    def sizes_in(self, call: int) -> dict[str, int]:
        return {name: values[call % len(values)] for name, values in self.sizes.items()}

    def float_inputs(self) -> list[str]:
        return [line.split()[0] for line in self.inputs if re.match(r'x\d+ = data\(\d+, "b?float', line)]

    def dynamic_axes(self, name: str) -> dict[int, str]:
        """The axes of an input whose size differs between the calls."""
        shape = re.search(rf"^{name} = data\(.*?\((.*?)\)", "\n".join(self.inputs), re.MULTILINE)
        extents = [each.strip() for each in shape[1].split(",")] if shape and "dynamic" in self.mode else []
        return {axis: size for axis, size in enumerate(extents) if len(self.sizes.get(size, ())) > 1}

    def __str__(self) -> str:
        sizes = [f"{name} = {', '.join(map(str, values))}" for name, values in self.sizes.items()]
        mode = " ".join(self.mode) or "lazy"
        return "\n".join([f"# {mode}", *sizes, *self.inputs, *self.body, f"return {', '.join(self.results)}"])

    @staticmethod
    def parse(text: str) -> "Program":
        first, *lines, last = (line.strip() for line in text.strip().splitlines())
        sizes = [line for line in lines if re.match(r"[a-z] = ", line)]
        inputs = [line for line in lines if re.match(r"x\d+ = ", line)]
        return Program(
            mode=tuple(word for word in first.split() if word in MODES),
            sizes={line[0]: tuple(map(int, line[4:].split(","))) for line in sizes},
            inputs=tuple(inputs),
            body=tuple(line for line in lines if line not in sizes + inputs),
            results=tuple(VARIABLE.findall(last)),
        )

    def with_fixed_sizes(self) -> "Program":
        """With no dynamic axis, and with its integer arguments written into the statements."""
        integers = dict(re.findall(r"^(x\d+) = (\d+)$", "\n".join(self.inputs), re.MULTILINE))
        return Program(
            mode=tuple(word for word in self.mode if word != "dynamic"),
            sizes=self.sizes,
            inputs=tuple(line for line in self.inputs if line.split()[0] not in integers),
            body=tuple(VARIABLE.sub(lambda name: integers.get(name[0], name[0]), line) for line in self.body),
            results=self.results,
        )

    def pruned(self) -> "Program":
        """Without what neither a result nor a write to an input needs."""
        needed, body = set(self.results), []
        for line in reversed(self.body):
            target, *operands = VARIABLE.findall(line)
            if target in needed or target.startswith("x"):
                needed.update([target, *operands])
                body.insert(0, line)
        inputs = tuple(line for line in self.inputs if line.split()[0] in needed)
        letters = set(re.findall(r"\b[a-z]\b", " ".join(inputs)))
        sizes = {name: values for name, values in self.sizes.items() if name in letters}
        return Program(self.mode, sizes, inputs, tuple(body), self.results)
