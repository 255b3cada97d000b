"""Whole heads with no T1, built around simulated brains whose true pose and SUVR are known."""

import json
from pathlib import Path

import manual
import nibabel as nib
import numpy as np
import pytest
from heads import whole_head
from hospital import write_dicom
from nibabel.affines import apply_affine
from phantoms import read_rows, save, write_rows
from scipy import ndimage

import uad_lightning
from uad_lightning import UserError
from uad_lightning.cohort.table import read_table
from uad_lightning.core.geometry import Grid
from uad_lightning.io.images import read_volume
from uad_lightning.registration import Recipe, Transforms, inputs, pet
from uad_lightning.registration.sampling import Image
from uad_lightning.registration.template import load_target
from uad_lightning.simulation import CohortSimulator

FRAMES = [(0, 300), (300, 1500), (1800, 600), (2400, 1200)]
COARSE = {"shape": (64, 64, 47), "size": (4.0, 4.0, 4.0), "noise": 0.05}
SPOT = (-48, -50, 25)


@pytest.fixture(scope="module")
def simulator():
    return CohortSimulator(["pet"], voxel_size=4)


def brain_of(simulator, index, loss=0.0):
    """With a `loss` of uptake around `SPOT`, on the left."""
    points = apply_affine(simulator.grid.affine, np.moveaxis(np.indices(simulator.grid.shape), 0, -1))
    (image,) = simulator.subject(index, patient=False).images.values()
    return image * (1 - loss * (np.linalg.norm(points - SPOT, axis=-1) < 28))


def dynamic(head):
    """Early frames are flat, as blood flow might be. The two late ones average to the head only by their durations."""
    late, ramp = head.get_fdata(), np.linspace(-0.3, 0.3, head.shape[2])
    early = 5 * ndimage.gaussian_filter(late, 4)
    return np.stack([early, early, late * (1 + 2 * ramp), late * (1 - ramp)], axis=-1).astype(np.float32)


def save_dynamic(path, head):
    path.parent.mkdir(parents=True, exist_ok=True)
    save(path, dynamic(head), head.affine)
    starts, durations = zip(*FRAMES, strict=True)
    sidecar = {"FrameTimesStart": starts, "FrameDuration": durations, "InjectionStart": 0}
    path.with_name(path.name.replace(".nii.gz", ".json")).write_text(json.dumps(sidecar))


def error_mm(folder, pose, simulator):
    points = apply_affine(simulator.grid.affine, np.argwhere(simulator.brain_mask))
    return np.linalg.norm(apply_affine(Transforms.load(folder).affine - pose, points), axis=1).mean()


def table_of(folder, **cells):
    return write_rows(folder / "raw.tsv", [{"participant_id": "p", **cells}])


