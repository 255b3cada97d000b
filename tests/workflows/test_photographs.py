import json
import shutil

import nibabel as nib
import numpy as np
import pytest
import yaml
from phantoms import QUICK, read_rows, uad, write_rows
from photos import DEFECTS, defect_mask, save, texture, write_set
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

from uad_lightning import UserError, check, evaluate, index, predict, preprocess, resample, split, train
from uad_lightning.cli.output import show

SMALL = QUICK | {"data.image_size": 24, "postprocess.min_cluster_mm3": 4, "detectors.mean-image": "mean-image"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = write_set(tmp_path_factory.mktemp("photos"))
    return index(folder, folder / "subjects.tsv")


@pytest.fixture(scope="module")
def flat_run(photos):
    settings = SMALL | {"detectors.rebuilt": "residual", "detectors.default.samples": 50}
    return train("protocols/mvtec", photos.parent / "run", photos, settings | {"data.colour": "auto"})


@pytest.fixture(scope="module")
def results(flat_run):
    return evaluate(flat_run)


def read_map(folder, detector, name):
    image = nib.load(folder / "maps" / detector / f"{name}_anomaly.nii.gz")
    assert image.get_data_dtype() == np.float32
    return image.get_fdata()[..., 0]


def test_the_pooled_rows_are_scikit_learns_on_the_written_maps(results, photos, capsys):
    rows = [row for row in read_rows(photos) if row["split"] == "test"]
    summary = {(r["detector"], r["scope"], r["defect"]): r for r in read_rows(results.folder / "summary.tsv")}
    scan_scores = {row["participant_id"]: row["scan_score"] for row in results.rows if row["detector"] == "default"}
    for defect in (None, *DEFECTS):
        chosen = [row for row in rows if defect is None or row["defect"] in (defect, "good")]
        maps = [read_map(results.folder, "default", row["participant_id"]) for row in chosen]
        sizes = [Image.open(photos.parent / row["image"]).size[::-1] for row in chosen]
        assert [each.shape for each in maps] == sizes
        faulty = [row["group"] == "patient" for row in chosen]
        truth = np.concatenate([defect_mask(size).ravel() & ill for size, ill in zip(sizes, faulty, strict=True)])
        scores = np.concatenate([each.ravel() for each in maps])
        expected = {
            "scans": len(chosen),
            "auroc_mean": roc_auc_score(truth, scores),
            "aupr_mean": average_precision_score(truth, scores),
            "scan_auroc_mean": roc_auc_score(faulty, [scan_scores[row["participant_id"]] for row in chosen]),
        }
        found = summary["default", "pooled_defect" if defect else "pooled", defect or "n/a"]
        assert {name: float(found[name]) for name in expected} == pytest.approx(expected, rel=1e-5)
    assert float(summary["mean-image", "pooled", "n/a"]["aupr_mean"]) > 0.9
    show(results)
    assert "scan_auroc" in capsys.readouterr().out


def test_a_prediction_is_not_mirrored_and_equals_the_evaluation(flat_run, results, photos, tmp_path):
    grey = texture(0, (50, 20), grey=True)
    grey[defect_mask((50, 20))] = 1
    files = [shutil.copy(photos.parent / "test/stain/0.png", tmp_path / "a.png"), save(tmp_path / "b.jpg", grey)]
    made = predict(flat_run, files, out=tmp_path / "out")
    assert np.array_equal(read_map(made.folder, "default", "a"), read_map(results.folder, "default", "test_stain_0"))
    peaks = [row for row in made.clusters if row["detector"] == "mean-image" and row["rank"] == 1]
    for peak, name in zip(peaks, "ab", strict=True):
        scores = read_map(made.folder, "mean-image", name)
        assert scores[peak["row"], peak["column"]] == scores.max()
        assert defect_mask(scores.shape)[peak["row"], peak["column"]]
    assert "This picture is grey" in (made.folder / "reports/b.html").read_text()
    assert np.asarray(Image.open(made.folder / "reconstructions/b_image.png")).shape == (50, 20, 3)


def test_pooled_rows_follow_a_cohort_that_grows(flat_run, results, photos, tmp_path):
    fewer = write_rows(photos.with_name("fewer.tsv"), [row for row in read_rows(photos) if row["defect"] != "hole"])
    assert evaluate(flat_run, fewer, tmp_path).summary != results.summary
    evaluate(flat_run, photos, tmp_path)
    assert (tmp_path / "summary.tsv").read_text() == (results.folder / "summary.tsv").read_text()


@pytest.mark.slow
def test_two_processes_give_the_same_summary(flat_run, results, tmp_path):
    done = uad("evaluate", flat_run, "--out", tmp_path, "--trainer.devices", 2, "--trainer.accelerator", "cpu")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "summary.tsv").read_text() == (results.folder / "summary.tsv").read_text()


