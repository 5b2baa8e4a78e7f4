"""Runs the programs of a range of seeds on a device, and prints each failure as a few lines."""

import argparse
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
from collections import Counter
from typing import Any

import torch

from random_programs.campaign import batches, reports

SECONDS_FOR_A_BATCH = 900


def work(arguments: argparse.Namespace, end: float, connection: Any) -> None:
    """In a process of its own, so that a crash or a hang costs one batch."""
    faulthandler.enable()
    while (seeds := connection.recv()) is not None:
        faulthandler.dump_traceback_later(SECONDS_FOR_A_BATCH, exit=True)
        tally: Counter[str] = Counter()
        for report in reports(seeds, arguments.device, tally, min(arguments.shrink, end - time.monotonic())):
            print(f"{report}\n", flush=True)
        connection.send(tally)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m random_programs", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which no batch is begun")
    parser.add_argument(
        "--shrink", type=float, default=30, help="seconds to shrink a failure, and to end the last batch"
    )
    arguments = parser.parse_args()
    # No program is run twice, so its kernels would only push others out of the cache.
    os.environ.setdefault("PELLUCID_CACHE_MB", "0")
    torch.set_num_threads(1)

    start, tally = time.monotonic(), Counter[str]()
    end = start + arguments.seconds
    waiting = batches(arguments.first, arguments.end)[::-1]
    busy: dict[Any, range] = {}

    def hand_out(connection: Any) -> None:
        seeds = waiting.pop() if waiting and time.monotonic() < end else None
        connection.send(seeds)
        if seeds is not None:
            busy[connection] = seeds

    def start_worker() -> None:
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=work, args=(arguments, end, theirs), daemon=True).start()
        theirs.close()
        hand_out(ours)

    for _ in range(arguments.workers):
        start_worker()
    while busy and time.monotonic() < end + arguments.shrink:
        for connection in multiprocessing.connection.wait(list(busy), timeout=0.5):
            seeds = busy.pop(connection)
            try:
                tally += connection.recv()
                hand_out(connection)
            except (EOFError, ConnectionError):
                print(f"seeds {seeds.start} to {seeds.stop} on {arguments.device}: the process ended\n", flush=True)
                tally["failed"] += 1
        for _ in range(arguments.workers - len(busy) if waiting and time.monotonic() < end else 0):
            start_worker()
    if busy:
        print(f"Time ran out during the batches from the seeds {sorted(seeds.start for seeds in busy.values())}.")
    seconds = time.monotonic() - start
    print(
        f"{tally['programs']} programs from seed {arguments.first} on {arguments.device} in {seconds:.0f} s:"
        f" {tally['failed']} failed, {tally['with fixed sizes']} needed fixed sizes,"
        f" and {tally['judged'] / max(tally['elements'], 1):.0%} of their elements had a bound that tells."
    )
    return 1 if tally["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
