import shutil

import manual
import nibabel as nib
import numpy as np
import pytest
from phantoms import read_rows, write_rows

from uad_lightning import UserError, check, compare_vaes, evaluate, predict, resample, simulate_cohort, train

QUICK = {"trainer.max_epochs": 2, "tracker.mode": "disabled"}
SETTINGS = QUICK | {"detectors.absolute": "residual"}
SUVR_UNIT = 2


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vaes")
    table = simulate_cohort(folder / "pet", "pet", controls=22, patients=1, voxel_size=8)
    write_rows(table, [row | {"Disease": "none", "Severity": "low"} for row in read_rows(table)])
    compare_vaes(table, folder / "out", ["vae", "ae"], overrides=SETTINGS)
    return folder


def load(path):
    return nib.load(path).get_fdata()


def test_table_1_is_the_error_of_the_written_reconstructions_and_of_the_mean_image(compared):
    rows = read_rows(compared / "pet/subjects.tsv")
    images = {row["participant_id"]: load(compared / "pet" / row["pet"]) for row in rows if row["group"] == "control"}
    train, test = (
        [r["participant_id"] for r in rows if r["split"] == s and r["group"] == "control"] for s in ("train", "test")
    )
    mean = np.mean([images[name] / SUVR_UNIT for name in train], axis=0)
    rebuilt = {
        name: load(compared / f"out/runs/vae/evaluation/reconstructions/{name}_pet.nii.gz") / SUVR_UNIT for name in test
    }
    table = {row["model"]: float(row["psnr_mean"]) for row in read_rows(compared / "out/table1.tsv")}
    assert list(table) == ["vae", "ae", "mean-image"]
    for model, guesses in {"vae": rebuilt, "mean-image": dict.fromkeys(test, mean)}.items():
        errors = [np.mean((images[name] / SUVR_UNIT - guesses[name]) ** 2) for name in test]
        assert table[model] == pytest.approx(np.mean(-10 * np.log10(errors)), abs=1e-3)


def test_the_error_inside_the_mask_grows_with_severity_while_the_original_stays_closer(compared):
    rows = [row for row in read_rows(compared / "out/simulations.tsv") if row["detector"] == "mean-image"]
    assert {row["disease"] for row in rows} == {"AD", "bvFTD", "lvPPA", "svPPA", "PCA"}
    severe = [row for row in rows if row["disease"] == "AD"][-4:]
    assert [row["severity"] for row in severe] == ["0.3", "0.4", "0.5", "0.7"]
    assert np.all(np.diff([float(row["mse_inside_mean"]) for row in severe]) > 0)
    assert all(float(row["healthy_mse_inside_mean"]) < float(row["mse_inside_mean"]) for row in severe)
    assert (compared / "out/report.html").read_text().count("data:image/png") == 2


def test_the_default_detector_finds_hypometabolism_better_than_the_mean_image(compared):
    rows = read_rows(compared / "out/simulations.tsv")
    rows = [row for row in rows if (row["disease"], row["severity"]) == ("AD", "0.3")]
    aupr = {(row["model"], row["detector"]): float(row["aupr_mean"]) for row in rows}
    assert aupr["vae", "default"] > max(0.5, aupr["mean-image", "mean-image"], aupr["vae", "absolute"])


def test_a_repeat_does_only_what_is_missing(compared):
    out = compared / "out"
    table, weights = (out / "table1.tsv").read_text(), (out / "runs/ae/checkpoints/best.ckpt").stat().st_mtime_ns
    (out / "runs/ae/evaluation/metrics.tsv").unlink()
    compare_vaes(compared / "pet/subjects.tsv", out, ["vae", "ae"], overrides=SETTINGS)
    tries = [(out / row["log"]).read_text().count("Starting the run") for row in read_rows(out / "runs.tsv")]
    assert tries == [1, 2]
    assert (out / "runs/ae/checkpoints/best.ckpt").stat().st_mtime_ns == weights
    assert (out / "table1.tsv").read_text() == table


