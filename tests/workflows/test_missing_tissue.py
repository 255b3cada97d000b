"""Cavities and short fields of view, from the files to the verdict, the mask and the page."""

from functools import partial
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import phantoms
import pytest
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

import uad_lightning as uad
from uad_lightning.core.records import Gaps, Scan
from uad_lightning.detectors import ScanView
from uad_lightning.detectors.whole_scan import ScanScore
from uad_lightning.postprocess import Calibration, Postprocess
from uad_lightning.scoring.gaps import find_beside, mark_gaps
from uad_lightning.scoring.scorer import Mapper
from uad_lightning.simulation import CohortSimulator

SIMULATOR = CohortSimulator(["t1"], 5)
AFFINE, BRAIN = SIMULATOR.grid.affine, SIMULATOR.brain_mask
X, Y, Z = np.moveaxis(apply_affine(AFFINE, np.moveaxis(np.indices(BRAIN.shape), 0, -1)), -1, 0)
CAVITY = BRAIN & (np.hypot(np.hypot(X - 45, Y), Z - 25) < 32)
SETTINGS = {"tracker.mode": "disabled", "evaluation.after_training": "none", "evaluation.false_alarm_rate": 0.1}
POSE = from_matvec(Rotation.from_euler("xyz", (10, -5, 8), degrees=True).as_matrix(), (20, -30, 10))


def healthy(index):
    return (SIMULATOR.subject(index, False).images["T1w"] * BRAIN).astype(np.float32)