def test_three_shares_hold_out_training_pictures_for_a_threshold(photos, tmp_path):
    table = split(photos, tmp_path / "held.tsv", shares=[4, 1, 3])
    before, after = ([row["split"] for row in read_rows(each)] for each in (photos, table))
    assert [name == "test" for name in before] == [name == "test" for name in after]
    settings = {"tracker.mode": "disabled", "evaluation.false_alarm_rate": 0.25, "postprocess.min_cluster_mm3": 4}
    run = train("zscore", tmp_path / "run", table, settings | {"data.image_size": 24})
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["intensity"] == "none"
    patients = [row for row in evaluate(run).rows if row["group"] == "patient" and row["detector"] == "default"]
    assert [row["flagged"] for row in patients] == [True] * 4


def test_good_pictures_do_not_light_up(tmp_path):
    for number in range(23):
        save(tmp_path / "set" / ("train" if number < 20 else "test") / f"good/{number}.png", texture(number, (24, 24)))
    table = index(tmp_path / "set", tmp_path / "subjects.tsv")
    run = train("zscore", tmp_path / "run", table, {"tracker.mode": "disabled", "data.image_size": 24})
    folder = evaluate(run).folder
    start = json.loads((folder / "results.json").read_text())["scales"]["default"][0]
    assert np.mean([read_map(folder, "default", f"test_good_{number}") > start for number in (20, 21, 22)]) < 0.015


def test_the_contact_sheet_shows_every_picture(photos, tmp_path):
    assert check(photos, tmp_path / "sheet.html").read_text().count("data:image/jpeg") == len(read_rows(photos))


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("vae3d/vae", {}, "on 3D volumes, but the scans are 2D pictures"),
        ("sae", {"postprocess.exclude_csf": True}, "exclude_csf is for brain scans"),
        ("sae", {"data.exclude_regions": "cerebellum"}, "exclude_regions is for brain scans"),
    ],
)
def test_what_cannot_apply_is_refused_before_training(preset, settings, message, photos, tmp_path):
    with pytest.raises(UserError, match=message):
        train(preset, tmp_path / "run", photos, settings | {"data.image_size": 24})
    assert not (tmp_path / "run").exists()


def test_the_defect_of_a_picture_that_cannot_be_read_is_missed_in_the_pool(flat_run, photos, tmp_path):
    table = shutil.copytree(photos.parent, tmp_path / "set", ignore=shutil.ignore_patterns("run")) / photos.name
    lost, *others = [row for row in read_rows(table) if row["group"] == "patient"]
    area = defect_mask(Image.open(table.parent / lost["image"]).size[::-1]).sum()
    (table.parent / lost["image"]).write_bytes(b"no picture")
    with pytest.raises(UserError, match="damaged") as raised:
        evaluate(flat_run, write_rows(table, [lost, *others]), tmp_path / "out")
    maps = [read_map(tmp_path / "out", "default", row["participant_id"]) for row in others]
    truth = np.concatenate([defect_mask(each.shape).ravel() for each in maps])
    scored = average_precision_score(truth, np.concatenate([each.ravel() for each in maps]))
    pooled = next(row for row in raised.value.results.summary if row["scope"] == "pooled")
    assert pooled["aupr_mean"] == pytest.approx(scored * truth.sum() / (truth.sum() + area), rel=1e-5)


def test_commands_for_brains_refuse_pictures(flat_run, trained, photos, table, tmp_path):
    picture, volume, out = photos.parent / "test/good/0.jpg", next(table.parent.glob("*T1w.nii.gz")), tmp_path / "out"
    for call, message in [
        (lambda: preprocess(photos, out), "is for 3D brain scans"),
        (lambda: resample(photos, out, 2), "is for 3D brain scans"),
        (lambda: predict(flat_run, picture, out=out, register=True), "--register is for 3D"),
        (lambda: predict(trained, picture, out=out, register=True), "is a 2D picture"),
        (lambda: predict(trained, picture, out=out), "is a 2D picture, unlike the run"),
        (lambda: predict(flat_run, volume, out=out), "is a 3D volume, unlike the run"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
    assert not (out / "maps").exists()
