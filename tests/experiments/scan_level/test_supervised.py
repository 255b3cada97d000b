from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from phantoms import QUICK, flags, read_rows, uad, write_rows
from sklearn.metrics import roc_auc_score

from uad_lightning import UserError, compare, evaluate, predict, train
from uad_lightning.cli import main
from uad_lightning.config.run import load_detector
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.data.labelled import LabelledDataModule
from uad_lightning.data.module import TRAINING, VALIDATION
from uad_lightning.models.classifier import Classifier
from uad_lightning.runs.weights import read_checkpoint
from uad_lightning.scoring.fitting import pairing_faults

ARCHITECTURES = ("resnet18", "densenet264")


def own_rows(folder):
    return [row for row in read_rows(folder / "metrics.tsv") if row["detector"] == "default"]


def weights(run, which="last"):
    return read_checkpoint(run / "checkpoints" / f"{which}.ckpt")["state_dict"]


def test_batches_are_balanced_and_validation_sees_everyone():
    images = np.arange(9, dtype="f4").reshape(9, 1, 1, 1, 1)
    cohort = Cohort(images, np.ones((1, 1, 1)), Grid((1, 1, 1), np.eye(4)), patients=(1, 6))
    data = LabelledDataModule(subjects=None, batch_size=6)
    data.use(cohort, cohort, seed=0)
    for stream in (TRAINING, VALIDATION):
        pairs = torch.cat([data.batch(stream, number) for number in range(data.steps(stream))]).reshape(-1, 2)
        assert [set(side.tolist()) for side in pairs.T] == [{0, 2, 3, 4, 5, 7, 8}, {1, 6}]
    assert data.steps(VALIDATION) == 3


