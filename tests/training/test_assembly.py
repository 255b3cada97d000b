import pytest

from uad_lightning.config.trainer import TrainerSettings
from uad_lightning.training.assembly import make_trainer


@pytest.mark.parametrize(("given", "expected"), [({"max_steps": 7}, 7), ({}, -1)])
def test_callbacks_see_the_configs_max_steps(given, expected, tmp_path):
    assert make_trainer(TrainerSettings(accelerator="cpu", **given), tmp_path).max_steps == expected
