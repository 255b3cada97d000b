"""Transforms, callbacks, loggers, networks and a whole method of the user's own, under `uad train`."""

import re
import subprocess
import sys
from pathlib import Path

import manual
import pytest
import torch
from phantoms import QUICK, flags, read_rows

import uad_lightning as uad
from uad_lightning import UserError
from uad_lightning.models import JeanZAD, ResNetFeatures, SliceAutoEncoder
from uad_lightning.runs.weights import bare_checkpoint, read_checkpoint

ADDITIONS, NETWORK = (manual.files("your-method.md")[name] for name in ("additions.yaml", "network.yaml"))
BRIEF = QUICK | {"trainer.max_steps": 2, "evaluation.after_training": "none"}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(text):
    Path("mine.yaml").write_text(text)
    return "mine.yaml"


def weights(run):
    return read_checkpoint(Path(run, "checkpoints/last.ckpt"))["state_dict"]


def test_the_manuals_additions_train_resume_exactly_and_are_not_needed_to_open_the_run(table, monkeypatch):
    with pytest.raises(UserError, match=r"data\.transforms\[0\].* add --trust"):
        uad.train(config(ADDITIONS), "run", table, QUICK)
    run = uad.train("mine.yaml", "run", table, QUICK, trust=True)
    ours, theirs = read_rows(run / "metrics.csv"), read_rows(Path("logs/lightning_logs/version_0/metrics.csv"))
    assert [(row["step"], row["lr-Adam"]) for row in ours] == [(step, "0.003") for step in ("1", "5", "6", "10")]
    losses = [
        [float(row["train/loss"]) for row in rows if row["train/loss"] not in ("", "n/a")] for rows in (ours, theirs)
    ]
    assert losses[0] == pytest.approx(losses[1])

    def failing(model, batch, original=JeanZAD.losses):
        noise.append(float(batch[batch.abs() < 0.25].std()) if model.training else float((batch < 0).sum()))
        if model.global_step == 7:
            raise ConnectionAbortedError
        return original(model, batch)

    noise = []
    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        patch.setattr(JeanZAD, "losses", failing)
        uad.train("mine.yaml", "parts", table, QUICK, trust=True)
    assert min(noise[:10]) > 0.01
    assert noise[10:12] == [0, 0]
    resumed = uad.train("mine.yaml", "parts", table, QUICK, trust=True)
    torch.testing.assert_close(weights(resumed), weights(run), atol=0, rtol=0)
    assert read_rows(resumed / "metrics.csv") == ours

    monkeypatch.setattr("uad_lightning.core.foreign.import_module", lambda name: pytest.fail(f"{name} was imported"))
    assert len(uad.evaluate(run).rows) == 8
    copy = uad.export(run, "copy")
    assert not re.search("logs|monai|Monitor", (copy / "config.yaml").read_text())
    assert JeanZAD.load_from_checkpoint(copy / "checkpoints/best.ckpt").hparams.learning_rate == 0.003


def test_other_arguments_reach_the_trainer_and_their_paths_reach_no_export(table, tmp_path):
    private = tmp_path / "private"
    others = {
        "trainer.max_epochs": 3,
        "trainer.check_val_every_n_epoch": "2",
        "trainer.profiler": {"class_path": "pytorch_lightning.profilers.SimpleProfiler"}
        | {"dirpath": private, "filename": "2024"},
        "trainer.callbacks": [{"class_path": "pytorch_lightning.callbacks.ModelCheckpoint", "dirpath": private}],
        "data.transforms": "uad_lightning.transforms.RandContrast",
    }
    run = uad.train("slice-ae", "run", table, QUICK | {"data.steps_per_epoch": 2} | others, trust=True)
    assert [row["step"] for row in read_rows(run / "metrics.csv") if row["val/loss"] != "n/a"] == ["4"]
    assert {path.name for path in private.iterdir()} == {"fit-2024.txt", "epoch=1-step=4.ckpt"}
    copy = uad.export(run, "copy")
    assert "RandContrast" in (copy / "config.yaml").read_text()
    assert "private" not in (copy / "config.yaml").read_text() + (copy / "run.json").read_text()
    assert "private" not in str(read_checkpoint(copy / "checkpoints/best.ckpt"))