def test_volumes_are_shrunk_then_standardised_over_both_groups():
    images = np.random.default_rng(0).normal(3, 2, (5, 2, 4, 16, 8)).astype("f4")
    model = Classifier(images.shape[1:], width=2, max_side=8)
    model.start_from(Cohort(images, np.ones((4, 16, 8)), Grid((4, 16, 8), np.eye(4)), patients=(0, 1)))
    small = images.reshape(5, 2, 2, 2, 8, 2, 4, 2).mean(axis=(3, 5, 7))
    deviation = np.sqrt((2 * small[:2].var(axis=0) + 3 * small[2:].var(axis=0)) / 5)
    np.testing.assert_allclose(model.mean, small.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(model.deviation, deviation + deviation.mean((1, 2, 3), keepdims=True) / 4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_loss_and_its_gradient_on_volumes_thinner_than_the_network_needs(architecture):
    torch.manual_seed(0)
    model = Classifier((1, 3, 20, 9), architecture, width=2, flip=0, max_shift=0).double()
    for layer in model.modules():  # Smooth, so that finite differences meet no kink.
        for name, child in layer.named_children():
            if isinstance(child, torch.nn.ReLU):
                setattr(layer, name, torch.nn.Softplus())
    batch = torch.randn(4, 2, 1, 3, 20, 9, dtype=torch.float64)

    def entropy(network):
        logits = network(batch.flatten(0, 1))[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor([0.0, 1] * 4).double())

    loss = model.losses(batch).terms["cross_entropy"]
    assert loss.item() == pytest.approx(entropy(model.network).item(), rel=1e-5)
    loss.backward()
    steps, ends = [torch.randn_like(weight) for weight in model.parameters()], []
    with torch.no_grad():
        for size in (1e-9, -2e-9):
            torch._foreach_add_(list(model.parameters()), steps, alpha=size)
            ends.append(entropy(model.network).item())
    slope = sum((weight.grad * step).sum() for weight, step in zip(model.parameters(), steps, strict=True))
    assert slope.item() == pytest.approx((ends[0] - ends[1]) / 2e-9, rel=1e-3)


@pytest.mark.parametrize("slices", [5, 6, 7])
def test_the_first_convolution_has_the_gradient_of_float64_on_few_slices(slices):
    torch.manual_seed(0)
    network, volumes = Classifier((1, slices, 32, 26), width=4).network, torch.randn(8, 1, slices, 32, 26)
    exact = deepcopy(network).double()
    for one, given in ((network, volumes), (exact, volumes.double())):
        one(given).square().sum().backward()
    found, expected = (next(one.parameters()).grad for one in (network, exact))
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_thin_maps_are_convolved_in_full_precision():
    model, seen = Classifier((1, 24, 24, 24), width=2), set()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv3d):
            layer.register_forward_hook(lambda _, given, made: seen.add((min(made.shape[2:]) >= 3, made.dtype)))
    with torch.autocast("cpu"):
        assert model(torch.randn(2, 1, 24, 24, 24)).dtype == torch.float32
    assert seen == {(True, torch.bfloat16), (False, torch.float32)}


def test_a_scan_score_has_a_verdict_but_no_map(resnet):
    folder = resnet / "evaluation"
    rows = own_rows(folder)
    scores, ill = [float(row["scan_score"]) for row in rows], [row["group"] == "patient" for row in rows]
    summary = {row["detector"]: row for row in read_rows(folder / "summary.tsv") if row["scope"] == "overall"}
    assert float(summary["default"]["scan_auroc_mean"]) == roc_auc_score(ill, scores) == 1
    assert float(summary["blind"]["scan_auroc_mean"]) == 0.5
    assert {row[name] for row in rows for name in ("auroc", "aupr", "dice", "clusters")} == {"n/a"}
    assert [path.name for path in (folder / "maps").iterdir()] == ["blind"]
    assert all(row["flagged"] == "true" for row in rows if row["group"] == "patient")
    assert "gives one score for a whole scan" in (folder / "report.html").read_text()
    assert "judges the scan as a whole" in (folder / "reports/s24.html").read_text()


def test_p_values_rank_a_prediction_among_the_calibration_controls(resnet, mixed, tmp_path):
    scores = {
        row["participant_id"]: row["scan_score"]
        for row in own_rows(predict(resnet, subjects=mixed, out=tmp_path).folder)
    }
    controls = [float(scores[row["participant_id"]]) for row in read_rows(mixed) if row["split"] == "calibration"]
    for row in own_rows(resnet / "evaluation"):
        assert row["scan_score"] == scores[row["participant_id"]]
        assert float(row["p_value"]) == (1 + sum(one >= float(row["scan_score"]) for one in controls)) / 5


def test_a_maps_scan_score_is_what_flags_it(mixed, tmp_path):
    settings = {"data.allow_patients": True, "evaluation.false_alarm_rate": 0.2, "tracker.mode": "disabled"}
    run = train("zscore", tmp_path / "with", mixed, settings)
    rows = own_rows(evaluate(run).folder)
    assert [row["flagged"] == "true" for row in rows] == [float(r["scan_score"]) > float(r["threshold"]) for r in rows]
    # The training patients went unused.
    kept = [row for row in read_rows(mixed) if (row["split"], row["group"]) != ("train", "patient")]
    without = train("zscore", tmp_path / "without", write_rows(mixed.with_name("kept.tsv"), kept), settings)
    assert own_rows(evaluate(without).folder) == rows


def test_a_repeated_evaluation_keeps_its_scans_and_compares(resnet, tmp_path):
    entry = evaluate(resnet, out=tmp_path / "out").folder / "reports/s24.json"
    before = entry.stat().st_mtime_ns
    evaluate(resnet, out=tmp_path / "out")
    assert entry.stat().st_mtime_ns == before
    assert "Patients flagged" in compare([resnet], tmp_path / "compared").read_text()


def test_training_patients_cannot_be_evaluated(resnet, mixed, tmp_path):
    patient = next(row for row in read_rows(mixed) if (row["split"], row["group"]) == ("train", "patient"))
    for change, fault in [({}, "s17 was used to train"), ({"participant_id": "new"}, "is identical to a file")]:
        table = write_rows(mixed.with_name("reused.tsv"), [patient | {"split": "test"} | change])
        with pytest.raises(UserError, match=fault):
            evaluate(resnet, table, tmp_path)


@pytest.mark.parametrize(
    ("config", "overrides", "fault"),
    [
        ("sae", {}, "s17 is a patient in the train split.*data.allow_patients"),
        ("vae3d/vae", {"data.class_path": "uad_lightning.data.LabelledDataModule"}, "learns from controls only"),
        ("resnet3d", {"data.class_path": "uad_lightning.data.VolumeDataModule", "data.allow_patients": True}, "too"),
        ("resnet3d", {"detectors.default": "loc"}, "work with it:.*scan-score"),
    ],
)
def test_only_a_supervised_model_gets_patients(config, overrides, fault, mixed, tmp_path):
    with pytest.raises(UserError, match=fault):
        train(config, tmp_path / "run", mixed, {"data.subjects": mixed} | overrides)
    assert not (tmp_path / "run").exists()


def test_a_table_without_training_patients_is_told_how_to_get_some(table, tmp_path, capsys):
    assert main(["train", "--config", "densenet", "--data.subjects", str(table), "--out", str(tmp_path / "run")]) == 2
    assert "no patient in the train split" in capsys.readouterr().err
    assert main(["split", str(table), "--patient-shares", "1", "0", "1", "--out", str(tmp_path / "new.tsv")]) == 0
    # With no patient in val, the weights are chosen on the training scans.
    run = train("densenet", tmp_path / "run", tmp_path / "new.tsv", QUICK | {"model.width": 2, "trainer.max_steps": 2})
    assert np.isfinite([float(row["scan_score"]) for row in own_rows(run / "validation")]).all()


def test_a_table_without_splits_and_an_exact_resume(mixed, settings, tmp_path, monkeypatch):
    table = write_rows(
        mixed.with_name("unsplit.tsv"), [{k: v for k, v in row.items() if k != "split"} for row in read_rows(mixed)]
    )
    settings = settings | {"data.steps_per_epoch": 3, "evaluation.after_training": "none"}
    whole, losses = train("resnet3d", tmp_path / "whole", table, settings), Classifier.losses
    patients = Counter(row["split"] for row in read_rows(whole / "subjects.tsv") if row["group"] == "patient")
    assert patients == {"train": 5, "val": 1, "test": 2}

    def stop_once(model, batch):
        if model.global_step == 4:
            monkeypatch.undo()
            raise ConnectionAbortedError
        return losses(model, batch)

    monkeypatch.setattr(Classifier, "losses", stop_once)
    with pytest.raises(ConnectionAbortedError):
        train("resnet3d", tmp_path / "cut", table, settings)
    resumed = train("resnet3d", tmp_path / "cut", table, settings)
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


@pytest.mark.slow
def test_two_processes(mixed, settings, tmp_path):
    words = flags(settings | {"trainer.devices": 2, "trainer.accelerator": "cpu", "trainer.max_epochs": 4})
    done = uad("train", "--config", "resnet3d", "--data.subjects", mixed, "--out", tmp_path / "run", *words)
    assert done.returncode == 0, done.stderr
    alone = evaluate(tmp_path / "run", out=tmp_path / "alone")
    assert own_rows(alone.folder) == own_rows(tmp_path / "run/evaluation")
    assert alone.summary[0]["scan_auroc_mean"] == 1


def test_too_few_controls_come_with_the_detectors_remedy():
    model, detector = Classifier((1, 8, 8, 8), width=2), load_detector("csvdd-loc", {}, trust=False)
    assert pairing_faults({"balls": detector}, model, [])[-1].endswith("so lower estimator.levels")
