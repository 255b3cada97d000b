"""Every submitted scan has a result or a reason, and a refusal never flatters a method."""

import shutil

import numpy as np
import pytest
from phantoms import brain, lesion, read_rows, save, scan, write_cohort, write_rows

from uad_lightning import UserError, check, compare, evaluate, predict, train
from uad_lightning.cli import main
from uad_lightning.cohort import checks
from uad_lightning.scoring.mean_curves import mean_curves
from uad_lightning.scoring.scorer import Scorer

GOOD, BAD, CONTROL = "secret015", "secret016", "secret014"


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(
        tmp_path_factory.mktemp("cohort"), splits=["train"] * 9 + ["val"] + ["calibration"] * 3 + ["test"] * 2
    )


@pytest.fixture(scope="module")
def run(cohort):
    return train(
        "zscore", cohort.parent / "run", cohort, {"tracker.mode": "disabled", "evaluation.false_alarm_rate": 0.25}
    )


@pytest.fixture
def table(cohort, tmp_path):
    """A copy to damage, in a folder whose name must reach no page."""
    return shutil.copytree(cohort.parent, tmp_path / "Jane Doe", ignore=shutil.ignore_patterns("run")) / cohort.name


def image(table, name):
    return table.with_name(f"{name}_T1w.nii.gz")


def failing(command, *arguments, **options):
    with pytest.raises(UserError) as raised:
        command(*arguments, **options)
    return raised.value


def change(table, name, **cells):
    return write_rows(table, [row | (cells if row["participant_id"] == name else {}) for row in read_rows(table)])


DAMAGES = {
    "does not exist": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:900]),
    "not on the grid": lambda path: save(path, scan(1)[2:]),
    "unlike the controls": lambda path: save(path, (200 - scan(1)) * brain()),
    "negative": lambda path: save(path, (scan(1) - 100) * brain()),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_bad_file_stops_no_other_and_its_row_goes_once_it_is_mended(cause, run, table, tmp_path, capsys):
    path, out = image(table, BAD), tmp_path / "out"
    sound, words = path.read_bytes(), ["predict", str(run), str(path), str(image(table, GOOD)), "--out", str(out)]
    DAMAGES[cause](path)
    assert main(words) == 2
    printed = capsys.readouterr()
    assert GOOD in printed.out
    assert str(path) in printed.err
    assert "data.intensity" not in printed.err
    (row,) = read_rows(out / "unscored.tsv")
    assert row["participant_id"] == f"{BAD}_T1w"
    assert cause in row["reason"]
    assert {row["participant_id"] for row in read_rows(out / "metrics.tsv")} == {f"{GOOD}_T1w"}
    page = (out / "report.html").read_text()
    assert cause in page
    assert "Jane Doe" not in page

    assert len(predict(run, image(table, CONTROL), out=out).unscored) == 1
    path.write_bytes(sound)
    assert main(words) == 0
    assert read_rows(out / "unscored.tsv") == []
    assert "Not scored" not in (out / "report.html").read_text()


@pytest.mark.parametrize("error", [MemoryError, RuntimeError, OSError])
@pytest.mark.parametrize(("owner", "name"), [(checks, "read_channels"), (Scorer, "find")])
def test_any_exception_belongs_to_its_scan_alone(error, owner, name, run, tmp_path, monkeypatch):
    real = getattr(owner, name)

    def fragile(*arguments):
        if any(getattr(one, "name", None) == BAD for one in arguments):
            raise error("odd")
        return real(*arguments)

    monkeypatch.setattr(owner, name, fragile)
    results = failing(evaluate, run, out=tmp_path).results
    assert [(row["participant_id"], error.__name__ in row["reason"]) for row in results.unscored] == [(BAD, True)]
    assert len(results.rows) == 2 * 3


