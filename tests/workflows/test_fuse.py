import shutil

import numpy as np
import pytest
from phantoms import AFFINE, QUICK, assert_same_maps, brain, maps, read_rows, save, scan, write_cohort, write_rows
from PIL import Image

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.cli import main
from uad_lightning.io.images import read_volume
from uad_lightning.postprocess import Postprocess

SPLITS = ["train"] * 9 + ["val"] + ["calibration"] * 4 + ["test"]
BRIEFLY = QUICK | {"trainer.max_epochs": 1, "evaluation.after_training": "none", "evaluation.false_alarm_rate": 0.25}


def edited(table, name, change):
    """A copy of `table` in which `change` gives each row's new cells, or `None` to drop it."""
    rows = [(row, change(index, row)) for index, row in enumerate(read_rows(table))]
    return write_rows(table.with_name(name), [row | cells for row, cells in rows if cells is not None])


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("two"), ("T1w", "FLAIR"), SPLITS)


@pytest.fixture(scope="module")
def runs(both):
    """One run for each modality. The second trained on the first's first calibration control."""
    second = edited(both, "second.tsv", lambda index, row: {"split": "train"} if index == 10 else {})
    own = {"data.channels": "T1w", "detectors.balls": "csvdd-ps"}
    other = {"data.channels": "FLAIR", "detectors.default": "loc-binned", "detectors.five": "ps-ensemble"}
    return [
        uad.train("sae", both.parent / name, table, BRIEFLY | settings)
        for name, table, settings in [("t1", both, own), ("flair", second, other)]
    ]


@pytest.fixture(scope="module")
def fused(runs, both):
    return uad.fuse(runs, both.parent / "fused")


def test_the_fused_map_is_the_mean_of_the_runs_own(runs, fused, tmp_path):
    first, second = (maps(uad.evaluate(run, out=tmp_path / run.name).folder) for run in runs)
    found = maps(fused.folder)
    assert len(found) == 6
    for (detector, name), scores in found.items():
        expected = (first["balls", name] + second["default", name]) / 2 if detector == "fused" else first["blind", name]
        np.testing.assert_allclose(scores[brain()], expected[brain()], atol=1e-7)
        assert scores[~brain()].max() == scores.min()
    overall = {row["detector"]: row for row in read_rows(fused.folder / "summary.tsv") if row["scope"] == "overall"}
    assert float(overall["fused"]["auroc_mean"]) > 0.9
    assert "fused" in (fused.folder / "report.html").read_text()


def test_probabilities_show_in_the_pictures(runs, fused, tmp_path):
    for folder in (fused.folder, uad.evaluate(runs[1], out=tmp_path).folder):
        red, _, blue = np.asarray(Image.open(folder / ".work" / "secret015.png").convert("RGB"), int).T
        assert (red - blue).max() > 100


def test_the_threshold_comes_from_the_calibration_controls_that_the_runs_share(runs, both, fused, tmp_path):
    shared = edited(both, "shared.tsv", lambda index, row: {} if index in (11, 12, 13) else None)
    folders = [uad.predict(run, out=tmp_path / run.name, subjects=shared).folder for run in runs]
    statistics = []
    for path in folders[0].glob("maps/balls/*"):
        one, other = read_volume(path), read_volume(folders[1] / "maps" / "default" / path.name)
        measure = Postprocess().measure((one.data + other.data) / 2, one.data > one.data.min(), one.grid)
        statistics.append(measure.profile.peak)
    assert len(statistics) == 3
    rows = [row for row in fused.rows if row["detector"] == "fused"]
    assert [row["threshold"] for row in rows] == pytest.approx([max(statistics)] * 3)
    assert {row["p_value"] for row in rows} <= {0.25, 0.5, 0.75, 1}


def test_the_command_takes_a_detector_for_each_run_and_one_table(runs, both, fused, tmp_path, capsys):
    words = ["fuse", *runs, "--out", tmp_path, "--detector", "balls", "default", "--subjects", both]
    assert main([*map(str, words), "--evaluation.false_alarm_rate", "0.05"]) == 0
    assert "fused" in capsys.readouterr().out
    assert_same_maps(tmp_path, fused.folder)
    assert {row["flagged"] for row in read_rows(tmp_path / "metrics.tsv")} == {"n/a"}
    assert "only those that all the runs share" in (tmp_path / "report.html").read_text()


def test_two_detectors_of_one_run_are_fused_on_the_val_split(runs, tmp_path):
    results = uad.fuse([runs[1]] * 2, tmp_path, ["default", "five"], split="val")
    assert {row["participant_id"] for row in results.rows} == {"secret009"}


def test_repeating_it_scores_nothing_and_other_results_are_kept(runs, both, fused, tmp_path):
    out = shutil.copytree(fused.folder, tmp_path / "out")
    times = [path.stat().st_mtime_ns for path in sorted(out.glob("maps/*/*"))]
    uad.fuse(runs, out)
    with pytest.raises(UserError, match="fusion of other runs or detectors"):
        uad.fuse(runs, out, ["balls", "five"])
    name = save(both.with_name("new.nii.gz"), scan(99))
    with pytest.raises(UserError, match="fusion of other scans, such as secret014"):
        uad.fuse(runs, out, subjects=edited(both, "new.tsv", lambda i, row: {"FLAIR": name} if i == 14 else {}))
    with pytest.raises(UserError, match="Choose another --out"):
        uad.evaluate(runs[0], out=out)
    assert times == [path.stat().st_mtime_ns for path in sorted(out.glob("maps/*/*"))]