def test_dynamic_dicom_in_a_wide_field_of_view_becomes_suvr_in_mni_space(simulator, tmp_path):
    brain = brain_of(simulator, 0, loss=0.8)
    head, pose = whole_head(brain, simulator.grid.affine, 0, **COARSE | {"shape": (128, 128, 47)})
    write_dicom(tmp_path / "dicom", dynamic(head), head.affine, frames=FRAMES)
    table, settings = table_of(tmp_path, pet="dicom"), {"voxel_size": 4, "jobs": 1}
    with pytest.raises(UserError, match=r"starts at the injection.*--time-window"):
        uad_lightning.preprocess(table, tmp_path / "out", **settings)
    (record,) = read_table(uad_lightning.preprocess(table, tmp_path / "out", time_window=(30, 60), **settings))
    assert Recipe.of([record]).time_window == (30, 60)
    assert error_mm(record.brain_mask.parent, pose, simulator) < 4
    found, mask = read_volume(record.channels["pet"]), read_volume(record.brain_mask).data > 0
    truth = Image(brain, simulator.grid).sample(found.grid)
    core = ndimage.binary_erosion(mask, iterations=3)
    for half in (np.s_[: len(core) // 2], np.s_[len(core) // 2 :]):
        assert found.data[half][core[half]].mean() == pytest.approx(truth[half][core[half]].mean(), rel=0.12)
    assert Image(mask, found.grid).at(np.array([SPOT]), order=0).all()


@pytest.mark.parametrize("kind", ["FLAIR", pytest.param("T2w", marks=pytest.mark.slow)])
def test_a_whole_head_of_other_mri_gets_a_mask(kind, tmp_path):
    simulator = CohortSimulator(["t1", "flair"], voxel_size=4)
    images = simulator.subject(0, patient=False).images
    brain = images["FLAIR"] if kind == "FLAIR" else (1.5 * images["T1w"].max() - images["T1w"]) * simulator.brain_mask
    head, pose = whole_head(brain, simulator.grid.affine, 1, kind, **COARSE | {"noise": 0.02})
    head.to_filename(tmp_path / "head.nii")
    uad_lightning.preprocess(table_of(tmp_path, **{kind: "head.nii"}), tmp_path / "out", voxel_size=4, jobs=1)
    (row,) = read_rows(tmp_path / "out/quality.tsv")
    assert (row["mask_source"], row["poor"]) == ("deepbet", "false")
    assert error_mm(tmp_path / "out/scans/scan-p", pose, simulator) < 5


@pytest.mark.parametrize(
    ("kind", "mistake", "cause"),
    [
        ("pet", lambda bright: bright & (np.indices(bright.shape)[2] < bright.shape[2] // 2), "leaves out tissue"),
        ("FLAIR", lambda bright: np.indices(bright.shape).sum(axis=0) % 16 < 9 * bright, "mask .* is bad"),
    ],
)
def test_a_bad_mask_is_refused(simulator, tmp_path, monkeypatch, kind, mistake, cause):
    def extract(image):
        return mistake(ndimage.gaussian_filter(image.data, 1) > 0.3 * image.data.max())

    for module in (pet, inputs):
        monkeypatch.setattr(module, "extract_brain", extract)
    whole_head(brain_of(simulator, 0), simulator.grid.affine, 2, **COARSE)[0].to_filename(tmp_path / "head.nii")
    with pytest.raises(UserError, match=f"{cause}.*brain_mask"):
        uad_lightning.preprocess(table_of(tmp_path, **{kind: "head.nii"}), tmp_path / "out", voxel_size=6, jobs=1)


def test_a_small_head_on_a_zero_background_is_not_taken_for_a_brain(simulator):
    brain = Image(brain_of(simulator, 0), simulator.grid)
    np.testing.assert_array_equal(pet.stripped_pet(brain), simulator.brain_mask)
    around = ndimage.binary_dilation(simulator.brain_mask, iterations=5)
    small = Grid(brain.grid.shape, brain.grid.affine * [0.85, 0.85, 0.85, 1])
    assert pet.stripped_pet(Image(np.maximum(brain.data, 0.1 * around), small)) is None


def test_the_target_has_the_tracers_contrast():
    putamen_and_white = np.array([[25.0, 4, 0], [27, -15, 35]])
    grey, white = np.transpose([load_target(None, 4, name).image.at(putamen_and_white) for name in ("FDG", "amyloid")])
    assert grey[0] > 2 * white[0]
    assert grey[1] < white[1]


@pytest.mark.parametrize("window", [(60, 30), (-1, 5), (30,), (0, float("inf"))])
def test_a_window_without_a_start_and_a_later_end_is_refused(window):
    with pytest.raises(UserError, match="Give a start and a later end"):
        Recipe(time_window=window)


def test_a_raw_scan_is_made_suvr_for_controls_that_were_prepared_elsewhere(simulator, tmp_path):
    rows = []
    for index in range(8):
        name = save(tmp_path / f"{index}.nii", 1.3 * brain_of(simulator, index), simulator.grid.affine)
        rows.append(
            {"participant_id": index, "group": "control", "split": "val" if index < 3 else "train", "pet": name}
        )
    run = uad_lightning.train(
        "zscore", tmp_path / "run", write_rows(tmp_path / "s.tsv", rows), {"tracker.mode": "disabled"}
    )
    brain = brain_of(simulator, 9)
    table = table_of(tmp_path, pet=save(tmp_path / "becquerels.nii", 7000 * brain, simulator.grid.affine))
    (record,) = read_table(uad_lightning.preprocess(table, tmp_path / "out", like=run, jobs=1))
    ratios = read_volume(record.channels["pet"]).data[simulator.brain_mask] / brain[simulator.brain_mask]
    assert np.median(ratios) == pytest.approx(1.3, rel=0.04)
    uad_lightning.predict(run, tmp_path / "becquerels.nii", out=tmp_path / "results", register=True)
    assert (tmp_path / "results/reports/becquerels.html").is_file()


@pytest.mark.slow
def test_the_pages_commands_lead_from_dynamic_pet_to_a_report(simulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"sub-{index:02d}" for index in range(16)]
    for index, name in enumerate(names):
        head, _ = whole_head(brain_of(simulator, index), simulator.grid.affine, index, **COARSE)
        save_dynamic(tmp_path / f"bids/{name}/pet/{name}_pet.nii.gz", head)
    write_rows(tmp_path / "bids/participants.tsv", [{"participant_id": name, "group": "control"} for name in names])
    head, pose = whole_head(brain_of(simulator, 99, loss=0.5), simulator.grid.affine, 99, **COARSE)
    save_dynamic(tmp_path / "patient_pet.nii.gz", head)

    manual.follow("pet.md", {"preprocess": ["--voxel-size", "6", "--jobs", "1"], "train": manual.budget(30)})

    rows = [row for row in read_rows(Path("evaluation/metrics.tsv")) if row["detector"] == "default"]
    assert min(float(row["auroc"]) for row in rows if row["group"] == "patient") > 0.7
    found = nib.load("results/maps/default/patient_pet_anomaly.nii.gz")
    np.testing.assert_allclose(found.affine, head.affine, atol=1e-4)
    peak = apply_affine(found.affine, np.unravel_index(found.get_fdata().argmax(), found.shape))
    assert np.linalg.norm(apply_affine(np.linalg.inv(pose), peak) - SPOT) < 28
