"""`data.levelling`, from the table to the maps."""

import shutil

import numpy as np
import pytest
from phantoms import SHAPE, brain, lesion, save, write_rows
from pytorch_lightning import Trainer

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.cohort.levelling import levelled_channels
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.data import PatchDataModule
from uad_lightning.models import PatchAutoEncoder
from uad_lightning.runs.folder import Run
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.scorer import Scorer, read_scan
from uad_lightning.training import FitDetectors

FIELD = np.exp(0.3 * np.linspace(-1, 1, SHAPE[1]))[:, None]
BRAIN, LESION = (mask.T[..., ::-1] > 0 for mask in (brain(), lesion()))
"""As the package orients them."""
QUIET = {"tracker.mode": "disabled", "evaluation.after_training": "none"}
BY_PEAK = {"postprocess.min_cluster_mm3": 0, "postprocess.extent_weight": 0}


def scan(seed, patient=False):
    """Its tissues alternate too quickly for a bias field to follow them."""
    x, y, z = np.indices(SHAPE)
    image = 100 + 25 * np.sin(1.3 * x + z) * np.cos(1.1 * y) + np.random.default_rng(seed).normal(0, 2, SHAPE)
    return (image * (1 - 0.4 * patient * lesion()) * brain()).astype("f4")


def table_of(images, folder):
    files = [save(folder / f"{folder.name}{number}.nii.gz", image) for number, image in enumerate(images)]
    rows = [{"participant_id": file[:-7], "split": "train", "group": "control", "T1w": file} for file in files]
    return write_rows(folder / "subjects.tsv", rows)


def elsewhere(image):
    """As a scanner with a weak contrast and a strong bias field would show it."""
    return (image**0.7 * FIELD).astype("f4")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return table_of(map(scan, range(9)), tmp_path_factory.mktemp("controls"))


@pytest.fixture(scope="module")
def levelled(table, tmp_path_factory):
    return uad.train("zscore", tmp_path_factory.mktemp("levelled") / "run", table, QUIET | BY_PEAK)


def scorer_of(path):
    run = Run.open(path)
    return Scorer(run, Weights.load(run, run.best_checkpoint), run.detectors, trust=False)


def record_of(image, folder):
    return ScanRecord("new", {"T1w": folder / save(folder / "new.nii.gz", image)})


def map_of(run, image, folder, detector="default"):
    return scorer_of(run).map(detector, record_of(image, folder))[0]


def test_another_scanner_gives_the_same_map_only_with_levelling(levelled, table, tmp_path):
    plain, image = uad.train("zscore", tmp_path / "plain", table, QUIET | {"data.levelling": False}), scan(99, True)
    here, there = (map_of(levelled, one, tmp_path) for one in (image, elsewhere(image)))
    np.testing.assert_allclose(there, here, atol=0.2, rtol=0.03)
    assert np.median(here[LESION]) > 2 * here[~LESION].max()
    assert np.median(map_of(plain, elsewhere(image), tmp_path)[BRAIN]) > 3 > 3 * np.median(there[BRAIN])
    np.testing.assert_array_equal(*(map_of(run, image, tmp_path, "blind") for run in (levelled, plain)))


def test_the_scan_is_shown_as_acquired_and_is_rebuilt_so(levelled, tmp_path):
    image, scorer = elsewhere(scan(99)), scorer_of(levelled)
    record, given = record_of(image, tmp_path), image.T[..., ::-1][BRAIN]
    shown = scorer.map("default", record)[1].image[0][BRAIN]
    np.testing.assert_allclose(shown, given / np.median(given) / 2, rtol=1e-5)
    expected = scorer.find(*read_scan(scorer.run, record))["default"].expected[0][BRAIN]
    assert np.abs(expected / shown - 1).mean() < 0.02


def test_copies_and_further_detectors_level_as_the_run_does(levelled, tmp_path):
    run, image = shutil.copytree(levelled, tmp_path / "run"), elsewhere(scan(99, True))
    expected = map_of(run, image, tmp_path)
    uad.fit(run, "zscore", "again")
    np.testing.assert_array_equal(map_of(run, image, tmp_path, "again"), expected)
    exported = uad.export(run, tmp_path / "exported")
    np.testing.assert_array_equal(map_of(exported, image, tmp_path), expected)

    images = [elsewhere(scan(seed)) for seed in range(50, 54)]
    others, peaks = table_of(images, tmp_path), [map_of(run, one, tmp_path).max() for one in images]
    settings = {"evaluation.false_alarm_rate": 0.2}
    calibrated = uad.calibrate(exported, others, tmp_path / "calibrated", overrides=settings)
    np.testing.assert_array_equal(map_of(calibrated, image, tmp_path), expected)
    statistics = scorer_of(calibrated).manifests["default"]["calibration"]["statistics"]
    np.testing.assert_allclose(sorted(statistics), sorted(peaks), rtol=1e-4)


def test_damaged_levels_are_refused(levelled, tmp_path):
    run = shutil.copytree(levelled, tmp_path / "run")
    (run / "reference/levels.npz").write_bytes(b"")
    with pytest.raises(UserError, match=r"levels\.npz is damaged"):
        map_of(run, scan(99), tmp_path)


def test_your_own_trainer_learns_from_scans_as_its_run_will_see_them(table, tmp_path):
    settings = {"subjects": table, "batch_size": 4, "validation_steps": 1, "cache_dir": tmp_path / "cache"}
    plain, data = PatchDataModule(**settings), PatchDataModule(**settings, levelling=True)
    plain.setup("fit")
    fitting = FitDetectors(tmp_path / "run", "zscore", QUIET)
    trainer = Trainer(max_steps=1, callbacks=[fitting], logger=False, enable_checkpointing=False)
    trainer.fit(PatchAutoEncoder(data.sample_shape), datamodule=data)
    given, seen = plain.training_cohort.images[0], data.training_cohort.images[0]
    assert np.abs(given - seen).max() > 0.02
    np.testing.assert_allclose(Run.open(fitting.out).leveller.level(given), seen, atol=1e-6)


@pytest.mark.parametrize(
    ("intensity", "grid", "expected"),
    [
        (None, Grid(SHAPE, np.eye(4)), [0, 3]),
        (("minmax", "median", "median", "median", "median"), Grid(SHAPE, np.eye(4)), [3]),
        ("median", Grid.of_picture(8, 8), []),
    ],
)
def test_only_weighted_mri_on_its_usual_scale_is_levelled(intensity, grid, expected):
    assert levelled_channels(["T1w", "pet", "FA", "FLAIR", "image"], intensity, grid) == expected