def test_a_bad_file_of_either_run_stops_no_other_scan_and_its_row_goes_once_it_is_mended(runs, both, fused, tmp_path):
    both.with_name("cut.nii.gz").write_bytes(both.with_name("secret015_FLAIR.nii.gz").read_bytes()[:500])
    table = edited(both, "cut.tsv", lambda index, row: {"FLAIR": "cut.nii.gz"} if index == 15 else {})
    for _ in ("before it has a result", "and after"):
        with pytest.raises(UserError, match=r"(?s)2 of 3 scans are scored.*cut\.nii\.gz") as raised:
            uad.fuse(runs, tmp_path, subjects=table)
        assert {row["participant_id"] for row in raised.value.results.rows} == {"secret014", "secret016"}
        assert [row["participant_id"] for row in read_rows(tmp_path / "unscored.tsv")] == ["secret015"]
        assert "secret015" in (tmp_path / "report.html").read_text()
        assert not uad.fuse(runs, tmp_path).unscored
    assert_same_maps(tmp_path, fused.folder)


def test_the_measures_that_the_first_format_left_are_not_read(runs, fused, tmp_path):
    out = shutil.copytree(fused.folder, tmp_path / "out", ignore=shutil.ignore_patterns("calibration*"))
    (out / ".work/calibration").mkdir()
    (out / ".work/calibration/0.json").write_text("[0.9, [0.1, 0.6]]")
    assert read_rows(uad.fuse(runs, out).folder / "metrics.tsv") == read_rows(fused.folder / "metrics.tsv")


def test_what_cannot_be_fused_is_refused_before_anything_is_written(runs, both, trained, tmp_path):
    def refused(message, runs=runs, **arguments):
        with pytest.raises(UserError, match=message):
            uad.fuse(runs, tmp_path / "out", **arguments)

    refused("needs two runs or more", runs[:1])
    refused("3 values for 2 runs", detector=["a", "b", "c"])
    refused("no detector called ball. Did you mean balls", detector="ball")
    refused("default of .*t1 is not calibrated.*with --detector: balls", detector="default")
    refused("is not calibrated.*uad fit", [trained, runs[1]])
    refused("logs nothing to wandb", overrides={"tracker.mode": "online"})
    twice = edited(both, "twice.tsv", lambda index, row: {"FLAIR": "secret015_FLAIR.nii.gz"} if index == 14 else {})
    refused("secret015_FLAIR.nii.gz", subjects=twice)
    fewer = edited(both, "fewer.tsv", lambda index, row: None if index == 15 else {})
    refused("secret015 is not among the test rows of .*fewer.tsv", subjects=[both, fewer])
    sick = edited(both, "sick.tsv", lambda index, row: {"group": "patient"} if index == 14 else {})
    refused("secret014 is a control in one table and a patient in another", subjects=[both, sick])
    seen = edited(both, "seen.tsv", lambda index, row: {"split": "test"} if index == 0 else {})
    refused("participant secret000 was used to train", subjects=seen)
    # Only the second run trained on this file, and only the first is asked to read it.
    swapped = edited(both, "swapped.tsv", lambda i, row: {"T1w": "secret000_FLAIR.nii.gz"} if i == 14 else {})
    refused("for .*flair, .*secret000_FLAIR.nii.gz of secret014 is identical", subjects=swapped)
    assert not (tmp_path / "out").exists()


def test_runs_on_other_grids_are_refused(runs, tmp_path):
    table = write_cohort(tmp_path / "moved", splits=["train"] * 2, first_seed=50)
    for seed, row in enumerate(read_rows(table)):
        save(table.with_name(row["T1w"]), scan(seed), AFFINE + np.eye(4, k=3) * 5)
    table = edited(table, "controls.tsv", lambda index, row: {} if row["group"] == "control" else None)
    moved = uad.train("zscore", tmp_path / "run", table, {"tracker.mode": "disabled", "detectors.default": "blind"})
    with pytest.raises(UserError, match=r"run is not on the grid of .*t1.* 5 mm"):
        uad.fuse([runs[0], moved], tmp_path / "out")


def test_too_few_controls_for_the_levels_are_refused_before_training(table, tmp_path):
    with pytest.raises(UserError, match="needs at least 26 controls in the train split, and there are 9"):
        uad.train("sae", tmp_path / "run", table, QUICK | {"detectors.default": "csvdd-loc"})
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.parametrize(("preset", "method"), [("loc", "one-class SVM"), ("csvdd-ps", "concentric SVDD")])
def test_a_solver_that_does_not_converge_gives_one_message(run, preset, method, monkeypatch, capsys):
    monkeypatch.setattr("uad_lightning.solvers.smo.MAX_STEPS_PER_POINT", 0)
    assert main(["fit", str(run), "--detector", preset, "--name", "stuck"]) == 2
    assert f"The {method} did not converge" in capsys.readouterr().err
    assert not (run / "detectors" / "stuck" / "manifest.json").exists()