def test_a_vae_predicts_like_any_other_run(compared, tmp_path):
    predict(compared / "out/runs/vae", compared / "pet/patients/sim0-patient-001_pet.nii.gz", out=tmp_path)
    given, brain = (
        load(compared / "pet/patients/sim0-patient-001_pet.nii.gz"),
        load(compared / "pet/brain_mask.nii.gz") > 0,
    )
    residual = abs(given - load(tmp_path / "reconstructions/sim0-patient-001_pet_pet.nii.gz")) / SUVR_UNIT
    np.testing.assert_allclose(
        load(tmp_path / "maps/absolute/sim0-patient-001_pet_anomaly.nii.gz")[brain], residual[brain], atol=1e-5
    )


def test_the_manuals_commands_take_a_caps_folder_through_the_papers_protocol(compared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    people = []
    for index, path in enumerate(sorted((compared / "pet/controls").iterdir())):
        name, folder = f"sub-{index}_ses-M000", tmp_path / f"caps/subjects/sub-{index}/ses-M000/pet_linear"
        folder.mkdir(parents=True)
        entities = "trc-18FFDG_space-MNI152NLin2009cSym_desc-Crop_res-1x1x1_suvr-cerebellumPons2"
        shutil.copy(path, folder / f"{name}_{entities}_pet.nii.gz")
        people.append({"participant_id": f"sub-{index}", "session_id": "ses-M00", "diagnosis": "CN"})
    write_rows(tmp_path / "cn.tsv", people)
    smaller = "--models iwae --trainer.max_epochs 1 --tracker.mode disabled"
    manual.follow("reference/protocols.md", instead={"80 96 80": "20 24 20", "--trainer.devices 4": smaller})
    config = (tmp_path / "comparison/runs/iwae/config.yaml").read_text()
    assert all(text in config for text in ("ImportanceWeighting", "learning_rate: 1.0e-05", "intensity: minmax"))
    assert [row["scans"] for row in read_rows(tmp_path / "comparison/table1.tsv")] == ["4", "4"]
    with pytest.raises(UserError, match="Did you mean iwae"):
        compare_vaes(compared / "pet/subjects.tsv", tmp_path, ["iwea"])


def test_even_a_short_run_rebuilds_more_than_the_mean_image(compared, tmp_path):
    settings = {"trainer.max_steps": 24, "tracker.mode": "disabled", "evaluation.keep_images": True}
    run = train("vae3d/ae", tmp_path, compared / "pet/subjects.tsv", settings)
    folder = evaluate(run, out=tmp_path / "seen", split="val").folder
    rebuilt = np.array([load(path) for path in (folder / "reconstructions").iterdir()])
    brain = rebuilt[0] > 0
    assert (rebuilt[:, brain] / rebuilt[:, brain].mean(1, keepdims=True)).std(0).mean() > 2e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.network.widths": [4096], "model.network.latent_size": 4096}, "uad resample"),
        ({"model.standardize": False, "data.intensity": "none"}, "Set data.intensity to minmax"),
    ],
)
def test_a_network_that_cannot_work_is_refused(settings, message, table, tmp_path):
    with pytest.raises(UserError, match=message):
        train("vae3d/vae", tmp_path, table, QUICK | settings)


def test_a_whole_head_is_refused_until_it_has_a_mask(compared, tmp_path):
    rows = read_rows(compared / "pet/subjects.tsv")[:4]
    for row in rows:
        image = nib.load(compared / "pet" / row["pet"])
        air = np.random.default_rng(0).uniform(0.005, 0.015, image.shape) * image.get_fdata().max()
        nib.save(nib.Nifti1Image(image.get_fdata() + air, image.affine), tmp_path / f"{row['participant_id']}.nii")
    table = write_rows(
        tmp_path / "heads.tsv",
        [{"participant_id": r["participant_id"], "pet": f"{r['participant_id']}.nii"} for r in rows],
    )
    with pytest.raises(UserError, match="--mask mni"):
        check(table)
    masked = resample(table, tmp_path / "masked", 8, mask="mni")
    check(masked)
    given, found = (
        load(compared / "pet/brain_mask.nii.gz") > 0,
        load(masked.parent / read_rows(masked)[0]["brain_mask"]) > 0,
    )
    assert 2 * (given & found).sum() / (given.sum() + found.sum()) > 0.9
