"""What each process of test_collectives.py runs: `python rank_programs.py FUNCTION [ARGUMENTS]`."""

import os
import sys

import ml_dtypes
import numpy as np
import pellucid as pel
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pellucid import distributed as dist
from pellucid import nn, optim

REFERENCES = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}


def everyones(*shape, dtype=np.float32):
    """The operands of all ranks, so that each can work out what it must get."""
    return np.random.default_rng(shape).integers(-100, 100, (dist.world_size(), *shape)).astype(dtype)


def values(device):
    rank, size = dist.rank(), dist.world_size()
    for dtype in (np.float32, np.float64, ml_dtypes.bfloat16, np.int8, np.int32, np.int64, np.uint32, np.uint64, bool):
        every = everyones(2 * size, size, dtype=dtype)
        x = pel.asarray(every[rank], device=device)
        for op in ("max", "min") if dtype is bool else ("sum", "max", "min"):
            wide = every.astype(np.float32) if dtype is ml_dtypes.bfloat16 else every
            expected = REFERENCES[op](wide, axis=0).astype(dtype)
            assert_array_equal(dist.all_reduce(x, op).numpy(), expected, f"{op} of {dtype}", strict=True)
            assert_array_equal(dist.reduce_scatter(x, op).numpy(), np.split(expected, size)[rank], strict=True)
        assert_array_equal(dist.all_gather(x).numpy(), np.concatenate(every), strict=True)
        assert_array_equal(dist.broadcast(x, size - 1).numpy(), every[-1], strict=True)
        assert_array_equal(x.numpy(), every[rank])

    every = everyones(2, size)
    every[-1, 0, 0], every[0, 1, 0] = np.nan, -np.inf
    x = pel.asarray(every[rank], device=device)
    for op, reference in REFERENCES.items():
        assert_allclose(dist.all_reduce(x, op).numpy(), reference(every, axis=0), rtol=1e-6)
    assert_array_equal(dist.all_gather(x, axis=1).numpy(), np.concatenate(every, axis=1))
    assert_array_equal(dist.reduce_scatter(x, axis=-1).numpy(), every.sum(0)[:, rank : rank + 1])
    assert dist.all_gather(pel.zeros((0, 3), device=device)).numpy().shape == (0, 3)
    assert dist.all_reduce(pel.asarray(rank + 1, device=device)).item() == size * (size + 1) // 2
    dist.barrier()


def extremes(device):
    floats, naturals = everyones(6, dtype=np.float64), everyones(6, dtype=np.uint32)
    floats[-1, 0], floats[0, 1], floats[0, 2] = np.nan, -np.inf, -np.nan
    f = pel.jit(lambda *operands: [dist.all_reduce(operands, op) for op in ("max", "min")])
    results = f(*(pel.asarray(every[dist.rank()], device=device) for every in (floats, naturals)))
    for pair, reference in zip(results, (np.max, np.min), strict=True):
        for result, every in zip(pair, (floats, naturals), strict=True):
            assert_array_equal(result.numpy(), reference(every, axis=0))


def captured(device):
    rank, size = dist.rank(), dist.world_size()

    @pel.jit(dynamic={0: {0: pel.Dim("rows", max=16)}})
    def f(x):
        # On the other ranks these two have one operand.
        first, second = (dist.broadcast(x * k if rank == 0 else pel.zeros_like(x)) for k in (2, 3))
        tree = dist.all_reduce({"a": x, "b": [x[0], pel.astype(x, pel.int32)]})
        results = [first, second, dist.reduce_scatter(dist.all_gather(x) + tree["b"][0]), tree["a"], tree["b"][1]]
        return results if rank == 0 else results[::-1]

    f(pel.asarray(everyones(1, 4)[rank], device=device))
    with pel.forbid_compilation():
        for rows in (3, 8):
            every = everyones(rows, 4)
            results = f(pel.asarray(every[rank], device=device))[:: 1 if rank == 0 else -1]
            total = every.sum(0)
            expected = [2 * every[0], 3 * every[0], size * (every[rank] + total[0]), total, total]
            for result, wanted in zip(results, expected, strict=True):
                assert_array_equal(result.numpy(), wanted)


def gradients(device):
    """Each rank's loss is the sum of a result times weights of its own."""
    rank, size = dist.rank(), dist.world_size()
    every = everyones(size, 2)
    every[:, 0, 0] = 7
    x = pel.asarray(every[rank], device=device)

    def check(collective, weights, expected):
        own = pel.asarray(weights[rank], device=device)
        gradient = pel.grad(lambda x: pel.sum(collective(x) * own))
        for f in (gradient, pel.jit(gradient)):
            assert_allclose(f(x).numpy(), expected, rtol=1e-6)

    same, gathered, scattered = everyones(size, 2) + 1, everyones(size * size, 2), everyones(1, 2)
    hit = every == every.max(0)
    check(dist.all_reduce, same, same.sum(0))
    check(lambda x: dist.all_reduce(x, "mean"), same, same.mean(0))
    check(lambda x: dist.all_reduce(x, "max"), same, same.sum(0) * hit[rank] / hit.sum(0))
    check(dist.all_gather, gathered, np.split(gathered.sum(0), size)[rank])
    check(dist.reduce_scatter, scattered, np.concatenate(scattered))
    check(lambda x: dist.reduce_scatter(x, "max"), scattered, np.concatenate(scattered) * hit[rank] / hit.sum(0))
    check(lambda x: dist.broadcast(x, size - 1), same, same.sum(0) * (rank == size - 1))


