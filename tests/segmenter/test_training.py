import nibabel as nib
import numpy as np
import pytest
from phantoms import QUICK, assert_same_maps, lesion, save, scan

from uad_lightning import evaluate, predict, train
from uad_lightning.models import LesionSegmenter

SETTINGS = QUICK | {"data.steps_per_epoch": 40, "model.widths": "8,12", "model.learning_rate": 0.01}


@pytest.fixture(scope="module")
def taught(table, tmp_path_factory):
    return train("recommended", tmp_path_factory.mktemp("segmenter") / "run", table, SETTINGS)


@pytest.mark.parametrize("factor", [0.4, 1.8])
def test_a_lesion_of_either_sign_is_found_under_a_bias_field(taught, factor, tmp_path):
    bias = np.exp(0.25 * np.linspace(-1, 1, 32))[:, None]
    save(tmp_path / "new.nii.gz", (scan(99) * bias * np.where(lesion(), factor, 1)).astype("f4"))
    predict(taught, [tmp_path / "new.nii.gz"], out=tmp_path / "out", overrides={"evaluation.allow_unlike": True})
    scores = nib.load(tmp_path / "out/maps/default/new_anomaly.nii.gz").get_fdata()
    assert np.median(scores[lesion() > 0]) > np.percentile(scores[(scan(99) > 0) & (lesion() == 0)], 97)


def test_an_interrupted_run_resumes_exactly(taught, table, tmp_path, monkeypatch):
    original = LesionSegmenter.losses

    def failing(model, batch):
        if model.global_step == 45:
            raise ConnectionAbortedError
        return original(model, batch)

    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        patch.setattr(LesionSegmenter, "losses", failing)
        train("recommended", tmp_path / "run", table, SETTINGS)
    resumed = evaluate(train("recommended", tmp_path / "run", table, SETTINGS))
    assert_same_maps(resumed.folder, evaluate(taught, out=tmp_path / "whole").folder)
