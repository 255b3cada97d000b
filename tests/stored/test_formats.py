"""Runs that earlier versions stored. Never make one anew: add a folder for each new format.

`format-1/run` is a narrow JeanZAD on phantoms, less its table, logs and last checkpoint. Beside it are the maps and
the verdicts that the same version predicted for the phantom below. `format-1/recommended` and
`format-1/vae` each hold such a run, and what it made of the phantoms in `format-1/scans`, less the pages.
`format-2/recommended` is laid out alike, and also holds an exported copy of its run.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from phantoms import QUICK, assert_same_maps, read_rows, save, scan

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.config import migrations
from uad_lightning.config.run import load_config
from uad_lightning.core.geometry import Grid
from uad_lightning.runs.folder import Run
from uad_lightning.runs.store import DetectorStore
from uad_lightning.runs.weights import build_model

STORED = Path(__file__).parent / "format-1"
SECOND = Path(__file__).parent / "format-2"
SCANS = [STORED / "scans" / f"{name}.nii.gz" for name in ("patient", "control")]


def assert_same_rows(found, stored):
    """Columns that came later are left out, as are those that took any cluster that touched a lesion as true."""
    for new, old in zip(read_rows(found), read_rows(stored), strict=True):
        for name in old.keys() - {"lesion_precision", "false_clusters"}:
            expected = old[name]
            assert new[name] == expected or float(new[name]) == pytest.approx(float(expected), rel=1e-3, abs=1e-5), name


def assert_same_results(found, stored):
    assert_same_maps(found, stored, atol=1e-4)
    for table in ("metrics.tsv", "clusters.tsv"):
        assert_same_rows(found / table, stored / table)


@pytest.mark.parametrize(
    "name",
    ["format-1/recommended/run", "format-1/vae/run", "format-2/recommended/run", "format-2/recommended/exported"],
)
def test_a_stored_run_gives_the_maps_verdicts_and_clusters_that_it_gave(name, tmp_path):
    stored = STORED.parent / name
    run = shutil.copytree(stored, tmp_path / "moved")
    assert_same_results(uad.predict(run, SCANS, out=tmp_path / "out").folder, stored.with_name("prediction"))


@pytest.mark.parametrize("stored", [STORED, SECOND], ids=lambda folder: folder.name)
def test_stored_predictions_take_more_scans(stored, tmp_path):
    copy = shutil.copytree(stored / "recommended", tmp_path / "copy")
    save(tmp_path / "third.nii.gz", scan(97))
    rows = uad.predict(copy / "run", tmp_path / "third.nii.gz", out=copy / "prediction").rows
    flagged = {row["participant_id"]: row["flagged"] for row in rows if row["detector"] == "default"}
    assert flagged.keys() == {"patient", "control", "third"}
    assert flagged["patient"]


def test_a_stored_evaluation_can_be_repeated(tmp_path):
    copy = shutil.copytree(STORED / "recommended", tmp_path / "copy")
    uad.evaluate(copy / "run", STORED / "scans/subjects.tsv", copy / "evaluation")
    assert_same_results(copy / "evaluation", STORED / "recommended/evaluation")


def test_a_setting_that_came_later_keeps_its_old_value_in_a_stored_run(run, monkeypatch):
    added = {"postprocess": {"grow_to": 0.3, "median_size": 5}, "uad_lightning.models.JeanZAD": {"expander": 0.5}}
    monkeypatch.setitem(migrations.ADDED_SETTINGS, 2, added)
    config, method = Run.open(STORED / "run").config, DetectorStore(STORED / "run/detectors/default", {}).method(False)
    assert (config.postprocess.grow_to, method.postprocess.grow_to) == (0.3, 0.3)
    assert (config.postprocess.median_size, config.model.settings["expander"]) == (1, 1.0)
    assert Run.open(run).config.postprocess.grow_to != 0.3


def test_old_values_reach_nested_parts_of_older_formats_only(monkeypatch):
    monkeypatch.setitem(migrations.ADDED_SETTINGS, 2, {"a.B": {"new": 1}})
    config = {"seed": 0, "detectors": {"one": {"class_path": "a.B"}, "two": {"class_path": "a.C"}}}
    assert migrations.upgrade_config(config, 2) == config
    assert migrations.upgrade_config(config, 1)["detectors"] == {
        "one": {"class_path": "a.B", "new": 1},
        "two": {"class_path": "a.C"},
    }


def test_a_stored_run_predicts_its_maps_elsewhere_without_its_data(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "moved")
    save(patient := tmp_path / "patient.nii.gz", scan(99, patient=True)[1:16, 14:31, 2:4])
    out = uad.predict(run, patient, out=tmp_path / "out").folder
    assert_same_maps(out, STORED, atol=1e-3)
    for found, stored in zip(read_rows(out / "metrics.tsv"), read_rows(STORED / "metrics.tsv"), strict=True):
        assert [found[name] for name in ("detector", "flagged")] == [stored[name] for name in ("detector", "flagged")]
        np.testing.assert_allclose(float(found["threshold"]), float(stored["threshold"]), rtol=1e-5)


@pytest.mark.parametrize(
    "layers", [{"kernels": [5, 3, 3, 3], "strides": [1, 1, 3, 1]}, {"kernels": None, "strides": None}]
)
def test_a_run_is_the_same_whether_its_layers_were_given_or_followed(table, tmp_path, layers):
    settings = QUICK | {"trainer.max_steps": 1, "evaluation.after_training": "none"}
    run = uad.train("jeanzad-15", tmp_path, table, settings)
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["model"]["network"]["kernels"] == [5, 3, 3, 3]
    config["model"]["network"] |= layers
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert uad.train("jeanzad-15", run, table, settings) == run
    other = {"model.network.kernels": [5, 5, 3, 5], "model.network.strides": [1, 1, 1, 1]}
    with pytest.raises(UserError, match=r"kernels is \[5, 3, 3, 3\], not \[5, 5, 3, 5\]"):
        uad.train("jeanzad-15", run, table, settings | other)


@pytest.mark.parametrize("preset", ["sae", "encoders/new2", "encoders/channel"])
def test_the_layers_that_are_stored_build_the_same_network(preset):
    grid = Grid((4, 70, 70), np.eye(4))
    for size in (9, 11, 13, 15, 17, 19, 21, 63):
        config = load_config(preset, {"data.subjects": "x", "data.patch_size": size, "data.batch_size": 1})
        assert config.on(grid).model.settings["network"].settings["kernels"]
        assert str(build_model(config.on(grid), 2, grid)) == str(build_model(config, 2, grid))
