import nibabel as nib
import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from uad_lightning.core.geometry import Grid
from uad_lightning.io.images import read_volume, write_volume
from uad_lightning.scoring import rounding

SHAPE = (30, 40, 50)
GRID = Grid(SHAPE, np.eye(4)[:, [2, 1, 0, 3]])
BRAIN = np.ones(SHAPE, bool)
LESION = np.random.default_rng(0).random(SHAPE) < 0.03
NOISE = (np.random.default_rng(1).standard_normal(SHAPE) + 2 * LESION).astype(np.float32)


@pytest.fixture
def fine(monkeypatch):
    monkeypatch.setattr(rounding, "MIN_VOXELS", 1000)


@pytest.mark.parametrize("scores", [NOISE - 7, 1e-6 * NOISE**2, 1 / (1 + np.exp(3 - 2 * NOISE))])
def test_a_rounded_map_keeps_its_metrics_and_is_stored_exactly_in_a_smaller_file(scores, fine, tmp_path):
    found, step = rounding.rounded(scores, BRAIN)
    assert np.abs(found - scores).max() <= step / 2
    for metric, tolerance in ((roc_auc_score, 0.002), (average_precision_score, 0.02)):
        before, after = (metric(LESION.ravel(), one.ravel()) for one in (scores, found))
        assert after == pytest.approx(before, abs=tolerance)
    write_volume(small := tmp_path / "small.nii.gz", found, GRID, step=step)
    write_volume(large := tmp_path / "large.nii.gz", scores, GRID)
    np.testing.assert_array_equal(nib.load(small).get_fdata().T, found)
    np.testing.assert_array_equal(read_volume(small).data, found)
    assert 3 * small.stat().st_size < large.stat().st_size


@pytest.mark.parametrize("scores", [NOISE * LESION, np.exp(9 * NOISE), NOISE + 1e5], ids=["sparse", "wide", "offset"])
def test_a_map_that_integers_cannot_count_is_left_alone(scores, fine):
    assert rounding.rounded(scores, BRAIN) == (scores, None)


def test_a_small_map_is_left_alone():
    assert rounding.rounded(NOISE, BRAIN) == (NOISE, None)
