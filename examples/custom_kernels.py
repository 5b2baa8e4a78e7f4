"""Two kernels, each written once for every device: a histogram and a tiled matmul."""

import numpy as np
import pellucid as pel
from pellucid.custom import Array, Builder

BINS = 256
TILE = 16


@pel.kernel
def count_bytes(k: Builder, data: Array, counts: Array) -> None:
    """Each block counts its share in shared memory, and then adds its counts to the result. A thread owns a bin."""
    own = k.shared(BINS, pel.int32)
    own[k.thread()] = 0
    k.barrier()
    with k.loop(k.block() * BINS + k.thread(), data.shape[0], k.blocks[0] * BINS) as i:
        own.atomic("add", data[i], 1)
    k.barrier()
    counts.atomic("add", k.thread(), own[k.thread()])


def histogram(data: pel.Tensor) -> pel.Tensor:
    counts: pel.Tensor = count_bytes(data, out=pel.zeros(BINS, dtype=pel.int32), blocks=8, threads=BINS)
    return counts


@pel.kernel
def multiply_tiles(k: Builder, a: Array, b: Array, c: Array) -> None:
    """A thread owns one element of the result, and its block brings in one tile of each operand at a time."""
    y, x = k.thread(0), k.thread(1)
    row, column = k.block(0) * TILE + y, k.block(1) * TILE + x
    a_tile, b_tile = k.shared((TILE, TILE), pel.float32), k.shared((TILE, TILE), pel.float32)
    total = k.variable(0.0)
    with k.loop(0, a.shape[1], TILE) as start:
        a_tile[y, x] = a.get((row, start + x), outside=0)
        b_tile[y, x] = b.get((start + y, column), outside=0)
        k.barrier()
        with k.loop(TILE) as i:
            total.value = k.fma(a_tile[y, i], b_tile[i, x], total.value)
        k.barrier()
    with k.when((row < c.shape[0]) & (column < c.shape[1])):
        c[row, column] = total.value


def product(a: pel.Tensor, b: pel.Tensor) -> pel.Tensor:
    m, n = a.shape[0], b.shape[1]
    blocks = ((m + TILE - 1) // TILE, (n + TILE - 1) // TILE)
    c: pel.Tensor = multiply_tiles(a, b, out=pel.zeros((m, n)), blocks=blocks, threads=(TILE, TILE))
    return c


matmul = pel.custom_gradient(product, lambda ab, _, seed: (product(seed, ab[1].T), product(ab[0].T, seed)))


def main() -> None:
    random = np.random.default_rng(0)
    data = random.integers(BINS, size=100_000, dtype=np.uint8)
    print("the histogram is NumPy's:", np.array_equal(histogram(pel.asarray(data)).numpy(), np.bincount(data)))
    a, b = random.standard_normal((70, 50), np.float32), random.standard_normal((50, 90), np.float32)
    print("the product's largest error:", np.abs(matmul(pel.asarray(a), pel.asarray(b)).numpy() - a @ b).max())


if __name__ == "__main__":
    main()
