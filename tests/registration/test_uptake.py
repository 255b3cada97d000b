"""PET with no MRI, on heads whose true pose is known. The tests make the brain masks, so deepbet is not run."""

import json

import nibabel as nib
import numpy as np
import pytest
from heads import whole_head
from hospital import SECRETS, write_dicom
from nibabel.affines import apply_affine, from_matvec
from phantoms import save, write_rows
from scipy import ndimage
from scipy.spatial.transform import Rotation

import uad_lightning
from uad_lightning import UserError
from uad_lightning.cohort.table import read_table
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.images import read_volume
from uad_lightning.registration import Recipe, inputs
from uad_lightning.registration.motion import read_realigned
from uad_lightning.registration.sampling import Image
from uad_lightning.registration.steps import Target, prepare
from uad_lightning.registration.template import reference_region
from uad_lightning.simulation import CohortSimulator

COARSE = {"shape": (56, 60, 47), "size": (4.0, 4.0, 4.0), "noise": 0.1}


@pytest.fixture(scope="module")
def target():
    """A brain in SUVR, whose cerebellum is brighter above than below, as real ones are."""
    simulator = CohortSimulator(["pet"], voxel_size=4)
    (brain,) = simulator.subject(0, patient=False).images.values()
    height = apply_affine(simulator.grid.affine, np.moveaxis(np.indices(brain.shape), 0, -1))[..., 2]
    image = Image(brain * np.interp(height, (-60, -20), (0.6, 1)).astype(np.float32), simulator.grid)
    return Target(image, simulator.brain_mask, own_contrast=True)


def prepared(path, target, monkeypatch, mask=None):
    monkeypatch.setattr(inputs, "extract_pet_brain", mask)
    recipe = Recipe(suvr_region=reference_region("cerebellum", target))
    return prepare(inputs.RawScan.read(ScanRecord("p", {"pet": path})), "pet", target, recipe)


@pytest.mark.parametrize(("lift", "neck_mm"), [(0, 16), pytest.param(66, 0, marks=pytest.mark.slow)])
def test_neither_a_loose_mask_nor_a_cut_cerebellum_changes_the_suvr(target, tmp_path, monkeypatch, lift, neck_mm):
    head, pose = whole_head(target.image.data, target.image.grid.affine, 3, **COARSE, lift=lift)
    head.to_filename(tmp_path / "head.nii")

    def mask(image):
        shifts = (from_matvec(np.eye(3), [0, 0, up]) for up in (0, neck_mm))
        brain = Image(target.mask, target.image.grid)
        return np.any([brain.resample_mask(image.grid, [np.linalg.inv(pose), shift]) for shift in shifts], axis=0)

    result = prepared(tmp_path / "head.nii", target, monkeypatch, mask)
    points = Image(target.mask, target.image.grid).points()
    assert np.linalg.norm(apply_affine(result.transforms.affine - pose, points), axis=1).mean() < 2
    region = reference_region("cerebellum", target).mask().data & target.mask
    assert (result.images["brain_mask"][region].mean() < 0.85) == bool(lift)
    core = ndimage.binary_erosion(result.images["brain_mask"], iterations=2)
    truth = target.image.data[core].mean() / target.image.data[region].mean()
    assert result.images["pet"][core].mean() == pytest.approx(truth, rel=0.04)


@pytest.mark.parametrize("blur", [0, 2])
def test_a_featureless_ball_is_refused(target, tmp_path, monkeypatch, blur):
    ball = np.linalg.norm(np.moveaxis(np.indices((48, 48, 48)), 0, -1) - 24, axis=-1) < 17
    data = ndimage.gaussian_filter(100.0 * ball, blur) * np.random.default_rng(0).uniform(0.9, 1.1, ball.shape)
    save(tmp_path / "ball.nii", data * (data > 20), np.diag([4, 4, 4, 1]))
    with pytest.raises(UserError, match="same uptake all through"):
        prepared(tmp_path / "ball.nii", target, monkeypatch)


def save_frames(path, frames, affine, start=1800):
    save(path, np.stack(frames, axis=-1), affine)
    timing = {"FrameDuration": [600] * len(frames), "ScanStart": start, "InjectionStart": 0}
    path.with_suffix(".json").write_text(json.dumps(timing))
    return path


