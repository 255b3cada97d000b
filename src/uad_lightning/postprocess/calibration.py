"""Judging a scan against held-out controls, by split conformal prediction."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.findings import Verdict

COLOUR_PERCENTILE = 99.5
HEADROOM = 2.0


def control_levels(scores: np.ndarray, mask: np.ndarray) -> tuple[float, float]:
    """The median and the 99.5th percentile of one control's brain, from which `Calibration.of` makes a colour scale."""
    usual, high = np.percentile(scores[mask], [50, COLOUR_PERCENTILE]).tolist()
    return usual, high


@dataclass(frozen=True)
class Calibration:
    """The `statistics` of n controls, and the scores at which colours start and saturate.

    A scan with the statistic s has p = (1 + #{sᵢ ≥ s}) / (n + 1). If it is healthy and exchangeable with the controls,
    p ≤ rate has a probability of at most that rate, on average over calibration sets. Another scanner voids this.
    """

    statistics: tuple[float, ...]
    scale: tuple[float, float]

    @classmethod
    def of(cls, statistics: Iterable[float], levels: Iterable[tuple[float, float]]) -> Self:
        """Colour starts where a typical control has 0.5% of its brain left above.

        It saturates beyond that by twice the larger of two gaps: down to the control's median, and up to the
        controls' 95th percentile statistic. So what only just flags a scan is far from saturated.
        """
        ordered = tuple(sorted(map(float, statistics)))
        pairs = list(levels)
        if not pairs:
            return cls(ordered, (0.0, 1.0))
        usual, start = np.median(pairs, axis=0).tolist()
        gap = max(start - usual, ordered[int(0.95 * len(ordered))] - start if ordered else 0)
        return cls(ordered, (start, start + (HEADROOM * gap or abs(start) or 1.0)))

    def to_json(self) -> dict[str, Any]:
        """JSON has no −∞, so that statistic is stored as null."""
        return {"statistics": [None if s == -math.inf else s for s in self.statistics], "scale": list(self.scale)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        start, end = map(float, stored["scale"])
        return cls(tuple(-math.inf if s is None else float(s) for s in stored["statistics"]), (start, end))

    def threshold(self, rate: float) -> float | None:
        """The level that a statistic exceeds exactly when p ≤ `rate`, or `None` if p cannot be that small."""
        if not 0 < rate < 1:
            raise UserError(f"The false-alarm rate is {rate:g}. Choose a share between 0 and 1, such as 0.05.")
        # Counting the p-values themselves avoids ⌊rate (n + 1)⌋, which rounding can leave one short.
        n = len(self.statistics)
        allowed = sum(_p_value(higher, n) <= rate for higher in range(n))
        return sorted(self.statistics)[-allowed] if allowed else None

    def verdict(self, statistic: float, rate: float) -> Verdict:
        n, threshold = len(self.statistics), self.threshold(rate)
        p = _p_value(sum(control >= float(statistic) for control in self.statistics), n)
        if threshold is not None:
            return Verdict(rate, n, threshold, p, p <= rate)
        return Verdict(rate, n, None, p if n else None, None, too_few_note(n, rate))


def too_few_note(controls: int, rate: float) -> str | None:
    """Why this many calibration controls give no threshold at `rate`, or `None` if they give one."""
    needed = _controls_needed(rate)
    if controls >= needed:
        return None
    return (
        f"A false-alarm rate of {100 * rate:g}% needs at least {needed} calibration controls, but "
        f"there {'is' if controls == 1 else 'are'} {controls or 'none'}, so no threshold is set and no scan is flagged "
        f"or cleared. Put more controls in the calibration split{', or accept a higher rate' if controls else ''}."
    )


def _p_value(at_least_as_high: int, controls: int) -> float:
    return (1 + at_least_as_high) / (controls + 1)


def _controls_needed(rate: float) -> int:
    return bisect_left(range(2**62), True, key=lambda controls: _p_value(0, controls) <= rate)
