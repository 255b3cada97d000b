import pytest
import torch
from monai.networks.nets import UNet
from phantoms import QUICK

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.models import LesionSegmenter
from uad_lightning.runs.weights import read_checkpoint


def test_a_monai_network_trains_on_crops_and_scores_whole_scans(table, tmp_path):
    unet = {"class_path": "monai.networks.nets.UNet", "spatial_dims": 3, "in_channels": 4, "out_channels": 1}
    settings = QUICK | {
        "trainer.max_steps": 2,
        "data.crop_size": 16,
        "data.batch_size": 2,
        "data.transforms": "uad_lightning.transforms.RandAtrophy",
        "model.network": unet | {"channels": [4, 6, 8], "strides": [2, 2]},
        "evaluation.after_training": "none",
    }
    run = uad.train("recommended", tmp_path / "run", table, settings, trust=True)
    weights = read_checkpoint(run / "checkpoints/best.ckpt")["state_dict"]
    assert weights["network.network.model.0.conv.weight"].shape == (4, 4, 3, 3, 3)
    assert len(uad.evaluate(run, trust=True).rows) == 8


def test_a_network_that_could_not_score_a_scan_is_refused_at_once():
    with pytest.raises(UserError, match=r"into one of the shape \(2, 1, 8, 8, 8\), but gives \(2, 3,"):
        LesionSegmenter((1, 8, 8, 8), network=UNet(3, 4, 3, (4, 8), (2,)))
    one_size = torch.nn.Sequential(torch.nn.Conv3d(4, 1, 1), torch.nn.Linear(8, 8))
    with pytest.raises(UserError, match=r"\(2, 4, 8, 8, 16\).*but fails"):
        LesionSegmenter((1, 8, 8, 8), network=one_size)
