"""The models and data modules as a user of Lightning meets them."""

import shutil
from pathlib import Path

import manual
import nibabel as nib
import numpy as np
import pytest
import torch
import yaml
from monai.networks.nets import AutoEncoder
from phantoms import assert_same_maps, lesion, maps, read_rows, write_rows
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger

import uad_lightning as uad
from uad_lightning import UserError, models, networks
from uad_lightning.data import PatchDataModule, SliceDataModule, VolumeDataModule
from uad_lightning.training import FitDetectors

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu", "logger": False}


@pytest.fixture(autouse=True)
def beside_the_table(table, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(table.parent, tmp_path / "work"))


def patches(**settings):
    return PatchDataModule(subjects="subjects.tsv", batch_size=4, steps_per_epoch=3, validation_steps=1, **settings)


def small_auto_encoder():
    return AutoEncoder(2, 1, 1, channels=(4, 4), strides=(2, 2))


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def test_the_manuals_examples_train_log_restore_and_make_a_run():
    plain, with_detectors = manual.code("your-method.md", "python")
    exec(plain, names := {})
    assert names["trainer"].global_step == 60
    assert 0 < names["trainer"].logged_metrics["train/loss"] < np.inf
    restored = models.JeanZAD.load_from_checkpoint(names["trainer"].checkpoint_callback.best_model_path)
    assert_same_weights(restored.cpu(), names["model"])
    assert (restored.hparams.nu, restored.hparams.input_shape) == (0.03, (1, 15, 15))

    exec(with_detectors, names)
    assert_same_weights(models.JeanZAD.load_from_checkpoint("runs/mine/checkpoints/best.ckpt").cpu(), names["model"])
    auroc = {row["detector"]: row["auroc_mean"] for row in uad.evaluate("runs/mine").summary if not row["site"]}
    assert auroc["default"] > 0.9 > auroc["blind"]
    with pytest.raises(UserError, match="holds a run"):
        exec(with_detectors, names)


def test_a_logger_gets_the_mean_of_the_steps_since_its_last_row():
    class Losses(Callback):
        def on_train_batch_end(self, trainer, model, outputs, *_):
            steps.append(float(outputs["loss"]))

    steps, logger = [], CSVLogger("logs")
    trainer = Trainer(**QUIET | {"logger": logger}, max_steps=5, log_every_n_steps=2, callbacks=[Losses()])
    trainer.fit(models.SiameseAutoEncoder((1, 15, 15)), patches())
    rows = read_rows(Path(logger.log_dir) / "metrics.csv")
    logged = {int(row["step"]): float(row["train/loss"]) for row in rows if row["train/loss"]}
    assert logged == pytest.approx({1: np.mean(steps[:2]), 2: steps[2], 3: steps[3], 4: steps[4]})


def test_a_term_of_an_earlier_stage_is_not_logged_again():
    data, logger = SliceDataModule(subjects="subjects.tsv", batch_size=2), CSVLogger("logs")
    trainer = Trainer(**QUIET | {"logger": logger}, max_steps=4, log_every_n_steps=1, limit_val_batches=0)
    trainer.fit(models.VQVAETransformer(data.sample_shape, widths=(4, 4)), data)
    rows = read_rows(Path(logger.log_dir) / "metrics.csv")
    assert [np.isfinite(float(row["train/reconstruction"])) for row in rows] == [True, True, False, False]


def test_a_classifier_scores_with_the_network_that_it_is_given():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(24, 1))
    image = np.random.default_rng(0).random((1, 2, 3, 4), np.float32)
    model = models.Classifier(image.shape, standardize=False, network=network).eval()
    torch.testing.assert_close(model.score_scan(image), network(torch.tensor(image)[None])[0, 0])


def test_accumulated_batches_draw_different_noise():
    class Noisy(models.Model):
        def __init__(self, input_shape):
            super().__init__(input_shape)
            self.weight = torch.nn.Parameter(torch.ones(()))

        def losses(self, batch):
            draws.append(float(torch.rand(())))
            return models.Losses({"square": self.weight**2})

    draws = []
    Trainer(**QUIET, max_steps=2, accumulate_grad_batches=2, limit_val_batches=0).fit(Noisy((1, 15, 15)), patches())
    assert len(set(draws)) == len(draws) == 3


