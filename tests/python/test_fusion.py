"""Random programs: whatever is fused, split or written in place, the result is NumPy's.

Values are small whole numbers, so that every order of addition gives the same bits.
"""

import math
import random

import numpy as np
import pellucid as pel
import pytest

EXTENTS = [1, 1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 33, 40, 64, 70]
MOST_ELEMENTS = 6000


def random_shape(rng):
    while True:
        shape = tuple(rng.choice(EXTENTS) for _ in range(rng.randint(1, 4)))
        if math.prod(shape) <= MOST_ELEMENTS:
            return shape


def random_slice(rng, extent):
    if rng.random() < 0.4:
        return slice(None)
    first, last = sorted(rng.randint(0, extent) for _ in range(2))
    step = rng.choice([1, 1, 1, 2, -1])
    return slice(first, last + 1, step) if step > 0 else slice(last, None, step)


def refactored(rng, size):
    shape = []
    while size > 1 and len(shape) < 3:
        shape.append(rng.choice([d for d in range(1, size + 1) if size % d == 0]))
        size //= shape[-1]
    return (*shape, size)


def written(x, where, value):
    x = x.copy() if isinstance(x, np.ndarray) else x[...]
    x[where] = value
    return x


class Program:
    """Builds each value twice, lazily in Pellucid and at once in NumPy."""

    def __init__(self, seed, device):
        self.rng, self.data, self.device = random.Random(seed), np.random.default_rng(seed), device
        self.dtype = self.rng.choice([np.float32, np.float32, np.float16, np.int32, np.float64, np.int16])
        self.values, self.steps = [], []
        self.values.append(self.fresh(random_shape(self.rng)))

    def fresh(self, shape, low=-3, high=4, dtype=None):
        array = self.data.integers(low, high, shape).astype(dtype or self.dtype)
        return pel.asarray(array, device=self.device), array

    def beside(self, shape):
        """An operand that broadcasts to the shape: an earlier value if one fits."""
        fitting = [
            value
            for value in self.values
            if value[1].ndim == len(shape) and all(a in (1, b) for a, b in zip(value[1].shape, shape, strict=True))
        ]
        if fitting and self.rng.random() < 0.7:
            return self.rng.choice(fitting)
        return self.fresh([self.rng.choice([1, extent, extent]) for extent in shape])

    def choices(self, shape):
        rng, axis = self.rng, self.rng.randrange(len(shape))
        order = tuple(rng.sample(range(len(shape)), len(shape)))
        axes = tuple(sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape)))))
        where = tuple(random_slice(rng, extent) for extent in shape)
        new, width, other = refactored(rng, math.prod(shape)), rng.choice(EXTENTS), self.beside(shape)
        widths = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in shape]
        picks = self.fresh([width], -shape[axis], max(shape[axis], 1), np.int64)
        return {
            f"permute {order}": (lambda xp, x: xp.permute_dims(x, order),),
            f"reshape {new}": (lambda xp, x: xp.reshape(x, new),),
            f"slice {where}": (lambda xp, x: x[where],),
            f"pad {widths}": (lambda xp, x: xp.pad(x, widths),),
            f"concat {axis}": (lambda xp, x: xp.concat([x, xp.flip(x, axis=axis) + 1], axis=axis),),
            f"take {axis}": (lambda xp, x, i: xp.take(x, i, axis=axis), picks),
            "add": (lambda xp, x, y: x + y, other),
            "multiply": (lambda xp, x, y: x * y, other),
            "select": (lambda xp, x, y: xp.where(x < y, y, -x), other),
            f"sum {axes}": (lambda xp, x: xp.sum(x, axis=axes, keepdims=True, dtype=x.dtype),),
            f"centre {axes}": (lambda xp, x: x - xp.max(x, axis=axes, keepdims=True),),
            f"argmax {axis}": (lambda xp, x: xp.astype(xp.argmax(x, axis=axis, keepdims=True), x.dtype),),
            f"scan {axis}": (lambda xp, x: xp.cumulative_sum(x, axis=axis, dtype=x.dtype),),
            f"sort {axis}": (lambda xp, x: xp.sort(x, axis=axis),),
            f"times {width}": (lambda xp, x, w: x @ w, self.fresh((shape[-1], width))),
            f"times transposed {width}": (lambda xp, x, w: x @ w.T, self.fresh((width, shape[-1]))),
            "gram": (lambda xp, x: x[..., None, :, :] @ x[..., None, :, :].mT if x.ndim == 2 else x + 1,),
            f"write {where}": (lambda xp, x, y: written(x, where, (x + y)[where]), other),
            f"shift {axis}": (
                lambda xp, x: written(
                    x, (slice(None),) * axis + (slice(1, None),), x[(slice(None),) * axis + (slice(None, -1),)]
                ),
            ),
        }

    def grow(self):
        x = self.rng.choice(self.values[-3:])
        name, (function, *operands) = self.rng.choice(list(self.choices(x[1].shape).items()))
        if x[1].size == 0:
            return
        expected = function(np, x[1], *(operand[1] for operand in operands))
        if expected.ndim and expected.size <= 2 * MOST_ELEMENTS and np.all(np.abs(expected.astype(np.float64)) <= 500):
            self.steps.append(f"{x[1].shape} {name}")
            self.values.append((function(pel, x[0], *(operand[0] for operand in operands)), expected))


def check_program(seed, device):
    program = Program(seed, device)
    with np.errstate(all="ignore"):
        for _ in range(program.rng.randint(3, 12)):
            program.grow()
    kept = [value for value in program.values[:-1] if program.rng.random() < 0.25] + program.values[-1:]
    program.values.clear()
    pel.eval([ours for ours, _ in kept])
    for ours, expected in kept:
        np.testing.assert_array_equal(
            ours.numpy(), expected, f"seed {seed}, {program.dtype}: {program.steps}", strict=True
        )


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_random_programs_agree_with_numpy(target, first):
    for seed in range(first, first + 10):
        check_program(seed + 1000 * len(target), target)
