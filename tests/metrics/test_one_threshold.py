import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uad_lightning.metrics import Truth
from uad_lightning.metrics.one_threshold import DiceCurve, best_threshold


def curve(lesion, scores, mask=None):
    found = Truth(np.array([lesion], bool), mask and np.array([mask], bool)).dice_curve(np.array([scores], np.float32))
    return DiceCurve.from_json(found.to_json())


def test_a_case_worked_by_hand():
    # Each scan alone is perfect at some threshold. Together they do best at 2, where the first has a false voxel.
    threshold, dice = best_threshold([curve([1, 1, 0, 0], [9, 8, 5, 0]), curve([1, 0, 0, 0], [2, 1, 1, 1])])
    assert (threshold, dice) == (2, pytest.approx([4 / 5, 1]))


def test_lesion_voxels_without_a_score_are_missed():
    assert best_threshold([curve([1, 1, 0], [5, 9, 1], [1, 0, 1])]) == (5, pytest.approx([2 / 3]))
    threshold, dice = best_threshold([curve([1, 0, 0], [9, 5, 1], [0, 1, 1])])
    assert math.isnan(threshold)
    assert dice == [0]
    assert Truth(np.zeros((1, 2), bool)).dice_curve(np.ones((1, 2))) is None


@given(st.integers(0, 9999), st.sampled_from([0, 1, 6]), st.sampled_from([0.003, 0.05, 0.6]))
def test_against_every_threshold(seed, decimals, share):
    rng, scans = np.random.default_rng(seed), []
    for _ in range(3):
        lesion = rng.permutation(8000) < share * 8000
        scores = rng.normal(rng.normal(), 1, 8000) + rng.uniform(0, 4) * lesion
        scans.append((lesion, scores.round(decimals).astype(np.float32)))
    levels = np.unique([scores for _, scores in scans])

    def exact(lesion, scores):
        true, marked = (len(one) - np.searchsorted(np.sort(one), levels) for one in (scores[lesion], scores))
        return 2 * true / (marked + lesion.sum())

    everywhere = np.array([exact(*one) for one in scans])
    threshold, dice = best_threshold([curve(*one) for one in scans])
    assert dice == pytest.approx(everywhere[:, list(levels).index(threshold)], abs=0.004)
    assert np.mean(dice) == pytest.approx(everywhere.mean(axis=0).max(), abs=0.004)
