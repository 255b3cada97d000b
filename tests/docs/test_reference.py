"""The reference's examples in Python."""

import manual
import pytest
import torch
from phantoms import QUICK

import uad_lightning


def test_the_solvers_example():
    torch.manual_seed(0)
    exec(*manual.code("reference/detectors.md", "python"), names := {})
    assert names["values"].shape == names["outside"].shape == (100, 60)
    assert (names["values"] < -1e-5).float().mean() <= 0.03  # At most a share ν lies outside an SVM's boundary.


@pytest.mark.slow
def test_the_example_of_a_run(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = uad_lightning.train
    monkeypatch.setattr(uad_lightning, "train", lambda preset, out, _, given: train(preset, out, table, given | QUICK))
    exec(*manual.code("reference/runs.md", "python"), {})
    assert (tmp_path / "runs/first/evaluation/maps/ps").is_dir()
