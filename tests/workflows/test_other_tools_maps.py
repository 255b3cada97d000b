"""`uad evaluate --maps`."""

import nibabel as nib
import numpy as np
import pytest
from phantoms import AFFINE, SHAPE, brain, lesion, read_rows, save, scan, write_cohort, write_rows
from sklearn.metrics import average_precision_score

from uad_lightning import UserError, compare, evaluate, train
from uad_lightning.cli import main
from uad_lightning.experiments.compare import report

RATE = {"evaluation.false_alarm_rate": 0.25}
SPLITS = ["train"] * 6 + ["calibration"] * 3 + ["test"]


def tool(seed, patient):
    return (np.random.default_rng(seed).normal(size=SHAPE) + 4 * patient * lesion()).astype(np.float32)


@pytest.fixture
def rows(tmp_path):
    """Every row but those for training has a map, in a column that is named like the truth."""
    rows = read_rows(write_cohort(tmp_path, splits=SPLITS))
    for n, row in enumerate(rows):
        made = row["split"] != "train" and save(tmp_path / f"map{n}.nii.gz", tool(n, row["group"] == "patient"))
        row["lesion_map"] = made or "n/a"
    return rows


def evaluated(rows, folder, out="out", overrides=RATE):
    table = write_rows(folder / "maps.tsv", rows)
    try:
        return evaluate(maps="lesion_map", subjects=table, out=folder / out, overrides=overrides)
    except UserError as error:
        if not hasattr(error, "results"):
            raise
        return error.results


def test_maps_are_measured_on_a_runs_voxels_calibrated_and_compared(rows, tmp_path, monkeypatch):
    # The run gives a scan without a mask the one that its training controls share, which is smaller than the brain.
    shared = brain() & (np.arange(SHAPE[0]) < 22)[:, None, None]
    name = save(tmp_path / "shared.nii", np.uint8(shared))
    rows = [row | {"brain_mask": name if row["split"] == "train" else "n/a"} for row in rows]
    control, *patients = evaluated(rows, tmp_path).rows
    for n, row in zip((10, 11), patients, strict=True):
        assert row["aupr"] == pytest.approx(average_precision_score(lesion()[shared], tool(n, True)[shared]))
        outlined = nib.load(tmp_path / f"out/masks/default/secret0{n}_clusters.nii.gz").get_fdata() > 0
        assert row["dice"] == pytest.approx(2 * (outlined & (lesion() > 0)).sum() / (outlined.sum() + lesion().sum()))
        assert (row["detector"], row["flagged"], row["p_value"]) == ("default", True, 1 / 4)
        assert 0.7 < row["dataset_dice"] <= row["best_dice"] + 1e-6
    assert control["flagged"] is not None

    settings = RATE | {"data.channels": "T1w", "tracker.mode": "disabled", "evaluation.after_training": "test"}
    run = train("zscore", tmp_path / "run", tmp_path / "maps.tsv", settings)
    monkeypatch.setattr(report, "write_figures", lambda *_: [])
    compare([run, tmp_path / "out"], tmp_path / "both")
    assert {row["name"] for row in read_rows(tmp_path / "both/curves.tsv")} == {"run", "out", "blind"}
    evaluated([{key: row[key] for key in row if key != "T1w"} | {"brain_mask": name} for row in rows], tmp_path, "bare")
    assert "different channels" not in compare([run, tmp_path / "bare"], tmp_path / "both", maps=False).read_text()
    with pytest.raises(UserError, match="other maps"):
        evaluated(rows, tmp_path, "run/evaluation")
    with pytest.raises(UserError, match="Choose another --out"):
        evaluate(run, out=tmp_path / "out")
    save(tmp_path / "map11.nii.gz", tool(0, True))
    with pytest.raises(UserError, match="other maps, such as secret011"):
        evaluated(rows, tmp_path)


def test_without_calibration_controls_the_missing_figures_are_named(rows, tmp_path, capsys):
    table = write_rows(tmp_path / "test.tsv", rows[-3:])
    assert main(["evaluate", "--maps", "lesion_map", "--subjects", str(table), "--out", str(tmp_path / "out")]) == 0
    said = "no verdict, false-alarm rate, mask Dice"
    assert said in capsys.readouterr().err
    assert said in (tmp_path / "out/report.html").read_text()
    row = read_rows(tmp_path / "out/metrics.tsv")[-1]
    assert [row[name] for name in ("flagged", "dice", "lesion_f1", "hd95_mm")] == ["n/a"] * 4
    assert float(row["aupr"]) == pytest.approx(average_precision_score(lesion()[brain()], tool(11, True)[brain()]))


def test_the_column_of_maps_is_never_the_truth(rows, tmp_path):
    results = evaluated([{name: row[name] for name in row if name != "lesion"} for row in rows[-2:]], tmp_path)
    assert np.isnan([row["aupr"] for row in results.rows]).all()


def test_other_orientations_crops_and_nan(rows, tmp_path):
    scores = tool(11, True)
    image = nib.Nifti1Image(scores, AFFINE)
    nib.save(image.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "turned.nii")
    nib.save(image.slicer[2:, 1:], tmp_path / "cropped.nii")
    holed = scores.copy()
    holed[5], holed[15, 15, 3] = np.nan, np.inf
    save(tmp_path / "holed.nii", holed)
    forms = ("turned", "cropped", "holed")
    rows = [
        rows[-1] | {"participant_id": form, "lesion_map": f"{form}.nii", "T1w": save(tmp_path / f"{n}.nii", scan(n))}
        for n, form in enumerate(forms)
    ]
    results = evaluated(rows, tmp_path)
    cropped = np.where((np.arange(SHAPE[0]) < 2)[:, None, None], np.nan, scores)
    for row, expected in zip(results.rows, (scores, cropped, np.minimum(holed, np.nanmax(scores))), strict=True):
        expected = np.nan_to_num(expected, nan=np.nanmin(expected[brain()]))
        assert row["aupr"] == pytest.approx(average_precision_score(lesion()[brain()], expected[brain()]), abs=2e-3)
    assert results.warnings.keys() == {"cropped", "holed"}


