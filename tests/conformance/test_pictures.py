"""Every preset on 2D photographs: it maps them, or it says that it needs volumes."""

import numpy as np
import pytest
from conformance.cases import config_of, every_preset, settings_for
from phantoms import maps
from photos import SIZES

from uad_lightning import UserError, train
from uad_lightning.core.geometry import Grid
from uad_lightning.models.fixed import FixedModel


def trains_in_3d(config):
    sample = config.data.build().input_shape(1, Grid((64, 64, 64), np.eye(4)))
    return len(sample) == 4 and not issubclass(config.model.kind, FixedModel)


@every_preset
def test_it_maps_a_picture_or_refuses_it_before_training(preset, shared, tmp_path):
    config, out = config_of(preset), tmp_path / "run"
    size = {"data.image_size": max(24, config.data.settings.get("patch_size", 0))}
    settings = settings_for(preset, steps=4) | size | {"evaluation.after_training": "test"}
    if trains_in_3d(config):
        with pytest.raises(UserError, match=r"(3D|volumes).* but .*(2D pictures|slice).*\. (Choose|Set) "):
            train(preset, out, shared.pictures(), settings)
        assert not out.exists()
        return
    found = maps(train(preset, out, shared.pictures(), settings) / "evaluation")
    assert {name for name, _ in found} == config.detectors.keys()
    assert all(scores.shape == (*SIZES[0], 1) and np.isfinite(scores).all() for scores in found.values())
    assert found["default", "test_stain_0_anomaly.nii.gz"].std() > 0
