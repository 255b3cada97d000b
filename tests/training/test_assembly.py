import pytest
import torch
from phantoms import QUICK, read_rows

import uad_lightning as uad
from uad_lightning.config.trainer import TrainerSettings
from uad_lightning.models import Losses, Model
from uad_lightning.training.assembly import make_trainer


@pytest.mark.parametrize(("given", "expected"), [({"max_steps": 7}, 7), ({}, -1)])
def test_callbacks_see_the_configs_max_steps(given, expected, tmp_path):
    assert make_trainer(TrainerSettings(accelerator="cpu", **given), tmp_path).max_steps == expected


def test_lightnings_ways_to_say_no_limit_and_no_validation(table, tmp_path):
    settings = {"trainer.max_steps": "-1", "trainer.limit_val_batches": "0", "evaluation.after_training": "none"}
    settings |= {"data.steps_per_epoch": 2, "detectors.default": "reconstruction"}
    rows = read_rows(uad.train("sae", tmp_path, table, QUICK | settings) / "metrics.csv")
    assert rows[-1]["step"] == "4"
    assert "val/loss" not in rows[-1]


class WithoutForward(Model):
    def __init__(self, input_shape):
        super().__init__(input_shape)
        self.level = torch.nn.Parameter(torch.zeros(()))

    def losses(self, batch):
        return Losses({"error": (batch - self.level).square().mean()})

    def reconstruct(self, image, region):
        return self.level.expand(int(region.mask.sum()), len(image))


def test_pictures_do_not_stop_a_model_that_has_no_forward(table, tmp_path):
    (config := tmp_path / "mine.yaml").write_text(
        f"model: {{class_path: {__name__}.WithoutForward}}\n"
        "data: {class_path: uad_lightning.data.SliceDataModule}\n"
        "detectors: {default: reconstruction}"
    )
    settings = {"trainer.max_steps": 1, "evaluation.keep_images": True, "evaluation.after_training": "none"}
    run = uad.train(config, tmp_path / "run", table, QUICK | settings, trust=True)
    assert float(read_rows(run / "metrics.csv")[-1]["val/loss"]) > 0