@pytest.mark.parametrize(
    ("data", "affine", "reason"),
    [
        (None, None, "has no map"),
        (tool(0, True), np.diag([-2, 2.5, 3, 1]), "lost its header"),
        (np.full(SHAPE, np.nan, np.float32), AFFINE, "no finite score"),
        (np.stack([tool(0, False), tool(0, True)], axis=-1), AFFINE, "one 3D volume"),
    ],
)
def test_a_patient_without_a_usable_map_is_listed_and_missed(rows, tmp_path, data, affine, reason):
    rows[-1]["lesion_map"] = "" if data is None else save(tmp_path / "bad.nii", data, affine)
    results = evaluated(rows[6:], tmp_path)
    (row,) = read_rows(tmp_path / "out/unscored.tsv")
    assert (row["participant_id"], reason in row["reason"]) == ("secret011", True)
    for name in ("aupr", "dice", "dataset_dice"):
        assert results.summary[0][f"{name}_mean"] == pytest.approx(results.rows[-1][name] / 2)


def test_binary_maps_are_the_tools_own_outlines_and_need_no_scans(rows, tmp_path):
    marked, mask = np.roll(lesion(), 1, axis=0), save(tmp_path / "brain.nii", np.uint8(brain()))
    marked[18, 10, 2] = 1
    for row in (rows := rows[-3:]):
        row |= {"brain_mask": mask}
        save(tmp_path / row["lesion_map"], 255 * marked * np.uint8(row["group"] == "patient"))
        del row["T1w"]
    control, patient, _ = evaluated(rows, tmp_path, overrides={}).rows
    assert (control["flagged"], patient["flagged"], patient["clusters"]) == (False, True, 2)
    found = [patient[name] for name in ("dice", "lesion_precision", "lesion_f1", "volume_error", "hd95_mm")]
    assert found == pytest.approx([2 * 40 / (50 + 51), 1 / 2, 2 / 3, 1 / 50, 2])


def test_sessions_misses_and_false_alarms_add_up_as_worked_by_hand(tmp_path, monkeypatch):
    """Voxels are 2 × 2.5 × 3 mm, and the lesion is 5 × 5 × 2 of them."""
    moved = [np.roll(lesion(), 1, axis) for axis in range(3)]
    visits = [
        ("a", 1, "patient", 50, "F", moved[1]),
        ("a", 2, "patient", 51, "F", moved[2]),
        ("b", 1, "patient", 50, "M", moved[0]),
        ("c", 1, "patient", 50, "M", 0 * lesion()),
        ("d", 1, "patient", 50, "M", None),
        ("e", 1, "control", 25, "F", lesion()),
        ("f", 1, "control", 65, "F", 0 * lesion()),
        ("g", 1, "control", 65, "M", 0 * lesion()),
    ]
    truth, mask = save(tmp_path / "lesion.nii", lesion()), save(tmp_path / "brain.nii", np.ones(SHAPE, np.uint8))
    rows = [
        dict(zip(("participant_id", "session_id", "group", "age", "sex"), about, strict=True))
        | {"split": "test", "brain_mask": mask, "lesion": truth if "patient" in about else "n/a"}
        | {"lesion_map": "n/a" if marked is None else save(tmp_path / f"{n}.nii", marked)}
        for n, (*about, marked) in enumerate(visits)
    ]
    by_scan = evaluated(rows, tmp_path, overrides={}).summary[0]
    assert [by_scan[name] for name in ("dice_mean", "hd95_mm_mean", "hd95_mm_scans")] == pytest.approx([0.42, 2.5, 3])

    monkeypatch.setattr(report, "write_figures", lambda *_: [])
    compare([tmp_path / "out"], tmp_path / "compared")
    found = {
        (line["stratum"], line["metric"]): (float(line["mean"]), int(line["participants"]))
        for line in read_rows(tmp_path / "compared/summary.tsv")
        if line["name"] == "out"
    }
    expected = {
        ("n/a", "dice"): ((0.65 + 0.8) / 4, 4),
        ("n/a", "hd95_mm"): ((2.75 + 2) / 2, 2),
        ("n/a", "lesion_f1"): (2 / 4, 4),
        ("n/a", "volume_error"): (2 / 4, 4),
        ("n/a", "medium_found"): (2 / 4, 4),
        ("20 to 39", "controls_flagged"): (1, 1),
        ("60 to 79", "controls_flagged"): (0, 2),
        ("F", "controls_flagged"): (1 / 2, 2),
    }
    np.testing.assert_allclose([found[key] for key in expected], list(expected.values()))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--maps", "lesion"], "must name the column of maps"),
        (["--maps", "lesion_map", "--trainer.devices", "2"], "cannot be set with --maps"),
        (["run", "--maps", "lesion_map"], "takes the place of a run"),
        ([], "nothing to evaluate"),
    ],
)
def test_mistakes_are_named(rows, tmp_path, capsys, words, message):
    table = write_rows(tmp_path / "maps.tsv", rows)
    assert main(["evaluate", *words, "--subjects", str(table), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
