"""What must hold for every preset. A new YAML file in `configs/` enrols itself."""

import shutil

import pytest
import torch
from conformance.cases import config_of, every_preset
from conformance.cohorts import auroc
from conformance.running import scan_scores
from phantoms import assert_same_maps, maps

from uad_lightning import evaluate

pytestmark = every_preset

MIN_AUROC = 0.8


def test_it_ranks_a_planted_lesion_above_normal_tissue(preset, shared):
    results = shared.run(preset) / "evaluation"
    if config_of(preset).model.kind.supervised:
        assert "default" not in {name for name, _ in maps(results)}
        assert scan_scores(results)["default", "bright"] > scan_scores(results)["default", "healthy"]
        return
    aurocs = {name: auroc(scores) for (name, _), scores in maps(results).items()}
    assert aurocs.keys() == config_of(preset).detectors.keys()
    assert aurocs.pop("blind") < MIN_AUROC < min(aurocs.values()), aurocs


def test_a_copy_of_its_run_gives_the_maps_of_the_model_that_was_trained(preset, shared, tmp_path):
    copy = shutil.copytree(shared.run(preset), tmp_path / "copy", ignore=shutil.ignore_patterns("evaluation"))
    torch.manual_seed(1234)
    reloaded = evaluate(copy, shared.table(preset)).folder
    original = shared.run(preset) / "evaluation"
    tolerance = 1e-3 * torch.cuda.is_available()  # cuDNN may sum in another order each time.
    assert_same_maps(reloaded, original, atol=tolerance)
    assert scan_scores(reloaded) == pytest.approx(scan_scores(original), rel=tolerance, abs=tolerance)