@pytest.fixture(scope="module", params=["shared mask", "no masks"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaps")
    mask = {"brain_mask": phantoms.save(folder / "mask.nii", BRAIN.astype(np.uint8), AFFINE)}
    rows = [
        {"participant_id": f"c{i}", "split": split, "group": "control"}
        | {"T1w": phantoms.save(folder / f"c{i}.nii", healthy(i), AFFINE)}
        | (mask if request.param == "shared mask" else {})
        for i, split in enumerate(["train"] * 10 + ["calibration"] * 9)
    ]
    uad.train("zscore", folder / "run", phantoms.write_rows(folder / "subjects.tsv", rows), SETTINGS)
    return folder / "run"


def predict(run, folder, image, mask=None, affine=AFFINE, register=False):
    """The rows by detector, the default's cluster mask and map, and the page."""
    folder.mkdir(exist_ok=True)
    row = {"participant_id": "p", "T1w": phantoms.save(folder / "p.nii", image.astype(np.float32), affine)}
    if mask is not None:
        row["brain_mask"] = phantoms.save(folder / "p_mask.nii", mask.astype(np.uint8), affine)
    out = folder / "out"
    uad.predict(run, subjects=phantoms.write_rows(folder / "new.tsv", [row]), out=out, register=register)
    rows = {row["detector"]: row for row in phantoms.read_rows(out / "metrics.tsv")}
    labels, scores = (nib.load(next(out.glob(f"{kind}/default/*"))).get_fdata() for kind in ("masks", "maps"))
    return rows, labels, scores, (out / "reports/p.html").read_text()


@pytest.mark.parametrize(("form", "register"), [("mask", False), ("zeros", False), ("nan", False), ("mask", True)])
def test_a_cavity_is_flagged_outlined_and_named(run, tmp_path, form, register):
    image = np.where(CAVITY, {"mask": healthy(30), "zeros": 0, "nan": np.nan}[form], healthy(30))
    mask, affine = BRAIN & ~CAVITY if form == "mask" else None, POSE @ AFFINE if register else AFFINE
    rows, labels, scores, page = predict(run, tmp_path, image, mask, affine, register)
    assert (rows["default"]["flagged"], rows["blind"]["flagged"]) == ("true", "false")
    assert 2 * (labels[CAVITY] == 1).sum() / (CAVITY.sum() + (labels == 1).sum()) > 0.85
    assert CAVITY.flat[scores.argmax()]
    first = phantoms.read_rows(tmp_path / "out/clusters.tsv")[0]
    assert float(first["volume_ml"]) == pytest.approx(CAVITY.sum() * 0.125, rel=0.25)
    assert "Tissue is missing" in page
    assert "of cluster 1 follows the missing tissue" in page
    assert "Not seen" not in page


def test_a_missing_hemisphere_comes_first_and_hides_no_other_lesion(run, tmp_path):
    cavity, lesion = BRAIN & (X > 2) & ((Z > -15) | (Y > -30)), np.hypot(np.hypot(X + 28, Y - 5), Z - 30) < 12
    image = np.where(lesion, 3 * healthy(30).max(), healthy(30)) * ~cavity
    labels = predict(run, tmp_path, image)[1]
    assert ((labels == 1) != cavity).sum() < 0.03 * cavity.sum()
    assert (labels[lesion] == 2).all()


def test_a_calibration_control_with_a_cavity_is_named_and_clears_no_lesion(run, tmp_path, caplog):
    rows = phantoms.read_rows(run.parent / "subjects.tsv")
    for row in rows:
        row.update({column: run.parent / row[column] for column in ("T1w", "brain_mask") if column in row})
    rows[-1]["T1w"] = tmp_path / phantoms.save(tmp_path / "cut.nii", healthy(18) * ~CAVITY, AFFINE)
    uad.train("zscore", tmp_path / "run", phantoms.write_rows(tmp_path / "subjects.tsv", rows), SETTINGS)
    calibrated = uad.calibrate(tmp_path / "run", phantoms.write_rows(tmp_path / "own.tsv", rows[10:]), tmp_path / "new")
    assert caplog.text.count("The control c18 lacks") == 2
    image = healthy(30) * np.where(np.hypot(np.hypot(X + 28, Y - 5), Z - 30) < 15, 0.4, 1)
    before, *after = (
        predict(each, tmp_path / f"by{index}", image)[0]["default"]
        for index, each in enumerate((run, tmp_path / "run", calibrated))
    )
    for row in after:
        assert float(row["threshold"]) == pytest.approx(float(before["threshold"]), rel=0.2)
        assert row["flagged"] == "true"


@pytest.mark.parametrize("register", [False, True])
def test_a_short_view_is_scored_where_there_is_data(run, tmp_path, register):
    image, lowest = healthy(30), int(np.searchsorted(BRAIN.sum((1, 2)).cumsum(), 0.1 * BRAIN.sum()))
    lesion = np.hypot(np.hypot(X + 28, Y - 5), Z - 30) < 12
    image = np.where(lesion, 3 * image.max(), image)
    if register:
        affine = POSE @ AFFINE @ from_matvec(np.eye(3), (lowest, 0, 0))
        image, lesion = image[lowest:], lesion[lowest:]
    else:
        affine, image[:lowest] = AFFINE, 0
    rows, labels, _, page = predict(run, tmp_path, image, affine=affine, register=register)
    assert rows["default"]["flagged"] == "true"
    assert (labels[lesion] == 1).mean() > 0.8
    assert not labels[: 3 if register else lowest + 3].any()
    assert "at the bottom, lies beyond the field of view" in page
    assert "Tissue is missing" not in page


def with_gaps(missing, unseen):
    return Scan(
        "p", np.ones((1, *BRAIN.shape), np.float32), BRAIN, SIMULATOR.grid, SIMULATOR.grid, gaps=Gaps(missing, unseen)
    )


def test_probabilities_stay_probabilities():
    scores, unseen = np.random.default_rng(0).uniform(0.1, 0.2, BRAIN.shape), BRAIN & (Z < -40)
    marked = mark_gaps(scores, with_gaps(CAVITY, unseen), 0.9, probability=True)
    np.testing.assert_array_equal(marked, np.select([CAVITY, unseen], [1, scores.min()], scores))


@pytest.mark.parametrize("highest", [1.0, 1.02])
def test_missing_tissue_is_flagged_though_a_controls_probabilities_are_saturated(highest):
    calibration = Calibration((0.9,) * 18 + (highest,), (0.5, 1))
    find = partial(Postprocess().find, mask=BRAIN, grid=SIMULATOR.grid, calibration=calibration, rate=0.05)
    verdict, labels, _ = find_beside(CAVITY, np.where(CAVITY, 1, np.float32(0.1)), find, calibration.statistics)
    assert verdict.flagged
    np.testing.assert_array_equal(labels, CAVITY)


def test_a_classifier_scores_missing_tissue_above_its_controls():
    model, nowhere = SimpleNamespace(score_scan=lambda image: torch.tensor(-3.0)), np.zeros_like(BRAIN)
    mapper = Mapper(ScanScore(), Postprocess(), list, highest=2.5)
    assert mapper.whole_score(ScanView(with_gaps(CAVITY, nowhere), model, 0)) > 2.5
    assert mapper.whole_score(ScanView(with_gaps(nowhere, CAVITY), model, 0)) == -3
