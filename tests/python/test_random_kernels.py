"""Random custom kernels on integers, against their own text run as plain Python, one thread after another."""

import operator
import os
import random
import re
from types import SimpleNamespace

import numpy as np
import pellucid as pel
import pytest

TYPES = ["int8", "uint8", "int32", "uint32", "int64"]
BLOCKS, THREADS, LENGTH, SLOTS = 2, 6, 9, 4
ARGUMENTS = ", ".join(["k", *(f"data_{each}" for each in TYPES), "out", "totals"])
SEEDS = range(*map(int, os.environ.get("PELLUCID_TEST_KERNELS", "0:12").split(":")))


class Writer:
    """Writes a kernel without races. A type of None is an index."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.types = self.random.sample(TYPES, 2)
        self.values = [("k.thread()", None), ("k.block()", None)]
        self.lines = [f"def body({ARGUMENTS}):"]
        for each in self.types:
            self.lines += [
                f" variable_{each} = k.variable(1, pel.{each})",
                f" registers_{each} = k.registers({SLOTS}, pel.{each})",
                f" shared_{each} = k.shared({THREADS}, pel.{each})",
            ]
        self.block(1, together=True, count=8)
        for slot, each in enumerate(self.types):
            self.lines.append(f" totals.atomic('add', {slot}, variable_{each}.value.astype(pel.int32))")

    def number(self, dtype):
        small = [0, 1, 2, 3, 4, 7, 8, 100] + ([] if dtype and dtype[0] == "u" else [-1, -2, -5])
        return self.random.choice(small + ([np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype else []))

    def slot(self, count=SLOTS):
        return f"{self.value(self.random.choice([None, *self.types]), 1)} % {count}"

    def own(self):
        return f"out[k.block(), k.thread(), {self.slot()}]"

    def leaf(self, dtype):
        named = [name for name, kind in self.values if kind == dtype]
        if dtype is None or (named and self.random.random() < 0.4):
            return self.random.choice(named)
        ways = [
            lambda: f"variable_{dtype}.value",
            lambda: f"data_{dtype}[k.thread()]",
            lambda: f"data_{dtype}.get({self.value(None, 2)}, outside={self.number(dtype)})",
            lambda: f"registers_{dtype}[{self.slot()}]",
            lambda: f"{self.own()}.astype(pel.{dtype})",
            lambda: f"{self.value(self.random.choice([None, *self.types]), 1)}.astype(pel.{dtype})",
        ]
        return self.random.choice(ways if self.random.random() < 0.4 else ways[:3])()

    def operand(self, dtype, depth):
        return self.number(dtype) if self.random.random() < 0.5 else self.value(dtype, depth)

    def value(self, dtype, depth=3):
        if depth == 0 or self.random.random() < 0.2:
            return self.leaf(dtype)
        a, b = self.value(dtype, depth - 1), self.operand(dtype, depth - 1)
        ways = [
            *[lambda: f"({a} {self.random.choice(['+', '-', '*', '//', '%', '&', '|', '^'])} {b})"] * 5,
            lambda: f"({b} {self.random.choice(['-', '//', '%'])} {a})",
            lambda: f"({a} {self.random.choice(['<<', '>>'])} {self.random.randrange(8)})",
            lambda: f"({self.random.choice(['-', '~', 'abs'])}({a}))",
            lambda: f"k.{self.random.choice(['minimum', 'maximum'])}({a}, {b})",
            lambda: f"k.where({self.condition()}, {a}, {b})",
        ]
        return self.random.choice(ways)()

    def condition(self):
        dtype = self.random.choice([None, None, *self.types])
        relation = self.random.choice(["<", "<=", ">", ">=", "==", "!="])
        test = f"({self.value(dtype, 1)} {relation} {self.operand(dtype, 0)})"
        return f"({test} {self.random.choice('&|^')} {self.condition()})" if self.random.random() < 0.25 else test

    def block(self, level, together, count=3):
        """`together` says that all threads of a block get here equally often, so that they may wait for each other."""
        outer = list(self.values)
        for _ in range(self.random.randint(count // 2, count)):
            self.statement(level, together)
        self.values = outer

    def statement(self, level, together):
        def add(*lines):
            self.lines += [" " * level + line for line in lines]

        name, dtype = f"v{len(self.lines)}", self.random.choice(self.types)
        kinds = ["name", "index", "variable", "register", "store", "store", "atomic"]
        match self.random.choice(kinds + ["exchange"] * together + ["when", "loop"] * 2 * (level < 4)):
            case "name":
                add(f"{name} = {self.value(dtype, self.random.randrange(3))}")
                self.values.append((name, dtype))
            case "index":
                add(f"{name} = {self.value(None, 2)} % 11 - 3")
                self.values.append((name, None))
            case "variable":
                add(f"variable_{dtype}.value = {self.value(dtype)}")
            case "register":
                add(f"registers_{dtype}[{self.slot()}] = {self.value(dtype)}")
            case "store":
                own = self.own()
                add(f"{own} = {own} * 3 + {self.value(self.random.choice([None, dtype]))}.astype(pel.int64)")
            case "atomic":
                add(f"totals.atomic('add', {self.slot()}, {self.value(dtype)}.astype(pel.int32))")
            case "exchange":
                add(f"shared_{dtype}[k.thread()] = {self.value(dtype)}", "k.barrier()")
                add(f"{name} = shared_{dtype}[{self.slot(THREADS)}]", "k.barrier()")
                self.values.append((name, dtype))
            case "when":
                uniform = self.random.random() < 0.2
                add(f"with k.when({'k.block() == 1' if uniform else self.condition()}):")
                self.block(level + 1, together and uniform)
                if self.random.random() < 0.5:
                    add("with k.otherwise():")
                    self.block(level + 1, together and uniform)
            case "loop":
                uniform = self.random.random() < 0.5
                start = self.random.choice([0, -2, "k.block()"]) if uniform else f"{self.value(None, 1)} % 4 - 1"
                stop = self.random.choice([0, 1, 3, "k.block() * 3"]) if uniform else self.slot(5)
                add(f"with k.loop({start}, {stop}, {self.random.choice([1, 1, 2, 3])}) as {name}:")
                self.values.append((name, None))
                self.block(level + 1, together and uniform)
                self.values.pop()


class Integer:
    """Python's own arithmetic, wrapped to a type."""

    def __init__(self, value, dtype=None):
        self.dtype, self.number = dtype, int(value)
        if dtype:
            limits = np.iinfo(dtype)
            self.number = (self.number - limits.min) % 2**limits.bits + limits.min

    def __index__(self):
        return self.number

    def astype(self, dtype):
        return Integer(self, str(dtype))


