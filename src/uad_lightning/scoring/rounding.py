"""Rounding the maps of fine raw scans. They are interpolated, so most of their digits would only fill the disk."""

import numpy as np

MIN_VOXELS = 500_000
"""A smaller brain's map is left as it is."""
STEPS_IN_A_QUARTER = 4
MAX_STEPS = 2**15 - 1


def rounded(scores: np.ndarray, brain: np.ndarray) -> tuple[np.ndarray, float | None]:
    """`scores` as multiples of a power of two, and that step. It is `None` if they are unchanged.

    The step is about a quarter of the way from the brain's median to the nearer quartile, so that few voxels are tied.
    """
    if np.count_nonzero(brain) < MIN_VOXELS:
        return scores, None
    quarter = float(np.diff(np.percentile(scores[brain], (25, 50, 75))).min())
    step = 2.0 ** round(np.log2(quarter / STEPS_IN_A_QUARTER)) if quarter else 0.0
    if max(-scores.min(), scores.max()) >= MAX_STEPS * step:
        return scores, None
    steps = scores / step
    return np.multiply(np.rint(steps, out=steps), step, out=steps), step
