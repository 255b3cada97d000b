import sys

import manual
import numpy as np
import pytest
import torch
from models.vae.tiny import SHAPE, SMALL, build, cohort, started, trainer
from phantoms import write_cohort
from PIL import Image

import uad_lightning
from uad_lightning.config.trainer import TrainerSettings
from uad_lightning.core.errors import TrainingDivergedError, UserError


def part(role, name):
    return {f"model.{role}.class_path": f"uad_lightning.models.{name}"}


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("vae", part("posterior", "PointPosterior"), "needs a posterior with a density"),
        ("ae", part("prior", "VampPrior"), "needs a posterior with a variance"),
        ("iaf", part("regulariser", "TotalCorrelation"), "needs the posterior GaussianPosterior"),
        ("vae", part("prior", "KLDivergence"), "which is no Prior"),
        ("vqvae", {"model.posterior.code_size": 3}, "must divide"),
        ("vaegan", {"model.adversary.layer": 4}, "only the 3 layers"),
        ("info-vae", {"model.regulariser.alpha": -20}, "must be at least 1"),
        ("iaf", {"model.network.latent_size": 1}, "2 or more"),
        ("vae", {"data.batch_size": 1}, "greater than or equal to 2"),
    ],
)
def test_parts_that_cannot_work_are_refused_before_training(name, overrides, message):
    with pytest.raises(UserError, match=message):
        build(f"vae3d/{name}", overrides)


def test_parts_of_different_variants_combine():
    others = (
        part("prior", "VampPrior") | part("reduction", "ImportanceWeighting") | part("adversary", "VolumeAdversary")
    )
    later = {"model.network.class_path": "uad_lightning.networks.UpsamplingVolumeNetwork"}
    fitted = trainer(max_epochs=1)
    fitted.fit(*build("vae3d/iaf", others | later | part("distance", "StructuralDissimilarity")))
    assert fitted.callback_metrics["val/loss"].isfinite()


def test_the_papers_config_turns_every_departure_off():
    model, data = build("paper/vae3d")
    fitted = trainer(max_epochs=1)
    fitted.fit(model, data)
    assert [group["lr"] for group in fitted.optimizers[0].param_groups] == [1e-5]
    assert (model.backbone.shape, model.backbone.standardize, model.decoder_variance) == (SHAPE, False, 0.5)
    assert (data.flip, data.max_shift) == (0, 0)


def test_validation_weighs_each_control_once_and_leaves_the_critic_out():
    model, data = build("vae3d/aae", part("posterior", "PointPosterior"))
    fitted = trainer(max_epochs=1)
    fitted.fit(model, data)
    expected = model.eval().losses(torch.from_numpy(cohort(5, seed=1).images)[:, None]).terms["reconstruction"]
    assert fitted.callback_metrics["val/critic"] > 0
    assert fitted.callback_metrics["val/loss"].item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_loss_that_is_not_finite_stops_training_with_advice():
    with pytest.raises(TrainingDivergedError, match=r"Lower model\.learning_rate"):
        trainer().fit(*build("vae3d/vamp", {"model.learning_rate": 1e30}))


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_automatic_precision_follows_the_processor(native, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert TrainerSettings(accelerator="cpu", precision="auto").arguments()["precision"] == expected


def test_the_eighteenth_variant_of_the_docs(tmp_path, monkeypatch, request):
    code, config = (manual.files("your-method.md")[name] for name in ("dip.py", "dip.yaml"))
    assert len((code + config).splitlines()) < 50
    (tmp_path / "dip.py").write_text(code, encoding="utf-8")
    (tmp_path / "dip.yaml").write_text(config, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("dip", None))

    (model, batch), steps = started(tmp_path / "dip.yaml", trust=True), []
    model.regulariser.register_forward_pre_hook(lambda _, inputs: steps.extend(inputs))
    found = model.losses(batch).terms["covariance"].item()
    covariance = np.cov(steps[0].code.gaussian.mean.detach().numpy().T)
    assert found == pytest.approx(10 * np.square(covariance - np.eye(8)).sum(), rel=1e-4)

    table = write_cohort(tmp_path / "cohort")
    settings = SMALL | {"trainer.max_epochs": 2, "tracker.mode": "disabled", "evaluation.keep_images": True}
    run = uad_lightning.train(tmp_path / "dip.yaml", tmp_path / "run", table, settings, trust=True)
    assert "val/covariance" in (run / "metrics.csv").read_text()
    assert np.ptp(Image.open(run / "pictures" / "reconstructions-0001.png")) == 255
