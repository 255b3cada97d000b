"""The level that a small share of many maps' voxels exceed, without holding them all."""

import math

import numpy as np


class UpperTail:
    """Keeps the highest scores of at most `capacity` voxels: enough to find the level that marks `share` of them."""

    def __init__(self, share: float, capacity: int) -> None:
        self._share, self._kept = share, math.ceil(share * capacity) + 1
        self._highest, self._count = np.empty(0, np.float32), 0

    def add(self, scores: np.ndarray) -> None:
        """`scores` is `[voxels]`."""
        self._count += len(scores)
        pooled = np.concatenate([self._highest, scores])
        self._highest = pooled if len(pooled) <= self._kept else np.partition(pooled, -self._kept)[-self._kept :].copy()

    def threshold(self) -> tuple[float, float]:
        """The lowest score that at most `share` of the voxels exceed, and the share that do. Ties make it smaller."""
        rank = min(math.floor(round(self._share * self._count, 6)) + 1, self._count)
        level = np.partition(self._highest, -rank)[-rank]
        return float(level), np.count_nonzero(self._highest > level) / self._count
