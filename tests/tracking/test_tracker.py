import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import wandb
import yaml
from hypothesis import given
from hypothesis import strategies as st
from phantoms import QUICK, brain, read_rows, save, wandb_records, write_cohort, write_rows
from photos import write_set
from wandb_server import ENTITY, serving

from uad_lightning import UserError, dashboards, evaluate, index, sync, train
from uad_lightning.cli import main
from uad_lightning.config.run import load_config
from uad_lightning.tracking.sweeps import trial_arguments
from uad_lightning.tracking.tracker import Tracker, public_settings
from uad_lightning.tracking.workspaces import workspaces

ROOT = Path(__file__).parents[2]
OFFLINE = {name: value for name, value in QUICK.items() if name != "tracker.mode"}
ABOUT_SUBJECTS = {"reconstructions", "validation/maps", "validation/scans", "evaluation/maps", "evaluation/scans"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serving(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """A cohort with a patient in the val split, and enough calibration controls for a threshold at 50%."""
    table = write_cohort(tmp_path_factory.mktemp("labelled"), splits=["train"] * 5 + ["val", "calibration", "test"] * 2)
    *rows, patient = read_rows(table)
    return write_rows(table, [*rows, patient | {"split": "val"}])


@pytest.fixture(scope="module")
def studied(labelled, tmp_path_factory):
    """A run that was trained and then evaluated, with the tracker's defaults but for its group."""
    settings = OFFLINE | {"tracker.group": "my study", "evaluation.false_alarm_rate": 0.5}
    run = train("jeanzad", tmp_path_factory.mktemp("study") / "run", labelled, settings)
    evaluate(run)
    return run


def history(records):
    return [record["history"]["item"] for record in records if record["type"] == "history"]


def logged(folder):
    """The latest value of each key in the offline run. A table is read from its file, as a list of rows."""
    values = {}
    for segment, records in zip(sorted(folder.glob("wandb/offline-run-*")), wandb_records(folder), strict=True):
        for key, value in (item for row in history(records) for item in row.items()):
            name, _, field = key.partition(".")  # Tables and pictures are read back field by field.
            if field == "path":
                table = json.loads((segment / "files" / value).read_text())
                values[name] = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
            elif field in ("", "filenames"):
                values[name] = value
    return values


def panels(server, section=""):
    """The settings of each panel that the server was sent."""
    banks = [json.loads(view["spec"])["section"]["panelBankConfig"] for view in server.views.values()]
    parts = [part for bank in banks for part in bank["sections"] if part["name"].startswith(section)]
    return [panel["config"] for part in parts for panel in part["panels"]]


def lacking(panel, values):
    """What a panel shows that is not among the logged `values`."""
    if "metricRegex" in panel:
        return set() if any(re.search(panel["metricRegex"], key) for key in values) else {panel["metricRegex"]}
    if "userQuery" in panel:
        key = panel["userQuery"]["queryFields"][0]["fields"][0]["args"][0]["value"]
        rows = values.get(key, [])
        return {(key, name) for name in panel["fieldSettings"].values() if all(row.get(name) is None for row in rows)}
    if "panel2Config" in panel:
        return {panel["panel2Config"]["exp"]["fromOp"]["inputs"]["key"]["val"]} - set(values)
    return {*(panel.get("metrics") or panel["mediaKeys"]), panel.get("xAxis", "step")} - set(values)


def write_segment(folder, run_id, *values):
    folder.mkdir(parents=True, exist_ok=True)
    with Tracker(load_config("sae", {"data.subjects": "unread.tsv"}), folder, run_id, run_id) as tracker:
        for value in values:
            tracker.log_metrics({"x": value}, value)


def test_one_offline_run_holds_the_values_of_the_local_files(studied):
    training, _ = wandb_records(studied)
    assert len({path.name for path in studied.glob("wandb/*/*.wandb")}) == 1
    losses = {row["step"]: row["train/loss"] for row in history(training) if "train/loss" in row}
    local = {int(row["step"]): float(row["train/loss"]) for row in read_rows(studied / "metrics.csv")}
    assert losses == pytest.approx(local)
    values, summary = logged(studied), read_rows(studied / "evaluation/summary.tsv")
    assert values["evaluation/default/aupr"] == pytest.approx(float(summary[0]["aupr_mean"]))
    assert values["evaluation/default/hd95_mm_scans"] == int(summary[0]["hd95_mm_scans"])
    assert [row["site"] for row in values["evaluation/sites"]] == ["(all)", "north", "south"]
    for curve in ("roc", "pr", "pro"):
        x, y = ([row[f"{curve}_{axis}"] for row in values["evaluation/curves"]] for axis in "xy")
        assert np.trapezoid(y, x) == pytest.approx(float(summary[0][f"au{curve}_mean"]), abs=0.01)


def test_an_evaluation_outside_its_run_gets_curves_and_can_be_named(tmp_path):
    table, inner = write_cohort(tmp_path / "cohort"), brain().astype(np.uint8)
    inner[18:] = 0
    mask = save(table.with_name("mask.nii.gz"), inner)
    masked = write_rows(table.with_name("masked.tsv"), [row | {"brain_mask": mask} for row in read_rows(table)])
    run = train("zscore", tmp_path / "run", masked, {"evaluation.after_training": "none"})
    # These scans have no mask of their own, so the curves need the run's.
    results = evaluate(run, table, tmp_path / "outside", overrides={"tracker.group": "mine", "tracker.method": "z"})
    x, y = ([row[f"pr_{axis}"] for row in logged(results.folder)["evaluation/curves"]] for axis in "xy")
    assert np.trapezoid(y, x) == pytest.approx(results.summary[0]["aupr_mean"], abs=0.01)
    assert all(word in str(wandb_records(results.folder)) for word in ("'mine'", "'z-"))


def test_the_pooled_rows_of_pictures_are_logged_as_numbers(tmp_path):
    table = index(write_set(tmp_path / "photos"), tmp_path / "subjects.tsv")
    run = train("zscore", tmp_path / "run", table, {"data.image_size": 24, "evaluation.after_training": "test"})
    values, rows = logged(run), [row for row in read_rows(run / "evaluation/summary.tsv") if row["scope"] == "pooled"]
    assert len(rows) == 2
    for row in rows:
        for name in ("aupr", "scan_auroc"):
            assert values[f"evaluation/{row['detector']}/pooled/{name}"] == pytest.approx(float(row[f"{name}_mean"]))
    assert values["evaluation/curves"]


def test_by_default_every_panel_is_fed_but_those_about_subjects(studied, server):
    dashboards()
    values = logged(studied)
    assert set().union(*(lacking(panel, values) for panel in panels(server))) == ABOUT_SUBJECTS


def test_by_default_no_id_path_host_or_image_is_stored_or_sent(studied, labelled, server, tmp_path):
    moved = shutil.copytree(studied, tmp_path / "moved")
    sync(moved)
    files = [path for path in studied.glob("wandb/*/files/**/*") if path.is_file()]
    assert {path.suffix for path in files} == {".json"}
    assert {path.name for path in files} <= {Path(name).name for name in server.files}
    assert {Path(name).suffix for name in server.files} == {".json", ".yaml"}
    stored = [json.dumps(wandb_records(studied)).encode(), *(path.read_bytes() for path in files)]
    for private in ("secret0", labelled.parent, studied, moved, ROOT, sys.prefix, f'"{socket.gethostname()}"'):
        assert str(private).encode() not in b"".join([*stored, *server.received])


def test_subject_data_feeds_the_other_panels_but_a_stored_run_cannot_ask(labelled, server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    run = train("sae", tmp_path / "run", labelled, OFFLINE | {"tracker.subject_data": True, "tracker.group": "g"})
    evaluate(run, overrides={"tracker.subject_data": True})
    values = logged(run)
    assert set(values) >= ABOUT_SUBJECTS
    assert "secret005" in str(values["validation/scans"])
    assert list(run.glob("wandb/*/files/media/images/reconstructions*.png"))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("mode: offline", "mode: online"))
    (records,) = wandb_records(evaluate(run, out=tmp_path / "elsewhere").folder)
    assert "secret0" not in str(records)
    assert not server.received

    sync(tmp_path)
    assert sorted((one["groupName"], one["jobType"]) for one in server.runs.values()) == [
        ("g", "evaluate"),
        ("g", "train"),
    ]


def test_the_loss_panels_show_the_terms_of_another_family(labelled, server, tmp_path):
    settings = {"trainer.max_epochs": 1, "trainer.log_every_n_steps": 1, "evaluation.after_training": "none"}
    values = logged(train("vae3d/vae", tmp_path / "run", labelled, settings))
    dashboards()
    losses = panels(server, "Losses")
    assert [lacking(panel, values) for panel in losses] == [set()] * 4
    shown = {key for key in values for panel in losses if re.search(panel.get("metricRegex", "^$"), key)}
    assert shown == {name for name in read_rows(tmp_path / "run/metrics.csv")[0] if "/" in name} >= {"train/kl"}


def test_a_method_is_its_settings_but_for_the_seed_the_data_and_the_machine():
    def method(**changes):
        return public_settings(load_config("sae", {"data.subjects": "a.tsv"} | changes))["method"]

    assert method() == method(seed=3, **{"data.subjects": "b.tsv", "trainer.devices": 2, "tracker.name": "x/seed-0"})
    assert method() != method(**{"model.similarity_weight": 1})
    assert method(**{"tracker.method": "mine"}) == "mine"


def test_a_path_among_a_models_settings_is_withheld():
    config = load_config("padim", {"data.subjects": "a.tsv", "model.weights_file": "/home/ada/net.safetensors"})
    assert public_settings(config)["model"]["weights_file"] == public_settings(config)["data"]["subjects"] == "(a path)"


@pytest.mark.parametrize("call", ["init", "Run.define_metric", "Run.log", "Table", "Image", "Run.finish"])
def test_a_failure_of_any_call_is_one_warning(call, server, tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("not today")

    config = load_config("sae", {"data.subjects": "unread.tsv", "tracker.subject_data": True})
    with monkeypatch.context() as patch:
        patch.setattr(f"wandb.{call}", refuse)
        with Tracker(config, tmp_path, "a", "a") as tracker:
            tracker.log_metrics({"x": 1})
            tracker.log_tables(lambda: {"table": [{"x": 1}]}, about_subjects=False)
            tracker.log_subject_pictures("pictures", {"one": ROOT / "docs/images/report.png"})
    assert caplog.text.count("wandb failed (not today)") == 1


def test_a_failure_in_the_middle_of_training_changes_no_result(table, trained, server, tmp_path, monkeypatch, caplog):
    def log(run, row):
        if row["step"] > 5:
            raise OSError("disk full")

    monkeypatch.setattr("wandb.Run.log", log)
    run = train("jeanzad", tmp_path / "run", table, OFFLINE)
    assert "wandb failed (disk full)" in caplog.text
    for name in ("metrics.csv", "validation/metrics.tsv"):
        assert read_rows(run / name) == read_rows(trained / name)


@pytest.mark.parametrize("fault", ["no key", "Viewer", "UpsertBucket"])
def test_a_run_that_cannot_go_online_is_kept_offline(fault, server, tmp_path, monkeypatch, caplog):
    server.refused.add(fault)
    if fault == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
    config = load_config("sae", {"data.subjects": "unread.tsv", "tracker.mode": "online"})
    with Tracker(config, tmp_path, "a", "a") as tracker:
        tracker.log_metrics({"x": 7})
    assert f"uad sync {tmp_path}" in caplog.text
    assert logged(tmp_path)["x"] == 7


def test_sync_appends_segments_in_order_and_once(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    study = tmp_path / "a study; $HOME"
    for values in ([1, 2], [0], [3]):
        write_segment(study / "first", "a", *values)
    oldest, killed, _ = sorted(study.glob("first/wandb/offline-run-*"))
    (killed / "run-a.wandb").write_bytes((killed / "run-a.wandb").read_bytes()[:7])
    oldest.rename(oldest.with_name("offline-run-29990101_000000-a"))  # Names hold each machine's local time.
    shutil.copytree(study / "first", study / "spare copy")
    write_segment(study / "second", "b", 9)
    assert list(sync(study, dry_run=True).values()) == ["2 segments to upload", "1 segment to upload"]
    assert not server.received

    assert list(sync(study, project="other").values()) == ["uploaded 2 segments", "uploaded 1 segment"]
    assert server.runs["a"]["project"] == "other"
    write_segment(study / "first", "a", 4)
    assert list(sync(study, project="other").values()) == ["uploaded 1 segment", "up to date"]
    assert [(row["_step"], row["x"]) for row in server.rows("a")] == [(0, 1), (1, 2), (2, 3), (3, 4)]
    assert [row["x"] for row in server.rows("b")] == [9]
    next(study.glob("second/wandb/*/*.synced")).unlink()  # As if the upload had been cut just before its end.
    sync(study / "second", project="other")
    assert {row["_step"] for row in server.rows("b")} == {0}


def test_sync_leaves_a_running_run_and_goes_past_a_refused_one(server, tmp_path):
    for name in "abc":
        write_segment(tmp_path / name, name, 1)
    server.refused.add("a")
    with Tracker(load_config("sae", {"data.subjects": "unread.tsv"}), tmp_path / "b", "b", "b") as tracker:
        tracker.log_metrics({"x": 2})
        with pytest.raises(UserError, match=r"\(a\): 1 segment did not upload"):
            sync(tmp_path)
        assert "still in use" in str(sync(tmp_path / "b"))
    assert list(server.runs) == ["c"]
    assert list(sync(tmp_path / "b").values()) == ["uploaded 2 segments"]


def test_no_login_no_server_and_no_run_each_get_a_message(server, tmp_path, monkeypatch, capsys):
    def complaint(*words):
        assert main([str(word) for word in words]) == 2
        return capsys.readouterr().err

    assert "no offline wandb run" in complaint("sync", tmp_path)
    assert "is not a folder" in complaint("sync", tmp_path / "nothing")
    write_segment(tmp_path, "a", 1)
    server.refused.add("UpsertView2")
    assert "did not save the dashboards in lab/uad_lightning" in complaint("dashboards")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setattr("uad_lightning.tracking.client.SECONDS_TO_ANSWER", 1)
        wandb.teardown()
        assert "cannot be reached" in complaint("sync", tmp_path)
        monkeypatch.delenv("WANDB_API_KEY")
        wandb.teardown()
        assert "wandb login" in complaint("sync", tmp_path)
        assert "Nobody is logged in" in complaint("dashboards")
    assert not list(tmp_path.rglob("*.synced"))


def test_publishing_again_replaces_the_same_views(server):
    first = dashboards(group="λ = 1")
    assert list(first) == ["training", "validation", "test"]
    assert dashboards(group="λ = 1") == first
    assert len(server.views) == 3
    assert sum(b'"id":"nw-' in sent.replace(b" ", b"") for sent in server.received) == 3
    (runs,) = json.loads(next(iter(server.views.values()))["spec"])["section"]["runSets"]
    assert [key["name"] for key in runs["grouping"]] == ["group", "jobType", "method.value"]
    assert not set(dashboards().values()) & set(first.values())


@given(st.text(min_size=1))
def test_any_study_name_is_filtered_on_as_it_is(name):
    spec = workspaces(ENTITY, "project", name)["training"]._to_model().spec.model_dump(by_alias=True)
    assert f'"value": {json.dumps(name)}' in json.dumps(spec["section"]["runSets"][0]["filters"])


@pytest.mark.parametrize("out", [["--out", "runs"], ["--out=runs"]])
def test_each_trial_gets_a_folder(out, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "t1")
    assert trial_arguments(out) == out
    monkeypatch.setenv("WANDB_SWEEP_ID", "s")
    assert trial_arguments([*out, "--seed=1"]) == ["--tracker.group=sweep-s", *out[:-1], f"{out[-1]}/s/t1", "--seed=1"]


def test_wandbs_own_agent_runs_the_example_sweep(labelled, server, tmp_path):
    server.sweep = (ROOT / "examples/sweep.yaml").read_text()
    sweep = yaml.safe_load(server.sweep)
    chosen = {name: choice.get("min") or choice["values"][0] for name, choice in sweep["parameters"].items()}
    arguments = {name: {"value": value} for name, value in (chosen | OFFLINE).items()}
    server.trials = [{"type": "run", "run_id": "trial1", "program": sweep["program"], "args": arguments}]
    shutil.copy(ROOT / sweep["program"], tmp_path)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    agent = [sys.executable, "-m", "wandb", "agent", "--count", "1", f"{ENTITY}/{sweep['project']}/s1"]
    subprocess.run(agent, cwd=tmp_path, env=os.environ | {"PATH": path, "SUBJECTS": str(labelled)}, timeout=300)

    run = tmp_path / "runs/sweeps/s1/trial1"
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["ocsvm_weight"] == chosen["model.ocsvm_weight"]
    assert [(name, one["sweep"], one["groupName"]) for name, one in server.runs.items()] == [
        ("trial1", "s1", "sweep-s1")
    ]
    values = {key: value for row in server.rows("trial1") for key, value in row.items()}
    (patient,) = [row for row in read_rows(run / "validation/metrics.tsv")[::2] if row["group"] == "patient"]
    assert values[sweep["metric"]["name"]] == pytest.approx(float(patient["aupr"]))
    assert not any(key.startswith("evaluation") for key in values)
    assert str(labelled.parent).encode() not in b"".join(server.received)