def test_parts_and_coordinates_come_back_from_a_checkpoint_of_plain_values():
    data = patches(coordinates=True)
    network, terms = networks.ConvSiamNew1(filters=(4, 5, 6, 7)), [models.VariationalTerm(np.float64(2))]
    model = models.PatchAutoEncoder(data.sample_shape, network, terms=terms)
    (trainer := Trainer(**QUIET, max_steps=1)).fit(model, data)
    path = trainer.checkpoint_callback.best_model_path
    assert torch.load(path, weights_only=True)["hyper_parameters"]["network"]["filters"] == (4, 5, 6, 7)
    restored = models.PatchAutoEncoder.load_from_checkpoint(path, "cpu", learning_rate=0.5)
    assert (restored.has_coordinates, restored.terms["kl"].weight, restored.learning_rate) == (True, 2, 0.5)
    assert_same_weights(restored, model)


def test_a_loaded_model_trains_on_from_its_weights():
    data, network = VolumeDataModule(subjects="subjects.tsv"), networks.StridedVolumeNetwork((4,), 4)
    (trainer := Trainer(**QUIET, max_steps=1)).fit(first := models.VolumeAutoEncoder(data.sample_shape, network), data)
    path = trainer.checkpoint_callback.best_model_path
    second = models.VolumeAutoEncoder.load_from_checkpoint(path, learning_rate=1e-12)
    Trainer(**QUIET, max_steps=1).fit(second, data)
    torch.testing.assert_close(list(second.parameters()), list(first.parameters()), atol=1e-9, rtol=0)


def test_a_monai_network_trains_is_asked_for_again_and_gives_the_best_weights_to_the_detectors(caplog):
    class WorseLater(Callback):
        def on_train_epoch_start(self, trainer, model):
            [*model.decoder.parameters()][-1].data += 9 * trainer.current_epoch

    best = ModelCheckpoint(monitor="val/loss")
    fitting = FitDetectors("run", "reconstruction", {"evaluation.after_training": "test"})
    model = models.SiameseAutoEncoder((1, 15, 15), network=small_auto_encoder())
    Trainer(**QUIET, max_epochs=2, callbacks=[WorseLater(), best, fitting]).fit(model, patches())
    with pytest.raises(UserError, match=r"load_from_checkpoint\(path, network=\.\.\.\)"):
        models.SiameseAutoEncoder.load_from_checkpoint(best.best_model_path)
    chosen, stored = (
        models.SiameseAutoEncoder.load_from_checkpoint(path, network=small_auto_encoder())
        for path in (best.best_model_path, "run/checkpoints/best.ckpt")
    )
    assert "epoch=0" in best.best_model_path
    assert_same_weights(chosen, stored)

    assert "add them under model.network" in caplog.text
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    sizes = {"spatial_dims": 2, "in_channels": 1, "out_channels": 1, "channels": [4, 4], "strides": [2, 2]}
    config["model"]["network"] |= sizes
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert_same_maps(uad.evaluate("run", out="again", trust=True).folder, "run/evaluation", atol=1e-6)
    assert maps("again")["default", "secret014_anomaly.nii.gz"][lesion() > 0].min() > 0


def test_a_data_module_serves_normalised_scans_without_a_trainer(tmp_path):
    data = VolumeDataModule(subjects="subjects.tsv", cache_dir=tmp_path / "cache")
    data.prepare_data()
    assert len(list(tmp_path.glob("cache/*/images.npy"))) == 2
    data.setup("fit")
    (batch,) = data.val_dataloader()
    image = nib.load("secret009_T1w.nii.gz").get_fdata()
    np.testing.assert_allclose(batch[0, 0, 0], (image / np.median(image[image > 0]) / 2)[::-1].T, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "detector", "message"),
    [
        (lambda: models.SliceAutoEncoder((2, 32, 26)), "reconstruction", "input_shape=data.sample_shape"),
        (lambda: models.SliceAutoEncoder((1, 32, 26), network=small_auto_encoder()), "loc", "needs a SpatialEncoder"),
        (lambda: models.SliceAutoEncoder((1, 32, 26), network=torch.nn.Conv2d(1, 1, 3)), "loc", r"gives \(2, 1, 30"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(model, detector, message):
    trainer = Trainer(**QUIET, max_steps=1, callbacks=[FitDetectors("run", detector)])
    with pytest.raises(UserError, match=message):
        trainer.fit(model(), SliceDataModule(subjects="subjects.tsv"))
    assert trainer.global_step == 0
    assert not Path("run").exists()


def test_a_patient_among_the_training_scans_is_refused():
    rows = read_rows(Path("subjects.tsv"))
    write_rows(Path("subjects.tsv"), [*rows[:-1], rows[-1] | {"split": "train"}])
    with pytest.raises(UserError, match=rows[-1]["participant_id"]):
        patches().prepare_data()