def test_the_hyperparameters_of_a_shared_checkpoint_name_no_file():
    model = ResNetFeatures((1, 16, 16), weights_file=Path("/home/ada/net.safetensors"), layers=(1,), features=4)
    assert "ada" in model.hparams.weights_file
    torch.save(bare_checkpoint(model, model.state_dict()), "shared.ckpt")
    assert b"/ada/" not in Path("shared.ckpt").read_bytes()
    assert torch.equal(ResNetFeatures.load_from_checkpoint("shared.ckpt").chosen, model.chosen)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainer.min_epoch": 1}, "Did you mean min_epochs"),
        ({"trainer.min_epochs": "many"}, "trainer.min_epochs is 'many'"),
        ({"trainer.gradient_clip_algorithm": "soft"}, "Lightning refuses"),
        ({"trainer.enable_checkpointing": "false"}, "would turn checkpoints off"),
        ({"trainer.callbacks": "monai.transforms.RandFlip"}, "which is no Callback"),
        ({"trainer.logger": "pytorch_lightning.loggers.CSVLogger"}, "save_dir"),
        ({"data.transforms": "uad_lightning.transforms.RandNoice"}, "Did you mean uad_lightning.transforms.RandNoise"),
        ({"data.transforms": {"class_path": "monai.transforms.Resize", "spatial_size": "[8, 8]"}}, "keep the shape"),
        ({"model.network": {"class_path": "torch.nn.Identity"}}, "two modules called encoder and decoder"),
    ],
)
def test_a_bad_addition_is_refused_before_a_run_is_made(settings, message, table):
    with pytest.raises(UserError, match=message):
        uad.train("sae", "run", table, BRIEF | settings, trust=True)
    assert not Path("run").exists()


def test_an_object_among_the_trainers_arguments_needs_trust(table):
    with pytest.raises(UserError, match=r"trainer\.profiler\.class_path .* add --trust"):
        uad.train("sae", "run", table, BRIEF | {"trainer.profiler.class_path": "pytorch_lightning.profilers.Profiler"})


def test_the_manuals_network_trains_and_its_run_needs_trust(table):
    run = uad.train(config(NETWORK), "run", table, BRIEF, trust=True)
    assert weights(run)["network.encode.encode_1.conv.weight"].shape == (32, 16, 3, 3)
    with pytest.raises(UserError, match="add --trust"):
        uad.evaluate(run)
    assert len(uad.evaluate(run, trust=True).rows) == 8


class Mistaken(SliceAutoEncoder):
    pass


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reconstruct", lambda image, _: torch.tensor(image), r"returns the shape \(1, 6, 32, 26\).*\(101, 1\)"),
        ("score", lambda _, region: region.mask[region.mask] * 1.0, "its score returns a ndarray"),
        ("score", lambda _, region: torch.zeros(region.mask.sum()) / 0, "its score returns NaN"),
        ("score", lambda image: image, "its score fails with TypeError"),
    ],
)
def test_a_wrong_output_is_reported_before_training(method, result, message, table, monkeypatch):
    monkeypatch.setattr(Mistaken, method, staticmethod(result), raising=False)
    monkeypatch.setattr(Mistaken, "losses", lambda *_: pytest.fail("it trained"))
    with pytest.raises(UserError, match=message):
        uad.train("slice-ae", "run", table, BRIEF | {"model.class_path": f"{__name__}.Mistaken"}, trust=True)


def test_the_example_method_trains_with_train_py_and_compares_with_a_preset(table, run, tmp_path):
    assert sum(len(path.read_text().splitlines()) for path in manual.ROOT.glob("examples/inpainting.*")) < 60
    settings = QUICK | {"data.steps_per_epoch": 60, "model.width": 8, "evaluation.after_training": "test"}
    words = ["--config", "examples/inpainting.yaml", "--trust", "--data.subjects", table, "--out", tmp_path / "new"]
    subprocess.run([sys.executable, "train.py", *words, *flags(settings)], cwd=manual.ROOT, check=True, timeout=300)
    last = {name: float(value) for name, value in read_rows(tmp_path / "new/metrics.csv")[-1].items()}
    assert last["train/loss"] == pytest.approx(last["train/painting"] + last["train/edges"], rel=1e-5)
    (found,) = (
        r for r in read_rows(tmp_path / "new/evaluation/summary.tsv") if r["detector"] + r["scope"] == "defaultoverall"
    )
    assert float(found["auroc_mean"]) > 0.9
    uad.evaluate(run)
    page = uad.compare([tmp_path / "new", run], "comparison", maps=False).read_text("utf-8")
    assert ">new" in page
    assert ">run" in page
