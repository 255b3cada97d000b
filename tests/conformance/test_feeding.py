"""Every model class with every data module: it trains and scores, or it is refused before training."""

import numpy as np
import pytest
from conformance.cases import DATA_MODULES, MODELS, config_of, preset_with, settings_for
from conformance.running import scan_scores
from phantoms import assert_same_maps, maps

from uad_lightning import UserError, evaluate, train

BRIEF = {"trainer.max_steps": 2, "data.validation_steps": 1, "tracker.mode": "disabled"}
SCORED = {"evaluation.after_training": "test"}


def assert_scored(run):
    assert np.isfinite(scan_scores(run / "evaluation")["default", "bright"])
    assert all(scores.std() > 0 for scores in maps(run / "evaluation").values())


@pytest.mark.parametrize("data", DATA_MODULES)
@pytest.mark.parametrize("model", MODELS)
def test_a_pair_trains_and_scores_or_is_refused_with_a_valid_one(model, data, shared, tmp_path):
    preset, changes = preset_with(model)
    settings = settings_for(preset, changes | {"data.class_path": f"uad_lightning.data.{data}"}, steps=2)
    usual, out = config_of(preset).data, tmp_path / "run"
    table = shared.table(preset).with_name("labelled.tsv" if DATA_MODULES[data].supervised else "subjects.tsv")
    try:
        train(preset, out, table, settings | SCORED)
    except UserError as refusal:
        assert DATA_MODULES[data] is not usual.kind
        assert usual.class_path in str(refusal)
        assert not out.exists()
    else:
        assert_scored(out)


@pytest.mark.parametrize(
    "own",
    [
        {"data.class_path": "conformance.own_parts.LowestSlices"},
        {
            "model.class_path": "conformance.own_parts.SlicesOfVolumes",
            "data.class_path": "uad_lightning.data.VolumeDataModule",
        },
    ],
)
def test_a_users_own_class_may_serve_or_take_anything(own, shared, tmp_path):
    assert_scored(train("slice-ae", tmp_path, shared.table("slice-ae"), BRIEF | SCORED | own, trust=True))


def test_a_stored_run_opens_even_if_its_pair_would_now_be_refused(shared, tmp_path, monkeypatch):
    settings = BRIEF | SCORED | {"data.class_path": "uad_lightning.data.PatchDataModule", "data.batch_size": 4}
    with monkeypatch.context() as patch:
        patch.setattr("uad_lightning.runs.weights.check_feeding", lambda *_: None)
        run = train("slice-ae", tmp_path / "run", shared.table("slice-ae"), settings)
    assert_same_maps(evaluate(run, out=tmp_path / "again").folder, run / "evaluation", atol=1e-5)
