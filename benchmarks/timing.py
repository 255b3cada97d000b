"""How every benchmark is timed and reported."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

REPEATS = 5


@dataclass(frozen=True)
class Row:
    """Seconds that we and a peer take for the same work, with the speed-ups that the project aims for."""

    work: str
    peer: str
    peer_seconds: float
    our_seconds: float
    first_step: float
    target: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.our_seconds


def median_seconds(*calls: Callable[[], object], repeats: int = REPEATS, pause: float = 0.0) -> list[float]:
    """Each call's median time after one warm-up. The calls take turns, so a slow spell falls on all alike.

    A `pause` before each call lets torch's threads, which spin for some milliseconds after their work, go idle.
    """
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(pause)
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]
