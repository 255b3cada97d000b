"""Raw scans are made from a simulated brain by rewriting its header, so the true transform is known exactly."""

import sys
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from uad_lightning import UserError
from uad_lightning.core.geometry import Volume
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.images import read_volume
from uad_lightning.registration import Recipe, Transforms, register_scan
from uad_lightning.registration.quality import dice
from uad_lightning.simulation import CohortSimulator

SPOT = np.array([30.0, -10, 30])
"""The centre of a lesion in the right hemisphere."""


def pose(degrees, shift, scale=1.0):
    return from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * scale, shift)


T1_POSE = pose((20, -8, 12), (40, -70, 25), np.array([0.9, 0.95, 0.88]))
FLAIR_POSE = pose((-6, 3, 5), (8, -5, 6)) @ T1_POSE


@pytest.fixture(scope="module")
def simulator():
    return CohortSimulator(["t1", "flair"], 5)


@pytest.fixture(scope="module")
def images(simulator):
    return simulator.subject(0, False).images


@pytest.fixture(scope="module")
def target(simulator, images):
    return Volume(images["T1w"] / 200, simulator.grid, simulator.grid)


@pytest.fixture(scope="module")
def spot(target):
    points = apply_affine(target.grid.affine, np.moveaxis(np.indices(target.grid.shape), 0, -1))
    return np.linalg.norm(points - SPOT, axis=-1) < 14


def save(path, data, target, placement, axes=((1, -1), (0, 1), (2, -1))):
    image = nib.Nifti1Image(data.astype(np.float32), placement @ target.grid.affine)
    nib.save(image.as_reoriented(np.array(axes)), path)
    return path


def register(record, target, folder, recipe=None):
    return register_scan(record, target, target.data > 0, recipe or Recipe(), folder)


def error_mm(found, expected, target):
    points = apply_affine(target.grid.affine, np.argwhere(target.data))
    return np.linalg.norm(apply_affine(found, points) - apply_affine(expected, points), axis=1).mean()


def centre(data, grid):
    return apply_affine(grid.affine, ndimage.center_of_mass(data))


