"""Raw scans with lesion masks, against a run on another grid."""

import json
import re
import shutil

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from phantoms import maps, read_rows, save, write_rows
from scipy import ndimage
from scipy.spatial.transform import Rotation
from sklearn.metrics import average_precision_score

from uad_lightning import UserError, analyse, compare, evaluate, predict, preprocess, scan_study, simulate_cohort, train
from uad_lightning.cli import main
from uad_lightning.core.findings import Verdict
from uad_lightning.postprocess import Calibration
from uad_lightning.processes.threads import torch_threads
from uad_lightning.registration import Registration
from uad_lightning.registration.quality import Quality
from uad_lightning.scoring.mean_curves import mean_curves
from uad_lightning.simulation import CohortSimulator

POSE = from_matvec(Rotation.from_euler("xz", (12, -9), degrees=True).as_matrix(), (15, 30, -20))
RATE = {"evaluation.false_alarm_rate": 0.5}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coarse")
    table = simulate_cohort(folder / "cohort", ["t1"], controls=14, patients=0, voxel_size=6)
    splits = ["train"] * 10 + ["val"] + ["calibration"] * 3
    shared = {"brain_mask": read_rows(table)[0]["brain_mask"]}
    write_rows(table, [row | shared | {"split": split} for row, split in zip(read_rows(table), splits, strict=True)])
    return train("zscore", folder / "run", table, {"tracker.mode": "disabled"} | RATE)


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """One tilted patient at 4 mm. A second lesion is marked in the air, where nothing is scored."""
    folder, simulator = tmp_path_factory.mktemp("raw"), CohortSimulator(["t1"], 4)
    points = apply_affine(simulator.grid.affine, np.moveaxis(np.indices(simulator.grid.shape), 0, -1))
    lesion = np.linalg.norm(points - (-28, 0, 26), axis=-1) < 17
    image, affine = simulator.subject(50, False).images["T1w"] * (1 + 0.9 * lesion), POSE @ simulator.grid.affine
    lesion[:3, :3, :3] = True
    files = {
        "T1w": save(folder / "t1.nii.gz", image, affine),
        "lesion": save(folder / "l.nii", np.uint8(lesion), affine),
    }
    return write_rows(folder / "raw.tsv", [{"participant_id": "raw", "group": "patient", **files}])


@pytest.fixture(scope="module")
def evaluated(run, raw):
    assert main(["evaluate", str(run), "--subjects", str(raw), "--register"]) == 0
    return run / "evaluation"


def test_the_mask_the_tables_and_the_page_agree_in_the_scans_own_space(evaluated, raw):
    truth, mask = nib.load(raw.with_name("l.nii")), nib.load(evaluated / "masks/default/raw_clusters.nii.gz")
    np.testing.assert_allclose(mask.affine, truth.affine, atol=1e-4)
    ranks, lesion = np.asarray(mask.dataobj), truth.get_fdata() > 0
    row = read_rows(evaluated / "metrics.tsv")[0]
    clusters = [one for one in read_rows(evaluated / "clusters.tsv") if one["detector"] == "default"]
    volumes = {int(one["rank"]): float(one["volume_ml"]) for one in clusters}
    assert volumes == pytest.approx({rank: 0.064 * (ranks == rank).sum() for rank in np.unique(ranks[ranks > 0])})
    assert float(row["volume_ml"]) == pytest.approx(sum(volumes.values()))
    assert f"{volumes[1]:.1f}" in (evaluated / "reports/raw.html").read_text()
    dice = 2 * (lesion & (ranks > 0)).sum() / (lesion.sum() + (ranks > 0).sum())
    assert float(row["dice"]) == pytest.approx(dice)
    assert dice > 0.5


