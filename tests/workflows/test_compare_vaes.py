import nibabel as nib
import numpy as np
import pytest
from phantoms import read_rows

from uad_lightning import UserError, compare_vaes, predict, simulate_cohort
from uad_lightning.cli import main

QUICK = {"trainer.max_epochs": 2, "tracker.mode": "disabled"}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vaes")
    table = simulate_cohort(folder / "pet", "pet", controls=22, patients=1, voxel_size=8)
    compare_vaes(table, folder / "out", ["vae", "ae"], overrides=QUICK)
    return folder


def load(path):
    return nib.load(path).get_fdata()


def test_table_1_is_the_error_of_the_written_reconstructions_and_of_the_mean_image(compared):
    rows, brain = read_rows(compared / "pet/subjects.tsv"), load(compared / "pet/brain_mask.nii.gz") > 0
    images = {row["participant_id"]: load(compared / "pet" / row["pet"]) for row in rows if row["group"] == "control"}
    units = {name: 2 * np.median(image[brain]) for name, image in images.items()}
    train, test = (
        [r["participant_id"] for r in rows if r["split"] == s and r["group"] == "control"] for s in ("train", "test")
    )
    mean = np.mean([images[name] / units[name] for name in train], axis=0)
    rebuilt = {
        name: load(compared / f"out/runs/vae/evaluation/reconstructions/{name}_pet.nii.gz") / units[name]
        for name in test
    }
    table = {row["model"]: float(row["psnr_mean"]) for row in read_rows(compared / "out/table1.tsv")}
    assert list(table) == ["vae", "ae", "mean-image"]
    for model, guesses in {"vae": rebuilt, "mean-image": dict.fromkeys(test, mean)}.items():
        errors = [np.mean((images[name] / units[name] - guesses[name]) ** 2) for name in test]
        assert table[model] == pytest.approx(np.mean(-10 * np.log10(errors)), abs=1e-3)


def test_the_error_inside_the_mask_grows_with_severity_while_the_original_stays_closer(compared):
    rows = [row for row in read_rows(compared / "out/simulations.tsv") if row["detector"] == "mean-image"]
    assert {row["disease"] for row in rows} == {"AD", "bvFTD", "lvPPA", "svPPA", "PCA"}
    severe = [row for row in rows if row["disease"] == "AD"][-4:]
    assert [row["severity"] for row in severe] == ["0.3", "0.4", "0.5", "0.7"]
    assert np.all(np.diff([float(row["mse_inside_mean"]) for row in severe]) > 0)
    assert all(float(row["healthy_mse_inside_mean"]) < float(row["mse_inside_mean"]) for row in severe)
    assert (compared / "out/report.html").read_text().count("data:image/png") == 2


def test_a_vae_predicts_like_any_other_run(compared, tmp_path):
    predict(compared / "out/runs/vae", compared / "pet/patients/sim0-patient-001_pet.nii.gz", out=tmp_path)
    given, brain = (
        load(compared / "pet/patients/sim0-patient-001_pet.nii.gz"),
        load(compared / "pet/brain_mask.nii.gz") > 0,
    )
    residual = abs(given - load(tmp_path / "reconstructions/sim0-patient-001_pet_pet.nii.gz")) / (
        2 * np.median(given[brain])
    )
    np.testing.assert_allclose(
        load(tmp_path / "maps/default/sim0-patient-001_pet_anomaly.nii.gz")[brain], residual[brain], atol=1e-5
    )


def test_the_papers_settings_apply_to_another_variant(compared, tmp_path):
    words = (
        f"compare-vaes {compared}/pet/subjects.tsv --out {tmp_path} --models iwae --config paper/vae3d --no-simulation"
    )
    assert main([*words.split(), "--trainer.max_epochs", "1", "--tracker.mode", "disabled"]) == 0
    config = (tmp_path / "runs/iwae/config.yaml").read_text()
    assert all(text in config for text in ("ImportanceWeighting", "learning_rate: 1.0e-05", "intensity: minmax"))
    with pytest.raises(UserError, match="Did you mean iwae"):
        compare_vaes(compared / "pet/subjects.tsv", tmp_path, ["iwea"])
