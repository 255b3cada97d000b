import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.detectors import ScanView, StandardisedScore
from uad_lightning.detectors.base import UNSCORED

SHAPE = (2, 3, 4)


class Brightness:
    def score(self, image, region):
        return torch.tensor(image[0][region.box][region.mask])


def scores(image, controls, voxel_mm, val=False, shrinkage=0.001):
    grid, detector = Grid(SHAPE, np.diag([voxel_mm] * 3 + [1])), StandardisedScore(shrinkage)
    shards = [fit() for fit in detector.shards(Brightness(), Cohort(controls, np.ones(SHAPE), grid), 0)]
    view = ScanView(Scan("s", image, np.ones(SHAPE, bool), grid, grid), Brightness(), 0)
    return (detector.score_val if val else detector.score)(view, shards)


def images(seed, count):
    return np.random.default_rng(seed).normal(5, 1, (count, 1, *SHAPE)).astype(np.float32)


@given(st.integers(0, 99), st.integers(6, 12), st.floats(0.001, 1))
def test_on_voxels_too_large_to_smooth_it_is_numpys_z_score(seed, count, shrinkage):
    image, *controls = images(seed, count)
    variance = np.var(controls, axis=0, ddof=1)
    expected = (image - np.mean(controls, axis=0)) / np.sqrt(variance + shrinkage * (variance.mean() - variance))
    found = scores(image, np.stack(controls), 100, shrinkage=shrinkage)
    np.testing.assert_allclose(found, expected.ravel(), rtol=1e-3, atol=1e-4)


@given(st.integers(0, 99), st.integers(4, 12))
def test_a_val_control_scores_as_if_it_had_been_left_out(seed, count):
    controls = images(seed, count)
    np.testing.assert_allclose(scores(controls[0], controls, 3, True), scores(controls[0], controls[1:], 3), atol=1e-3)


def test_a_voxel_that_the_model_did_not_score_in_the_controls_stays_unscored():
    image, *controls = images(0, 5)
    controls[1][0, 0, 0, 0] = UNSCORED
    assert np.isfinite(scores(image, np.stack(controls), 2)).tolist() == [False] + [True] * 23
