import json
import re

import pytest
from phantoms import read_rows, save, scan, write_cohort, write_rows
from traps import statuses

from uad_lightning import UserError, compare, study
from uad_lightning.cli import main
from uad_lightning.experiments.compare import report
from uad_lightning.experiments.study import running
from uad_lightning.experiments.study.local import slot_environments
from uad_lightning.experiments.study.plan import load_plan
from uad_lightning.workflows.study_run import study_run


@pytest.fixture
def started(monkeypatch):
    """The runs that were started. They go in this process, which saves starting a server."""
    keys = []

    def run_here(tasks, slots, on_start, on_end):
        for key, (words, _) in tasks.items():
            keys.append(key)
            try:
                study_run(*words)
            except UserError as error:
                on_end(key, str(error))
            else:
                on_end(key, "")

    monkeypatch.setattr(running, "run_here", run_here)
    monkeypatch.setattr(report, "write_figures", lambda *_: [])
    return keys


def cells(page, heading, method):
    section = page.split(f"## {heading}\n")[1]
    return re.search(rf"^\| {method} \| (.*) \|$", section, re.MULTILINE)[1].replace("*", "").split(" | ")


def test_a_benchmark_scores_every_cohort_writes_one_page_and_resumes(started, tmp_path):
    table = write_cohort(tmp_path / "own", splits=["train"] * 9 + ["val"] + ["calibration"] * 4 + ["test"])
    other, out = write_cohort(tmp_path / "other", splits=[], first_seed=50), tmp_path / "out"
    (tmp_path / "other/secret051_T1w.nii.gz").write_text("cut short")
    words = ["study", "benchmark", "--out", str(out), "--data.subjects", str(table), "--cohorts.gliomas", str(other)]
    words += ["--trainer.max_time", "0:0:0:1", "--evaluation.false_alarm_rate", "0.2", "--benchmark.text", "Phantoms."]
    assert main([*words, "--methods", "zscore"]) == 0
    assert main([*words, "--methods", "slice-ae", "zscore"]) == 0
    assert started == ["zscore/seed-0", "slice-ae/seed-0"]

    page, run = (out / "results.md").read_text(), out / "runs/zscore/seed-0"
    assert not re.search(f"secret|{re.escape(tmp_path.name)}", page)
    assert all(text in page for text in ("Phantoms.", "**1 second**", "BraTS is 0.44", "counts as 0 for every method"))
    found, blind = read_rows(run / "cohorts/gliomas/metrics.tsv")
    assert float(found["dice"]) > 0.5
    dice, *others, distance, flagged = cells(page, "gliomas", "zscore")
    halves = [float(found[name]) / 2 for name in ("dice", "aupr", "dataset_dice", "lesion_f1")]
    assert [float(dice.split()[0]), *map(float, others)] == pytest.approx(halves, abs=6e-4)
    assert (distance, flagged) == (f"{float(found['hd95_mm']):.0f} (n = 1)", "1 of 2")
    assert float(cells(page, "gliomas", "blind")[1]) == pytest.approx(float(blind["aupr"]) / 2, abs=6e-4)
    assert cells(page, "Test split", "blind")[-2:] == ["0 of 2", "0 of 1"]
    assert cells(page, "Time", "zscore")[:2] == ["n/a", "n/a"]
    timings = json.loads((out / "runs/slice-ae/seed-0/timings.json").read_text())
    assert 1 <= timings["training"] < timings["preparing"]
    assert [len(seconds) for seconds in timings["scans"].values()] == [3, 1]
    assert not list(run.glob("**/reports/*.html"))
    assert len(read_rows(out / "comparison-gliomas/participants.tsv")) == 2 * 3
    with pytest.raises(UserError, match="cohort called stroke"):
        compare([out], tmp_path / "none", cohort="stroke")

    save(tmp_path / "other/secret051_T1w.nii.gz", scan(51, patient=True))
    assert main([*words, "--methods", "zscore"]) == 0
    assert cells((out / "results.md").read_text(), "gliomas", "zscore")[-1] == "2 of 2"


def test_a_cohort_that_the_runs_learn_from_is_refused_before_training(started, table, tmp_path):
    first = read_rows(table)[0]
    leak = write_rows(tmp_path / "leak.tsv", [{"participant_id": "new", "T1w": table.parent / first["T1w"]}])
    with pytest.raises(UserError, match="needs unseen people"):
        study("benchmark", tmp_path / "out", table, {"cohorts.leak": leak}, methods=["zscore"])
    assert not started
    assert statuses(study("benchmark", tmp_path / "out", table, methods=["zscore"], start=False)) == ["pending"]


def test_only_the_time_ends_training_and_one_flag_changes_it():
    runs = load_plan("benchmark", {"data.subjects": "t.tsv", "trainer.max_time": "0:0:1:0"}, trust=False).runs
    limits = {(one.max_time, one.max_epochs, one.max_steps) for one in (run.config.trainer for run in runs)}
    assert limits == {("0:0:1:0", None, None)}
    for jobs in (1, 3):
        slots = slot_environments([run.config.trainer for run in runs], jobs, threads=5)
        assert [slot["OMP_NUM_THREADS"] for slot in slots] == ["5"] * jobs


@pytest.mark.parametrize(
    ("settings", "methods", "message"),
    [
        ({}, ["zscor"], "no zscor. Did you mean"),
        ({"cohorts.a/b": "t.tsv"}, [], "becomes a folder"),
        ({"cohorts.a": "t.tsv", "raw_cohorts.A": "t.tsv"}, [], "a name of its own"),
        ({"benchmark.txt": "words"}, [], "no setting benchmark.txt"),
    ],
)
def test_mistakes_are_named(settings, methods, message):
    with pytest.raises(UserError, match=message):
        load_plan("benchmark", {"data.subjects": "t.tsv"} | settings, False, methods)