def test_a_page_that_is_not_flagged_points_at_the_strongest_place_in_the_scans_own_space(
    run, raw, tmp_path, monkeypatch
):
    monkeypatch.setattr(Calibration, "verdict", lambda _, score, rate: Verdict(rate, 3, 1e3, 1, False, None, score))
    page = (
        predict(run, raw.with_name("t1.nii.gz"), out=tmp_path, register=True).folder / "reports/t1.html"
    ).read_text()
    place = json.loads("[" + re.search(r'"number">(\S+, \S+, \S+)</td>', page)[1] + "]")
    assert np.linalg.norm(place - apply_affine(POSE, (-28, 0, 26))) < 17
    assert "Under 0.4 is poor" in page
    assert "<dd>ZScore, detector default</dd>" in page


def test_the_map_is_measured_in_its_own_space_and_the_unscored_lesion_is_missed(evaluated, raw):
    image, lesion = (nib.load(raw.with_name(name)).get_fdata() > 0 for name in ("t1.nii.gz", "l.nii"))
    scores, brain = (
        nib.load(evaluated / "maps/default/raw_anomaly.nii.gz").get_fdata(),
        ndimage.binary_fill_holes(image),
    )
    row, missed = read_rows(evaluated / "metrics.tsv")[0], 27 / lesion.sum()
    assert (float(row["lesion_outside_mask"]), row["lesion_sensitivity"]) == (pytest.approx(missed), "0.5")
    expected = (1 - missed) * average_precision_score(lesion[brain], scores[brain])
    assert float(row["aupr"]) == pytest.approx(expected, abs=0.005)
    assert mean_curves(evaluated)[-1]["roc_y"] == pytest.approx(1 - missed)


def test_it_can_be_compared_and_analyses_on_the_runs_grid_say_what_they_need(run, evaluated, tmp_path):
    compare([evaluated], tmp_path / "compared")
    assert "are left out" not in (tmp_path / "compared/report.html").read_text()
    with pytest.raises(UserError, match=r"own space.*--like"):
        analyse(run, tmp_path / "analysed", umap=False)
    with pytest.raises(UserError, match=r"own space.*--like"):
        scan_study([evaluated], tmp_path / "studied")


