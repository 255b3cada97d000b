"""Dice at the one threshold that is best for a whole data set. It is an oracle, as the lesion masks choose it.

Each scan leaves a short curve of its Dice against the threshold, so no map is held or read again.
"""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

STEP = 0.001
"""The curves' resolution. A value that is read from one is within 0.004 of the exact Dice at that threshold."""


@dataclass(frozen=True, eq=False)
class DiceCurve:
    """The `dice` of the voxels that reach each of the ascending `levels`. Both are float32 `[points]`."""

    levels: np.ndarray
    dice: np.ndarray

    @classmethod
    def of(cls, positives: np.ndarray, negatives: np.ndarray, missed: int = 0) -> Self:
        """From lesion scores `[p]` and healthy scores `[n]`, which it sorts. `missed` lesion voxels have no score."""
        positives.sort()
        negatives.sort()
        p, n = len(positives) + missed, len(negatives)
        # From one level to the next, neither Dice's numerator nor its denominator changes by much more than a step.
        false = np.geomspace(p + 1, p + n, math.ceil(math.log1p(n / p) / STEP) + 1).round().astype(int) - p if n else []
        levels = np.union1d(positives[:: max(1, int(STEP * p))], negatives[n - np.asarray(false, int)])
        levels = np.union1d(levels, positives[-1:])
        true = len(positives) - np.searchsorted(positives, levels)
        dice = 2 * true / (true + n - np.searchsorted(negatives, levels) + p)
        kept = np.diff(np.ceil(dice / STEP), append=0) != 0
        return cls(levels[kept].astype(np.float32), dice[kept].astype(np.float32))

    def at(self, thresholds: np.ndarray) -> np.ndarray:
        return np.append(self.dice, 0)[np.searchsorted(self.levels, thresholds)]

    def to_json(self) -> str:
        return base64.b64encode(np.stack([self.levels, self.dice]).astype("<f4").tobytes()).decode()

    @classmethod
    def from_json(cls, stored: str) -> Self:
        return cls(*np.frombuffer(base64.b64decode(stored), "<f4").reshape(2, -1))


def best_threshold(curves: Sequence[DiceCurve]) -> tuple[float, list[float]]:
    """The threshold with the highest mean Dice over the scans, and each scan's Dice there.

    Without a scored lesion voxel in any of them, the threshold is NaN.
    """
    levels = np.concatenate([curve.levels for curve in curves])
    if not levels.size:
        return math.nan, [0.0] * len(curves)
    # Coming down from above all scores, the sum of the curves changes at each level by its own curve's step.
    steps = np.concatenate([-np.diff(curve.dice.astype(np.float64), append=0) for curve in curves])
    distinct, place = np.unique(levels, return_inverse=True)
    best = distinct[::-1][np.cumsum(np.bincount(place, steps)[::-1]).argmax()]
    return float(best), [float(curve.at(best)) for curve in curves]