@pytest.fixture(scope="module")
def record(images, target, spot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    flair = save(folder / "flair.nii", images["FLAIR"], target, FLAIR_POSE, ((2, 1), (1, 1), (0, -1)))
    channels = {"FLAIR": flair, "T1w": save(folder / "t1.nii", images["T1w"], target, T1_POSE)}
    return ScanRecord("p/1", channels, lesion=save(folder / "lesion.nii", 2 * spot, target, FLAIR_POSE))


@pytest.fixture(scope="module")
def registered(record, target, tmp_path_factory):
    return register(record, target, tmp_path_factory.mktemp("out"))


def test_each_channels_transform_is_recovered(registered, target, images):
    transforms = registered.transforms
    assert error_mm(transforms.affine, T1_POSE, target) < 1
    assert error_mm(transforms.rigid["FLAIR"] @ transforms.affine, FLAIR_POSE, target) < 1.5
    assert registered.quality > 0.9
    assert not registered.poor
    for name, path in registered.record.channels.items():
        volume = read_volume(path)
        assert volume.grid.matches(target.grid)
        assert np.corrcoef(volume.data.ravel(), images[name].ravel())[0, 1] > 0.98
    assert dice(read_volume(registered.record.brain_mask).data > 0, target.data > 0) > 0.98


def test_a_lesion_follows_its_channel_and_keeps_its_label(registered, spot):
    lesion = read_volume(registered.record.lesion).data
    assert set(np.unique(lesion)) == {0, 2}
    assert dice(lesion > 0, spot) > 0.9


def test_results_return_to_the_first_channels_file(registered, record, spot):
    original = nib.load(record.channels["FLAIR"])
    for path in (*registered.native.channels.values(), registered.native.brain_mask, registered.native.lesion):
        assert nib.load(path).shape == original.shape
        np.testing.assert_allclose(nib.load(path).affine, original.affine, atol=1e-3)
    flair = read_volume(record.channels["FLAIR"])
    assert dice(read_volume(registered.native.brain_mask).data > 0, flair.data > 0) > 0.97
    scores = registered.to_native(spot.astype(float), fill=0)
    assert np.linalg.norm(centre(scores, flair.grid) - apply_affine(FLAIR_POSE, SPOT)) < 2.5
    labels = registered.to_native(7 * spot.astype(np.int16), fill=0, labels=True)
    assert labels.dtype == np.int16
    assert dice(labels == 7, read_volume(record.lesion).data > 0) > 0.9


def test_a_repeat_without_the_lesion_mask_gives_the_same_bytes(registered, record, target, tmp_path):
    again = register(replace(record, lesion=None), target, tmp_path)
    for name, path in again.record.channels.items():
        assert path.read_bytes() == registered.record.channels[name].read_bytes()


def test_a_head_far_from_its_headers_axes_is_found(images, target, tmp_path):
    placement = pose((100, 10, 170), (300, 0, -200))
    record = ScanRecord("p", {"T1w": save(tmp_path / "t1.nii", images["T1w"], target, placement)})
    assert error_mm(register(record, target, tmp_path).transforms.affine, placement, target) < 1


def test_a_mask_on_another_channel_finds_the_brain_in_a_head(record, images, target, tmp_path):
    depth = ndimage.distance_transform_edt(target.data == 0)
    head = save(tmp_path / "head.nii", images["T1w"] + 150 * ((depth > 1.5) & (depth < 3.5)), target, T1_POSE)
    mask = save(tmp_path / "mask.nii", target.data > 0, target, FLAIR_POSE)
    result = register(ScanRecord("p", {**record.channels, "T1w": head}, brain_mask=mask), target, tmp_path)
    assert error_mm(result.transforms.affine, T1_POSE, target) < 2
    image, brain = (read_volume(path).data for path in (result.record.channels["T1w"], result.record.brain_mask))
    assert dice(brain > 0, target.data > 0) > 0.95
    assert image[brain == 0].max() > 100


def test_nonlinear_registration_undoes_a_bend_and_inverts_it(images, target, spot, tmp_path):
    pytest.importorskip("ants")
    z, y, x = np.indices(target.grid.shape).astype(float)
    bend = [z, y, x + 1.2 * np.sin(y / 5)]
    bent, bent_spot = (ndimage.map_coordinates(data, bend, order=1) for data in (images["T1w"], spot.astype(float)))
    record = ScanRecord("p", {"T1w": save(tmp_path / "t1.nii", bent, target, T1_POSE)})
    affine, warped = (register(record, target, tmp_path / kind, Recipe(kind)) for kind in ("affine", "nonlinear"))
    assert warped.quality > affine.quality + 0.05
    truth = read_volume(save(tmp_path / "spot.nii", bent_spot, target, T1_POSE))
    misses = [
        np.linalg.norm(centre(result.to_native(spot, 0), truth.grid) - centre(truth.data, truth.grid))
        for result in (affine, warped)
    ]
    assert misses[1] < misses[0] / 2
    kept = Transforms.load(tmp_path / "nonlinear/transforms/scan-p")
    for stored, warp in zip(kept.warps, warped.transforms.warps, strict=True):
        np.testing.assert_array_equal(stored.field, warp.field)
        assert stored.grid.matches(warp.grid)


def test_bias_correction_removes_shading(images, target, tmp_path):
    shading = np.exp(np.linspace(-0.4, 0.4, target.grid.shape[2]))
    record = ScanRecord("p", {"T1w": save(tmp_path / "t1.nii", images["T1w"] * shading, target, T1_POSE)})
    result = register(record, target, tmp_path, Recipe(bias_correction=True))
    image, white = read_volume(result.record.channels["T1w"]).data, images["T1w"] > 115
    left, right = (image[side][white[side]].mean() for side in (np.s_[..., :18], np.s_[..., 19:]))
    assert right / left == pytest.approx(1, abs=0.05)


def test_a_large_lesion_is_not_refused(images, target, tmp_path):
    image = images["T1w"].copy()
    image[14:28, 12:32, 21:] *= 0.3
    record = ScanRecord("p", {"T1w": save(tmp_path / "t1.nii", image, target, T1_POSE)})
    assert error_mm(register(record, target, tmp_path).transforms.affine, T1_POSE, target) < 2


def world(target):
    """The x, y and z of every voxel, in millimetres."""
    return np.moveaxis(apply_affine(target.grid.affine, np.moveaxis(np.indices(target.grid.shape), 0, -1)), -1, 0)


ABSENT = {
    "a hemisphere": lambda x, y, z: (x > 2) & ((z > -15) | (y > -30)),
    "the lowest slices": lambda x, y, z: z < -25,
}


@pytest.mark.parametrize("part", ABSENT)
def test_a_brain_is_not_stretched_to_fill_what_is_absent(images, target, tmp_path, part):
    image = images["T1w"] * ~ABSENT[part](*world(target))
    record = ScanRecord("p", {"T1w": save(tmp_path / "t1.nii", image, target, T1_POSE)})
    assert error_mm(register(record, target, tmp_path).transforms.affine, T1_POSE, target) < 2


def test_a_neck_left_on_and_a_vertex_stripped_off_do_not_move_the_brain(images, target, tmp_path):
    x, y, z = world(target)
    neck = (np.abs(x) < 45) & (y > -30) & (y < 30) & (z < -20) & (target.data == 0)
    image = np.where(neck, 110, images["T1w"]) * (np.hypot(np.hypot(x, y + 10), z + 15) < 82)
    record = ScanRecord("p", {"T1w": save(tmp_path / "t1.nii", image, target, T1_POSE)})
    assert error_mm(register(record, target, tmp_path).transforms.affine, T1_POSE, target) < 2


def test_a_warp_does_not_close_a_cavity(images, target, tmp_path):
    pytest.importorskip("ants")
    x, y, z = world(target)
    cavity = (np.hypot(np.hypot(x - 45, y), z - 30) < 30) & (target.data > 0)
    record = ScanRecord("p", {"T1w": save(tmp_path / "t1.nii", images["T1w"] * ~cavity, target, T1_POSE)})
    brain = read_volume(register(record, target, tmp_path, Recipe("nonlinear")).record.brain_mask).data > 0
    assert brain[cavity].mean() < 0.1


def test_a_signed_mp2rage_is_raised_to_start_at_zero(images, target, tmp_path):
    image = images["T1w"] / images["T1w"].max()
    record = ScanRecord("p", {"T1w": save(tmp_path / "t1.nii", (image - 0.5) * (image > 0), target, T1_POSE)})
    found, core = read_volume(register(record, target, tmp_path).record.channels["T1w"]).data, image > 0.3
    assert found.min() == 0
    assert found[core].mean() == pytest.approx(image[core].mean(), rel=0.03)


def test_what_is_no_brain_is_refused_with_the_reason(target, tmp_path):
    noise = np.random.default_rng(0).uniform(50, 100, target.grid.shape) * (target.data > 0)
    record = ScanRecord("p", {"T1w": save(tmp_path / "noise.nii", noise, target, T1_POSE)})
    with pytest.raises(UserError, match=r"noise.nii failed: its similarity to the target is 0\.[01]"):
        register(record, target, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_mask_on_no_channels_grid_is_refused(record, target, spot, tmp_path):
    stray = save(tmp_path / "stray.nii", spot, target, np.eye(4))
    with pytest.raises(UserError, match=r"stray\.nii lies on no channel's grid"):
        register(replace(record, lesion=stray), target, tmp_path)


def test_a_missing_extra_names_the_remedy(record, target, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ants", None)
    with pytest.raises(UserError, match=r"antspyx.*\[preprocess\]"):
        register(record, target, tmp_path, Recipe("nonlinear"))
