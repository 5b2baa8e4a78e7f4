"""How contenders are timed: in turns, on the same inputs, by their medians."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

# Runs the work that many times and waits for it.
Contender = Callable[[int], object]

OURS = "pellucid"


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    shape: str
    seconds: dict[str, float]
    work: float  # 0 if the figures are shown as they are, and not as rates.
    unit: str
    drawn: bool = False

    @property
    def peer(self) -> str:
        return min((name for name in self.seconds if name != OURS), key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.peer] / self.seconds[OURS]

    def row(self) -> str:
        ours, theirs = (
            self.work / self.seconds[name] if self.work else self.seconds[name] for name in (OURS, self.peer)
        )
        shape = self.shape + (" (drawn)" if self.drawn else "")
        return f"{self.name:19}{shape:34}{ours:9.4g}{theirs:9.4g} {self.unit:9}{self.peer:15}{self.ratio:5.2f}"


HEADER = f"{'case':19}{'shape':34}{'ours':>9}{'peer':>9} {'':9}{'fastest peer':15}ratio"


def geometric_mean(name: str, results: Sequence[Result]) -> Result:
    ratio = statistics.geometric_mean(each.ratio for each in results)
    return Result(name, f"geometric mean of {len(results)}", {OURS: 1, results[0].peer: ratio}, 0, "")


def medians(contenders: Mapping[str, Contender], *, rounds: int, sample: float, pause: float) -> dict[str, float]:
    """Seconds a run. Each sample lasts about `sample` seconds, after a `pause` in which others' threads fall asleep."""

    def timed(contender: Contender, count: int) -> float:
        start = time.perf_counter()
        contender(count)
        return (time.perf_counter() - start) / count

    counts = {}
    for name, contender in contenders.items():
        contender(2)
        counts[name] = math.ceil(sample / timed(contender, 2))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(pause)
            contender(1)
            samples[name].append(timed(contender, counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def repeat(work: Callable[[], object], wait: Callable[[object], object] = lambda _: None) -> Contender:
    def run(count: int) -> None:
        for _ in range(count - 1):
            work()
        wait(work())

    return run