def test_a_head_that_moves_between_frames_is_not_blurred(target, tmp_path):
    head, _ = whole_head(target.image.data, target.image.grid.affine, 1, **COARSE | {"noise": 0})
    still, middle = head.get_fdata(), np.divide(head.shape, 2)
    turn = Rotation.from_euler("xz", (4, 6), degrees=True).as_matrix()
    moved = ndimage.affine_transform(still, turn, middle - turn @ middle + (1.5, -1, 0.5), mode="nearest")
    path = save_frames(tmp_path / "moved.nii", [0 * still, moved, still, still], head.affine)
    truth = 0.75 * read_volume(tmp_path / save(tmp_path / "still.nii", still, head.affine)).data
    brain = truth > 0.4 * truth.max()
    plain, realigned = (
        np.abs(read(path, None).data[brain] / truth[brain] - 1).mean() for read in (read_volume, read_realigned)
    )
    assert realigned < 0.4 * plain

    rng = np.random.default_rng(0)
    path = save_frames(tmp_path / "noisy.nii", [still * rng.gamma(9, 1 / 9, still.shape) for _ in "123"], head.affine)
    np.testing.assert_allclose(read_realigned(path, None).data, read_volume(path).data, rtol=1e-5)


@pytest.mark.slow
def test_a_new_scan_is_averaged_over_the_minutes_that_the_controls_had(target, tmp_path):
    simulator, affine = CohortSimulator(["pet"], voxel_size=4), target.image.grid.affine
    rows = []
    for index in range(7):
        (brain,) = simulator.subject(index, patient=False).images.values()
        path = save_frames(tmp_path / f"{index}.nii", [brain] * 3, affine, 1800 + 20 * index)
        rows.append(
            {"participant_id": index, "group": "control", "split": "train" if index < 5 else "val", "pet": path}
        )
    table = uad_lightning.preprocess(write_rows(tmp_path / "raw.tsv", rows), tmp_path / "all", voxel_size=6, jobs=1)
    assert Recipe.of(read_table(table)).time_window == (31, 61)
    run = uad_lightning.train("zscore", tmp_path / "run", table, {"tracker.mode": "disabled"})

    (brain,) = simulator.subject(9, patient=False).images.values()
    early = brain * np.linspace(0.2, 3, brain.shape[2])
    dynamic = save_frames(tmp_path / "dynamic.nii", [early, early, early, *[brain] * 4, early], affine, 0)
    static = tmp_path / save(tmp_path / "static.nii", brain, affine)
    uad_lightning.predict(run, [dynamic, static], out=tmp_path / "out", register=True)
    maps = [nib.load(path).get_fdata() for path in tmp_path.glob("out/maps/default/*")]
    assert np.corrcoef(*map(np.ravel, maps))[0, 1] > 0.99

    record = read_table(table)[-1]
    on_grid, mask = nib.load(record.channels["pet"]), nib.load(record.brain_mask).get_fdata()
    dynamic = save_frames(tmp_path / "on_grid.nii", [on_grid.get_fdata() * mask] * 6, on_grid.affine, 1200)
    with pytest.raises(UserError, match=r"averaged as the controls' were.*--register"):
        uad_lightning.predict(run, dynamic, out=tmp_path / "out")
    single = save_frames(tmp_path / "single.nii", [on_grid.get_fdata() * mask], on_grid.affine, 900)
    for register in (False, True):
        with pytest.raises(UserError, match=r"15 to 25 minutes after the injection, but the time window is 30"):
            uad_lightning.predict(run, single, out=tmp_path / "early", register=register)

    gap = write_dicom(tmp_path / "Quillfeather", brain, affine, frames=[(1800, 600)])
    (gap / "IM3_0009").unlink()
    rows = [{"participant_id": "a", "pet": gap}, {"participant_id": "b", "pet": static}]
    with pytest.raises(UserError, match="missing slices"):
        uad_lightning.preprocess(write_rows(tmp_path / "new.tsv", rows), tmp_path / "like", like=run, jobs=1)
    receipt = (tmp_path / "like/scans/scan-a/done.json").read_text().lower()
    assert "missing slices" in receipt
    assert not any(secret in receipt for secret in SECRETS)
