"""How well one value per scan tells patients from controls. Higher means a patient, and NaN is left out."""

import math
from functools import cache

import numpy as np

from uad_lightning.metrics.ranks import rank_metrics

CHANCE_DRAWS = 2000


def scan_auroc(patients: np.ndarray, controls: np.ndarray) -> float:
    """The chance that a patient is above a control, with a tie as a half. It is NaN without both."""
    patients, controls = _sorted(patients), _sorted(controls)
    if not (patients.size and controls.size):
        return math.nan
    return rank_metrics(patients, controls, np.ones(patients.size))["auroc"]


def best_gmean(patients: np.ndarray, controls: np.ndarray) -> dict[str, float]:
    """The highest √(sensitivity × specificity) of any rule "at least `cutoff`", with those three.

    It is an oracle, as the cut-off is chosen with the answers in hand. Values that are all equal give 0.
    """
    patients, controls = _sorted(patients), _sorted(controls)
    if not (patients.size and controls.size):
        return dict.fromkeys(("best_gmean", "sensitivity", "specificity", "cutoff"), math.nan)
    found, cleared = patients.size - np.searchsorted(patients, patients), np.searchsorted(controls, patients)
    best = int((found * cleared).argmax())
    sensitivity, specificity = float(found[best] / patients.size), float(cleared[best] / controls.size)
    gmean = math.sqrt(sensitivity * specificity)
    return {
        "best_gmean": gmean,
        "sensitivity": sensitivity,
        "specificity": specificity,
        "cutoff": float(patients[best]),
    }


@cache
def chance_gmean(patients: int, controls: int) -> float:
    """The mean best g-mean of random values, for groups of these sizes. Choosing the cut-off lifts it above 0.5."""
    if not (patients and controls):
        return math.nan
    ill = np.random.default_rng(0).permuted(
        np.tile(np.arange(patients + controls) < patients, (CHANCE_DRAWS, 1)), axis=1
    )
    products = ill.cumsum(axis=1) * (controls - (~ill).cumsum(axis=1))
    return float(np.sqrt(products.max(axis=1) / (patients * controls)).mean())


def _sorted(values: np.ndarray) -> np.ndarray:
    return np.sort(values[~np.isnan(values)])