def lifted(function):
    return lambda *xs: Integer(function(*map(int, xs)), next(x.dtype for x in xs if isinstance(x, Integer)))


DIVISIONS = {"floordiv": lambda a, b: b and a // b, "mod": lambda a, b: b and a % b}
for op in "add sub mul floordiv mod and or xor lshift rshift neg invert abs".split():
    forward = lifted(DIVISIONS.get(op) or getattr(operator, f"__{op}__"))
    setattr(Integer, f"__{op}__", forward)
    setattr(Integer, f"__r{op}__", lambda a, b, forward=forward: forward(b, a))
for op in "lt le gt ge eq ne".split():
    setattr(Integer, f"__{op}__", lambda a, b, op=op: getattr(operator, op)(int(a), int(b)))


class Memory:
    def __init__(self, array):
        self.array, self.dtype = array, array.dtype.name

    def __getitem__(self, at):
        return Integer(self.array[at], self.dtype)

    def __setitem__(self, at, value):
        self.array[at] = int(Integer(value, self.dtype))

    def get(self, at, outside):
        return self[at] if 0 <= int(at) < len(self.array) else Integer(outside, self.dtype)

    def atomic(self, how, at, value):
        self[at] = getattr(operator, how)(self[at], value)


def defined(text):
    scope = {"pel": pel, "Integer": Integer}
    exec(text, scope)
    return scope["body"]


def run_as_python(text, arrays):
    text = re.sub(r"with k.loop(.*) as (\w+):", r"for \2 in map(Integer, range\1):", text)
    text = text.replace("with k.when", "if ").replace("with k.otherwise()", "else").replace("k.barrier()", "yield")
    body = defined(text + "\n yield")

    def thread(block, index, shared):
        k = SimpleNamespace(
            block=lambda: Integer(block),
            thread=lambda: Integer(index),
            variable=lambda initial, dtype: SimpleNamespace(value=Integer(initial, str(dtype))),
            registers=lambda count, dtype: Memory(np.zeros(count, str(dtype))),
            shared=lambda count, dtype: shared.setdefault(dtype, Memory(np.zeros(count, str(dtype)))),
            minimum=lifted(min),
            maximum=lifted(max),
            where=lifted(lambda test, a, b: a if test else b),
        )
        return body(k, *map(Memory, arrays))

    for block in range(BLOCKS):
        shared = {}
        list(zip(*(thread(block, index, shared) for index in range(THREADS)), strict=True))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_kernel_does_what_its_text_says(seed, target):
    text = "\n".join(Writer(seed).lines)
    draws = np.random.default_rng(seed)
    data = []
    for each in TYPES:
        limits = np.iinfo(each)
        pool = [limits.min, limits.max, 0, 1, 2, 5, max(limits.min, -1), *draws.integers(limits.min, limits.max, 3)]
        data.append(draws.choice(np.array(pool, each), LENGTH))
    expected = [np.ones((BLOCKS, THREADS, SLOTS), np.int64), np.zeros(SLOTS, np.int32)]
    *inputs, out, totals = (pel.asarray(each.copy(), device=target) for each in data + expected)

    run_as_python(text, data + expected)
    results = pel.kernel(defined(text))(*inputs, out=[out, totals], blocks=BLOCKS, threads=THREADS)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), wanted, err_msg=text)
