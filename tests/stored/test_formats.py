"""Runs that earlier versions stored. Never make one anew: add a folder for each new format.

`format-1/run` is a narrow JeanZAD on phantoms, less its table, logs and last checkpoint. Beside it are the maps and
the verdicts that the same version predicted for the phantom below.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from phantoms import QUICK, assert_same_maps, read_rows, save, scan

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.runs.config import load_config
from uad_lightning.runs.weights import build_model

STORED = Path(__file__).parent / "format-1"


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
def test_a_run_is_the_same_whether_its_layers_were_given_or_followed(run, table, layers):
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["model"]["network"]["kernels"] == [5, 3, 3, 3]
    config["model"]["network"] |= layers
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert uad.train("jeanzad", run, table, QUICK) == run
    other = {"model.network.kernels": [5, 5, 3, 5], "model.network.strides": [1, 1, 1, 1]}
    with pytest.raises(UserError, match=r"kernels is \[5, 3, 3, 3\], not \[5, 5, 3, 5\]"):
        uad.train("jeanzad", run, table, QUICK | other)


@pytest.mark.parametrize("preset", ["sae", "encoders/new2", "encoders/channel"])
def test_the_layers_that_are_stored_build_the_same_network(preset):
    grid = Grid((4, 70, 70), np.eye(4))
    for size in (9, 11, 13, 15, 17, 19, 21, 63):
        config = load_config(preset, {"data.subjects": "x", "data.patch_size": size, "data.batch_size": 1})
        assert config.on(grid).model.settings["network"].settings["kernels"]
        assert str(build_model(config.on(grid), 2, grid)) == str(build_model(config, 2, grid))