class Net(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(6, 6) for _ in range(3)]

    def forward(self, x):
        for layer in self.layers:
            x = pel.tanh(layer(x))
        return x


def training(device):
    """In several buckets, against this process alone with all the data."""
    rank = dist.rank()
    pel.random.seed(rank)
    shared, alone = Net().to(device), Net().to(device)
    dist.broadcast_state(shared)
    alone.load_state_dict(shared.state_dict())

    def stepper(model, average):
        optimizer = optim.SGD(model, lr=0.1, momentum=0.9)
        return pel.jit(
            lambda x: optimizer.step(average(nn.value_and_grad(model, lambda: pel.mean(model(x) ** 2))()[1]))
        )

    step = stepper(shared, lambda grads: dist.average_gradients(shared, grads, bucket_bytes=100))
    step_alone = stepper(alone, lambda grads: grads)
    pel.record_decisions(4096)
    for batch in np.moveaxis(everyones(3, 4, 6) / 50, 1, 0):
        own = pel.asarray(batch[rank], device=device)
        step(dist.shard(own, [device]))
        step_alone(pel.asarray(np.concatenate(batch), device=device))
    assert [each.chose for each in pel.decisions() if "bucket" in each.chose] == ["a bucket of 2 tensors"] * 3
    for name, value in shared.state_dict().items():
        assert_allclose(value.numpy(), alone.state_dict()[name].numpy(), rtol=1e-5, atol=1e-6)
        assert (dist.all_gather(value[None]).numpy() == value.numpy()).all()


def tensor_parallel(device):
    """Each rank has some of the hidden units. Its weights are constants, which are packed once."""
    rank = dist.rank()
    up, down, x = everyones(64, 32) / 500, everyones(48, 64) / 500, everyones(40, 32)[0] / 50
    own_up, own_down = pel.asarray(up[rank], device=device), pel.asarray(down[rank], device=device)
    mlp = pel.jit(lambda x: pel.tanh(dist.all_reduce(nn.linear(nn.relu(nn.linear(x, own_up)), own_down))))
    expected = np.tanh(np.maximum(x @ np.concatenate(up).T, 0) @ np.concatenate(down, axis=1).T)
    assert_allclose(mlp(pel.asarray(x, device=device)).numpy(), expected, atol=1e-5)


def mistakes(device):
    rank, size = dist.rank(), dist.world_size()
    x = pel.asarray(everyones(size + 1)[rank], device=device)
    for call, message in {
        lambda: dist.all_reduce(x[: 1 + (rank == 1)]): r"rank 1 calls all_reduce \(add\) on 2 elements of float32",
        lambda: dist.all_gather(x) if rank else dist.barrier(): "rank 0 is at a barrier",
        lambda: dist.broadcast(x, rank): "broadcast from rank 0",
        lambda: dist.broadcast(x, size): "the root is",
        lambda: dist.reduce_scatter(x): "does not divide",
        lambda: dist.all_reduce(x > 0): "bools",
        lambda: dist.all_reduce(x, "median"): "median",
        lambda: dist.all_reduce([x, 1.0]): "takes tensors",
        lambda: dist.average_gradients(Net(), {"other": x}): "no parameter other",
        lambda: pel.jit(lambda: dist.barrier())(): "would not repeat",
        lambda: pel.export(lambda y: dist.all_gather(y), x, output=os.devnull): "calls all_gather",
        lambda: pel.export(pel.exp, x.to("cpu:0,cpu:1"), output=os.devnull): "runs on the group",
    }.items():
        with pytest.raises(pel.Error, match=message):
            call()
    assert_array_equal(dist.all_reduce(x).numpy(), everyones(size + 1).sum(0))


def everything(device):
    assert (dist.world_size(), dist.local_rank()) == (3, dist.rank())
    for part in (values, extremes, captured, gradients, training, mistakes):
        part(device)
    training("interp:1,interp:2")


def staged(device):
    pel.record_decisions(4096)
    every = everyones(5)
    assert_array_equal(dist.all_reduce(pel.asarray(every[dist.rank()], device=device)).numpy(), every.sum(0))
    print([each.chose for each in pel.decisions() if each.site == "collective"])


def compiled(device):
    staged(device)
    for part in (
        (values, extremes, captured, gradients, training)
        if device == "cuda"
        else (extremes, captured, training, tensor_parallel)
    ):
        part(device)


def beside_mpi4py(level):
    import mpi4py

    mpi4py.rc.thread_level = level
    from mpi4py import MPI

    staged("interp")
    assert (dist.rank(), dist.world_size()) == (MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
    assert MPI.COMM_WORLD.allreduce(1) == dist.world_size()


def leaves(how):
    x = pel.asarray(np.ones(4, np.float32), device="cpu")
    dist.all_reduce(x)
    if dist.rank() == 1:
        {"raises": lambda: 1 / 0, "returns": sys.exit, "crashes": os.abort}[how]()
    dist.all_reduce(x)
    print("it went on")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print(f"rank {dist.rank()} is done", flush=True)
