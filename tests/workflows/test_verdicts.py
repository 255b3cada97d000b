"""Default settings on phantoms, from the files to the tables and the page: large lesions, raised maps and a T2."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine
from phantoms import QUICK, read_rows, save, write_rows

import uad_lightning as uad
from uad_lightning.models.segmenter.examples import Examples

SHAPE, AFFINE = (30, 36, 28), np.array([[4.0, 0, 0, -58], [0, 4, 0, -70], [0, 0, 4, -54], [0, 0, 0, 1]])
X, Y, Z = np.moveaxis(apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1)), -1, 0)
BRAIN = (X / 56) ** 2 + (Y / 68) ** 2 + (Z / 52) ** 2 < 1
SPLITS = ["train"] * 20 + ["calibration"] * 19


def ball(x, y, z, radius):
    return (X - x) ** 2 + (Y - y) ** 2 + (Z - z) ** 2 < radius**2


LESION, SPECK = ball(24, 0, 0, 24), ball(-30, 10, 10, 6)


def brain_scan(seed, change=0.0):
    """Its noise has a deviation of 2, and `change` is in those deviations."""
    image = (
        100 + 20 * np.sin(X / 9) + 15 * np.cos(Y / 11) + 2 * (np.random.default_rng(seed).normal(size=SHAPE) + change)
    )
    return (image * BRAIN).astype(np.float32)


def cohort(folder, images, channel="T1w"):
    rows = [
        {
            "participant_id": f"c{i}",
            "split": split,
            "group": "control",
            channel: save(folder / f"{i}.nii", image, AFFINE),
        }
        for i, (split, image) in enumerate(images)
    ]
    return write_rows(folder / "subjects.tsv", rows)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One calibration control has a focus that is higher than any large lesion below."""
    folder = tmp_path_factory.mktemp("verdicts")
    images = [(split, brain_scan(i, 12 * SPECK * (i == 38))) for i, split in enumerate(SPLITS)]
    settings = {"tracker.mode": "disabled", "evaluation.after_training": "none", "data.levelling": False}
    return uad.train("zscore", folder / "run", cohort(folder, images), settings)


def predict(run, folder, change):
    """The default detector's row, clusters and mask, and the page."""
    results = uad.predict(run, folder / save(folder / "p.nii", brain_scan(99, change), AFFINE), out=folder / "out")
    clusters = [row for row in read_rows(folder / "out/clusters.tsv") if row["detector"] == "default"]
    mask = nib.load(folder / "out/masks/default/p_clusters.nii.gz").get_fdata()
    return results.rows[0], clusters, mask, (folder / "out/reports/p.html").read_text()


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def test_a_large_lesion_is_flagged_and_outlined_though_one_control_peaks_higher(run, tmp_path):
    row, _, mask, page = predict(run, tmp_path, 6 * LESION)
    assert row["flagged"]
    assert "Here that extent set it" in page
    assert dice(mask == 1, LESION) > 0.85
    assert row["volume_ml"] == pytest.approx(0.064 * LESION.sum(), rel=0.25)
    assert 'id="raised"' not in page


def test_a_large_lesion_ranks_before_a_higher_speck_on_the_other_side(run, tmp_path):
    _, clusters, mask, _ = predict(run, tmp_path, 7 * LESION + 25 * SPECK)
    assert [np.sign(float(one["x_mm"])) for one in clusters] == [1, -1]
    assert float(clusters[0]["peak_score"]) < float(clusters[1]["peak_score"])
    assert (mask[SPECK] == 2).all()


def test_a_map_that_is_raised_all_over_is_said_to_be_and_is_no_lesion(run, tmp_path):
    everywhere = 6 * np.where(np.indices(SHAPE).sum(axis=0) % 2, 1, -1)
    focus = ball(24, 0, 0, 12)
    row, _, mask, page = predict(run, tmp_path, np.where(focus, 30, everywhere))
    assert row["flagged"]
    assert '<p id="raised">The map is raised over' in page
    assert (mask[focus] == 1).all()
    assert row["volume_ml"] < 3 * 0.064 * focus.sum()


def test_a_t2_alone_has_its_brightest_tissue_taken_for_fluid(tmp_path, monkeypatch):
    fluid, seen, make = ball(0, 0, 10, 18), [], Examples.__call__
    monkeypatch.setattr(Examples, "__call__", lambda self, crops, *rest: seen.append(crops) or make(self, crops, *rest))
    images = [(split, brain_scan(i, 70 * fluid)) for i, split in enumerate(["train"] * 5 + ["val"] * 2)]
    settings = {"trainer.max_steps": 1, "model.widths": "4,4", "data.batch_size": 4, "data.crop_size": 16}
    uad.train("recommended", tmp_path / "run", cohort(tmp_path, images, "T2w"), QUICK | settings)
    bright, taken = (
        np.concatenate([each(crops) for crops in seen]) for each in (lambda c: c.images > 0.85, lambda c: c.fluid > 0.5)
    )
    assert bright.sum() > 100
    assert taken[bright].mean() > 0.8
