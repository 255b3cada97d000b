import socket

import pytest
from phantoms import QUICK, read_rows, wandb_records

from uad_lightning import evaluate, train

OFFLINE = {name: value for name, value in QUICK.items() if name != "tracker.mode"}


def history(records):
    return [record["history"]["item"] for record in records if record["type"] == "history"]


def test_by_default_one_offline_run_gets_the_results_and_nothing_about_subjects(table, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    run = train("jeanzad", tmp_path / "run", table, OFFLINE)
    evaluation = evaluate(run)
    training, evaluating = wandb_records(run)
    assert len({path.name for path in run.glob("wandb/*/*.wandb")}) == 1
    logged = {row["step"]: row["train/loss"] for row in history(training) if "train/loss" in row}
    assert logged == pytest.approx(
        {int(row["step"]): float(row["train/loss"]) for row in read_rows(run / "metrics.csv")}
    )
    assert history(evaluating)[0]["evaluation/default/aupr"] == evaluation.summary[0]["aupr_mean"]

    files = [path for path in run.glob("wandb/*/files/**/*") if path.is_file()]
    assert {path.suffix for path in files} == {".json"}
    uploaded = str([training, evaluating]) + "".join(path.read_text() for path in files)
    assert not any(private in uploaded for private in ("secret0", str(table.parent), f"'{socket.gethostname()}'"))


def test_subject_data_is_sent_when_asked_but_a_stored_run_cannot_ask(table, tmp_path):
    run = train("sae", tmp_path / "run", table, OFFLINE | {"tracker.subject_data": True})
    (records,) = wandb_records(run)
    assert "secret010" in str(records)
    assert list(run.glob("wandb/*/files/media/images/reconstructions*.png"))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("mode: offline", "mode: online"))
    (records,) = wandb_records(evaluate(run, out=tmp_path / "elsewhere").folder)
    assert "secret0" not in str(records)


def test_a_tracker_failure_loses_no_result(table, tmp_path, monkeypatch, caplog):
    def refuse(**settings):
        raise RuntimeError(f"no {settings['mode']} today")

    monkeypatch.setattr("wandb.init", refuse)
    run = train("sae", tmp_path, table, QUICK | {"tracker.mode": "online"})
    assert "wandb failed (no online today)" in caplog.text
    assert len(read_rows(run / "validation/metrics.tsv")) == 6
