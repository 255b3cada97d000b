"""How every benchmark is timed and reported."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

REPEATS = 5
HEADER = "| work | peer | peer (s) | ours (s) | ratio |\n" + "| --- " * 5 + "|"


@dataclass(frozen=True)
class Row:
    """Seconds that we and a peer take for the same work."""

    work: str
    peer: str
    peer_seconds: float
    our_seconds: float

    def __str__(self) -> str:
        ratio = self.peer_seconds / self.our_seconds
        return f"| {self.work} | {self.peer} | {self.peer_seconds:.3g} | {self.our_seconds:.3g} | {ratio:.3g}× |"


def median_seconds(
    *calls: Callable[[], object], repeats: int = REPEATS, pause: float = 0.0, warm_up: int = 1
) -> list[float]:
    """Each call's median time after a warm-up. The calls take turns, so a slow spell falls on all alike.

    A `pause` before each call lets torch's threads, which spin for some milliseconds after their work, go idle.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(warm_up + repeats):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(pause)
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[warm_up:]) for taken in times]
