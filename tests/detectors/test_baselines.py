import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from phantoms import QUICK, assert_same_maps, flags, read_rows, uad, write_cohort
from scipy import stats

from uad_lightning import evaluate, fit, train
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.detectors import ScanView
from uad_lightning.detectors.baselines import AtlasDifference, Intensity, ZScore, match_histogram

SHAPE = (4, 5, 3)
GRID = Grid(SHAPE, np.eye(4))
RNG = np.random.default_rng(0)
BRAIN = RNG.random(SHAPE) < 0.7
IMAGE, *OTHERS = ((5 * RNG.random((2, *SHAPE)) + RNG.random((9, 2, *SHAPE))) * BRAIN).astype("f4")
CONTROLS = Cohort(np.stack(OTHERS), BRAIN * 8, GRID)


def scores(detector, image=IMAGE, mask=BRAIN, controls=CONTROLS):
    shards = [job() for job in detector.shards(None, controls, seed=0)]
    return detector.score(ScanView(Scan("s", image, mask, GRID, GRID), None, seed=0), shards)


def aurocs(folder, detector="default"):
    rows = read_rows(folder / "metrics.tsv")
    return [float(row["auroc"]) for row in rows if row["detector"] == detector and row["group"] == "patient"]


def test_intensity_is_the_image_or_its_negative():
    np.testing.assert_array_equal(scores(Intensity()), (IMAGE[0] + IMAGE[1])[BRAIN])
    np.testing.assert_array_equal(scores(Intensity("darker")), -(IMAGE[0] + IMAGE[1])[BRAIN])


@pytest.mark.parametrize(("residual", "change"), [("absolute", np.abs), ("darker", np.negative)])
def test_the_z_score_is_scipys(residual, change):
    expected = change(stats.zmap(IMAGE[None, :, BRAIN], CONTROLS.images[:, :, BRAIN], ddof=1)[0]).sum(0)
    np.testing.assert_allclose(scores(ZScore(residual)), expected, atol=1e-4)


def test_a_voxel_in_one_controls_brain_gets_the_mean_variance():
    images, coverage = np.zeros((3, 1, *SHAPE), "f4"), np.zeros(SHAPE, int)
    images[:, 0, 0, 0], coverage[0, 0] = [[1, 7, 4], [3, 0, 4], [5, 0, 4]], [3, 1, 3]
    found = scores(ZScore(), np.full((1, *SHAPE), 9, "f4"), coverage > 0, Cohort(images, coverage, GRID))
    # The variances are 4, unknown and 0, whose mean is 2.
    np.testing.assert_allclose(found, [6 / 2, 2 / np.sqrt(2), 5 / np.sqrt(2e-4)], rtol=1e-6)


def test_histogram_matching_by_hand():
    np.testing.assert_array_equal(match_histogram(np.array([9, 2, 2, 5]), np.array([40, 10, 30, 20])), [40, 15, 15, 30])


@given(st.floats(0.3, 3), st.floats(0.1, 10))
def test_the_atlas_difference_ignores_any_rising_change_of_contrast(gamma, gain):
    template = CONTROLS.images.mean(0)[:, BRAIN]
    matched = np.take_along_axis(np.sort(template), IMAGE[:, BRAIN].argsort().argsort(), axis=1)
    found = scores(AtlasDifference(), gain * IMAGE**gamma)
    np.testing.assert_allclose(found, np.square(matched - template).sum(0), atol=1e-5)


@pytest.mark.parametrize("detector", [AtlasDifference(), ZScore()])
def test_brain_that_no_control_has_is_not_scored(detector):
    np.testing.assert_array_equal(np.isfinite(scores(detector, mask=np.ones(SHAPE, bool))), BRAIN.ravel())
    assert not np.isfinite(scores(detector, mask=~BRAIN)).any()


@pytest.mark.parametrize("preset", ["intensity", "atlas-difference", "zscore"])
def test_each_preset_finds_the_lesion(preset, table, tmp_path):
    run = train(preset, tmp_path / "run", table, QUICK | {"evaluation.after_training": "test"})
    assert min(aurocs(run / "evaluation")) > 0.9


def test_a_run_with_nothing_to_train_resumes_and_takes_only_detectors_that_need_no_model(table, tmp_path):
    run = train("zscore", tmp_path / "run", table, QUICK)
    shutil.move(run / "validation", tmp_path / "first")
    shutil.rmtree(run / "detectors/default")
    (run / "checkpoints/last.ckpt").unlink()
    (run / "run.json").write_text((run / "run.json").read_text().replace('"finished": true', '"finished": false'))
    train("zscore", run, table, QUICK)
    assert_same_maps(tmp_path / "first", run / "validation")
    with pytest.raises(UserError, match=r"needs a SpatialEncoder.*atlas-difference.*zscore"):
        fit(run, "gaussian-loc")


def test_a_template_is_the_only_training_control(tmp_path):
    table = write_cohort(tmp_path, splits=["train", "val"])
    evaluate(train("atlas-difference", tmp_path / "run", table, QUICK))
    assert min(aurocs(tmp_path / "run/evaluation")) > 0.9


def test_they_and_the_gaussian_work_with_a_trained_model(run):
    for detector in ("zscore", "gaussian-loc", "gaussian-pooled"):
        fit(run, detector)
    evaluate(run)
    assert min(aurocs(run / "evaluation", "zscore") + aurocs(run / "evaluation", "gaussian-loc")) > 0.9
    assert min(aurocs(run / "evaluation", "gaussian-pooled")) > 0.7


@pytest.mark.slow
def test_two_processes_give_the_same_maps_as_one(table, tmp_path):
    settings = flags(QUICK | {"data.subjects": table, "trainer.devices": 2, "trainer.accelerator": "cpu"})
    done = uad("train", "--config", "zscore", "--out", tmp_path / "two", *settings)
    assert done.returncode == 0, done.stderr
    assert_same_maps(train("zscore", tmp_path / "one", table, QUICK) / "validation", tmp_path / "two/validation")