def test_a_refused_patient_is_missed_in_the_summary_the_curves_and_a_comparison(run, table, tmp_path):
    whole = evaluate(run, table, tmp_path / "whole")
    for name in (BAD, CONTROL):
        image(table, name).unlink()
    results = failing(evaluate, run, table, tmp_path / "part").results
    (row,), mean = (row for row in results.rows[::2] if row["participant_id"] == GOOD), results.summary[0]
    assert min(row["aupr"], row["dice"]) > 0.5
    for metric in ("auroc", "aupr", "aupro30", "best_dice", "dice", "lesion_sensitivity", "medium_found"):
        assert mean[f"{metric}_mean"] == pytest.approx(row[metric] / 2)
    assert np.isnan([mean["small_found_mean"], mean["large_found_mean"]]).all()
    assert (mean["hd95_mm_mean"], mean["hd95_mm_scans"]) == (row["hd95_mm"], 1)
    assert f"{row['hd95_mm']:.3f} (n = 1 of 2)" in (results.folder / "report.html").read_text()
    assert (mean["scans"], mean["patients_flagged_mean"], mean["scan_auroc_mean"]) == (2, 0.5, 0.5)
    assert mean["controls_flagged_mean"] == results.rows[0]["flagged"]
    assert mean_curves(results.folder)[-1]["roc_y"] == 0.5

    page = compare([whole.folder, results.folder], tmp_path / "compared")
    lines = read_rows(page.with_name("summary.tsv"))
    found = {line["metric"]: line for line in lines if (line["name"], line["scope"]) == ("part", "overall")}
    assert (float(found["aupr"]["mean"]), found["aupr"]["participants"]) == (pytest.approx(row["aupr"] / 2), "2")
    assert float(found["patients_flagged"]["mean"]) == float(found["medium_found"]["mean"]) == 0.5
    assert f"part did not score {CONTROL}, {BAD}" in page.read_text()
    assert "Jane Doe" not in page.read_text()


def test_the_side_is_the_subjects_own(run, tmp_path):
    right, left = 90 * lesion(), 90 * np.roll(lesion(), 10, axis=0)
    spots = {"right": right, "left": left, "both": right + left}
    files = [tmp_path / save(tmp_path / f"{name}.nii", scan(70) + spot * brain()) for name, spot in spots.items()]
    assert [row["side"] for row in predict(run, files, out=tmp_path / "out").rows[::2]] == list(spots)


def test_a_mask_that_breaks_later_sets_its_result_aside_until_it_is_mended(run, table, tmp_path):
    own = table.with_name(save(table.with_name("own.nii.gz"), lesion() * np.uint8(2)))
    labels, sound = {"data.lesion_labels": [1, 2]}, own.read_bytes()
    first = evaluate(run, change(table, BAD, lesion=own.name), tmp_path / "out", overrides=labels)
    save(own, lesion()[1:] * np.uint8(2))
    results = failing(evaluate, run, table, tmp_path / "out", overrides=labels).results
    assert BAD not in {row["participant_id"] for row in results.rows}
    assert [line["aupr_mean"] for line in results.summary if (line["scope"], line.get("label")) == ("label", 2)] == [
        0,
        0,
    ]
    own.write_bytes(sound)
    assert (
        evaluate(run, table, tmp_path / "out", overrides=labels).summary[0]["aupr_mean"]
        == first.summary[0]["aupr_mean"]
    )


def test_with_every_scan_refused_all_are_listed_and_the_folder_stays_free(run, table, tmp_path):
    write_rows(table, [row | {"T1w": f"absent{row['participant_id']}.nii"} for row in read_rows(table)])
    assert len(failing(evaluate, run, table, tmp_path / "out").results.unscored) == 4
    assert "<b>4</b> not scored" in (tmp_path / "out/report.html").read_text()
    assert evaluate(run, out=tmp_path / "out", overrides={"evaluation.false_alarm_rate": 0.5}).unscored == []


@pytest.mark.parametrize("fault", ["unseen people", "duplicate", "data.lesion_labels", "no column for the channel"])
def test_a_fault_of_the_table_or_the_settings_stops_all_work(fault, run, table, tmp_path):
    if fault == "data.lesion_labels":
        save(table.with_name("lesion.nii.gz"), lesion() * np.uint8(4))
    elif fault == "no column for the channel":
        table.write_text(table.read_text().replace("\tT1w\t", "\tscan\t"))
    else:
        change(table, BAD, **({"participant_id": GOOD} if fault == "duplicate" else {"T1w": "secret000_T1w.nii.gz"}))
    message = str(failing(evaluate, run, table, tmp_path / "out"))
    assert fault in message
    assert "data.channels" not in message
    assert not (tmp_path / "out").exists()


def test_before_training_the_advice_names_settings_and_no_run_and_the_sheet_no_folder(table):
    DAMAGES["negative"](image(table, BAD))
    DAMAGES["unlike the controls"](image(table, GOOD))
    message = str(failing(check, table))
    assert "set data.intensity" in message
    assert "`uad preprocess`" in message
    assert "--register" not in message
    sheet = table.with_name("subjects_check.html").read_text()
    assert f"{GOOD}_T1w.nii.gz is unlike" in sheet
    assert "Jane Doe" not in sheet