def test_scans_prepared_like_a_run_get_the_maps_that_registering_gives(run, raw, tmp_path, monkeypatch):
    """This one's own mask has a cavity, which the run's shared mask would hide, and its registration counts as poor."""
    image = nib.load(raw.with_name("t1.nii.gz"))
    points = apply_affine(np.linalg.inv(POSE) @ image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
    mask = (image.get_fdata() > 0) & (np.linalg.norm(points - (-40, -50, 20), axis=-1) > 32)
    files = {"T1w": image.get_filename(), "brain_mask": save(tmp_path / "mask.nii", np.uint8(mask), image.affine)}
    raw = write_rows(tmp_path / "raw.tsv", [read_rows(raw)[0] | files | {"lesion": raw.with_name("l.nii")}])
    monkeypatch.setattr(Quality, "poor", True)
    moved, to_native = [], Registration.to_native

    def spy(self, volume, *arguments, **options):
        moved.append(volume)
        return to_native(self, volume, *arguments, **options)

    monkeypatch.setattr(Registration, "to_native", spy)
    warnings = predict(run, subjects=raw, out=tmp_path / "raw", register=True).warnings
    assert main(["preprocess", str(raw), "--like", str(run), "--out", str(tmp_path / "like"), "--jobs", "1"]) == 0
    results = evaluate(run, tmp_path / "like/subjects.tsv", tmp_path / "out")
    registered = next(volume for volume in moved if volume.dtype == np.float32)
    np.testing.assert_array_equal(maps(tmp_path / "out")["default", "raw_anomaly.nii.gz"].T, registered)
    assert (results.rows[0]["side"], results.rows[0]["lesion_sensitivity"], results.warnings) == ("left", 0.5, warnings)
    assert [warning[:17] for warning in warnings["raw"]] == ["Tissue is missing", "The registration "]
    with pytest.raises(UserError, match="Leave out --voxel-size"):
        preprocess(raw, tmp_path / "other", like=run, voxel_size=2)


def test_a_scan_that_fails_to_be_prepared_is_unscored_and_missed_until_it_is_mended(run, raw, tmp_path):
    good = read_rows(raw)[0] | {"T1w": raw.with_name("t1.nii.gz"), "lesion": raw.with_name("l.nii")}
    (broken := tmp_path / "bad.nii.gz").write_bytes(good["T1w"].read_bytes()[:900])
    table = write_rows(tmp_path / "raw.tsv", [good, good | {"participant_id": "bad", "T1w": broken}])
    with pytest.raises(UserError, match="1 of 2 scans are ready"):
        preprocess(table, tmp_path / "like", like=run, jobs=1)
    with pytest.raises(UserError, match="1 of 2 scans are scored") as raised:
        evaluate(run, tmp_path / "like/subjects.tsv", tmp_path / "out")
    (row,), results = read_rows(tmp_path / "out/unscored.tsv"), raised.value.results
    assert row["participant_id"] == "bad"
    assert re.fullmatch(r"`uad preprocess` failed on this scan: [^/]*bad\.nii\.gz[^/]*", row["reason"])
    assert results.summary[0]["dice_mean"] == pytest.approx(results.rows[0]["dice"] / 2)
    image = nib.load(good["T1w"])
    save(broken, CohortSimulator(["t1"], 4).subject(51, False).images["T1w"], image.affine)
    assert not evaluate(run, preprocess(table, tmp_path / "like", like=run, jobs=1), tmp_path / "out").unscored


def test_a_scan_prepared_for_another_grid_is_told_of_like(run, raw, tmp_path):
    with pytest.raises(UserError, match=r"prepared for another grid\. Add --like"):
        evaluate(run, preprocess(raw, tmp_path / "mni", voxel_size=8, jobs=1), tmp_path / "out")


@pytest.mark.parametrize(("kind", "cause"), [("inverted", "unlike the controls"), ("signed", "negative")])
def test_an_error_after_registering_names_the_users_file_and_a_new_remedy(kind, cause, run, raw, tmp_path):
    image = nib.load(raw.with_name("t1.nii.gz"))
    data = image.get_fdata()
    changed = (1.05 * data.max() - data if kind == "inverted" else data - np.quantile(data[data > 0], 0.2)) * (data > 0)
    path = tmp_path / save(tmp_path / "odd.nii.gz", changed, image.affine)
    with pytest.raises(UserError, match=cause) as raised:
        predict(run, path, out=tmp_path / "out", register=True)
    assert str(path) in str(raised.value)
    assert not any(word in str(raised.value) for word in ("--register", "preprocess", ".partial", "data.intensity"))


def test_scans_side_by_side_get_the_rounded_map_of_a_scan_alone(run, raw, tmp_path, monkeypatch):
    monkeypatch.setattr("uad_lightning.scoring.rounding.MIN_VOXELS", 1000)
    scans = [shutil.copy(raw.with_name("t1.nii.gz"), tmp_path / f"{name}.nii.gz") for name in "ab"]
    with torch_threads(1):
        predict(run, scans[0], out=tmp_path / "alone", register=True)
    with torch_threads(2):
        peak = predict(run, scans, out=tmp_path / "both", register=True).clusters[0]["peak_score"]
    alone, *both = sorted(tmp_path.glob("*/maps/default/*"))
    assert [path.read_bytes() for path in both] == [alone.read_bytes()] * 2
    assert (nib.load(alone).get_data_dtype().kind, nib.load(alone).get_fdata().max()) == ("u", peak)


def test_a_scan_with_no_clusters_gets_an_empty_mask(run, tmp_path):
    results = evaluate(run, split="val", out=tmp_path)
    row = next(row for row in results.rows if row["detector"] == "blind")
    assert (row["clusters"], row["volume_ml"]) == (0, 0)
    assert not nib.load(next(tmp_path.glob("masks/blind/*_clusters.nii.gz"))).get_fdata().any()
