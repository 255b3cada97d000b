import numpy as np
import pytest
import torch
from monai.transforms import RandFlipd, RandGaussianNoise

from uad_lightning import transforms
from uad_lightning.core.catalogue import components
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.data import CropDataModule, PatchDataModule, SliceDataModule, VolumeDataModule
from uad_lightning.transforms.anatomy import AnatomyTransform
from uad_lightning.transforms.scanner import ScannerTransform

SCANNERS, ANATOMY = (
    [kind for kind in components("uad_lightning.transforms").values() if base in kind.__bases__]
    for base in (ScannerTransform, AnatomyTransform)
)


def first_batches(kind, voxel_mm=2.0, **settings):
    """Of training and of validation, from two-channel scans with a background."""
    images = np.random.default_rng(0).uniform(0.2, 0.7, (4, 2, 9, 20, 18)).astype(np.float32)
    images[..., :6] = 0
    cohort = Cohort(images, 4 * (images[0, 0] > 0), Grid((9, 20, 18), np.diag([voxel_mm] * 3 + [1])), ("T1w", "FLAIR"))
    data = kind(subjects="unread.tsv", batch_size=4, **settings)
    data.use(cohort, cohort, seed=0)
    return next(iter(data.train_dataloader())), next(iter(data.val_dataloader()))


@pytest.mark.parametrize("kind", [PatchDataModule, SliceDataModule, VolumeDataModule])
@pytest.mark.parametrize("change", SCANNERS + ANATOMY)
def test_our_transforms_change_the_brain_of_training_samples_and_repeat(change, kind):
    transform = change(prob=1) if hasattr(change, "prob") else change()
    (plain, plain_val), state = first_batches(kind), torch.get_rng_state()
    changed, val = first_batches(kind, transforms=[transform])
    assert torch.equal(state, torch.get_rng_state())
    assert 0 < (changed - plain).abs().mean() < 0.2
    assert not changed[plain == 0].any()
    assert torch.equal(val, plain_val)
    torch.manual_seed(1)
    assert torch.equal(changed, first_batches(kind, transforms=[transform])[0])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (PatchDataModule, {"coordinates": True, "patch_size": 7}),
        (PatchDataModule, {"cubes": True, "colocated": False, "patch_size": 5}),
        (SliceDataModule, {"shift": 0.2}),
        (CropDataModule, {"crop_size": 8}),
        (VolumeDataModule, {"flip": 0.5}),
    ],
)
def test_an_anatomy_transform_gets_the_controls_at_the_place_of_each_sample(kind, settings):
    """The scans are one pattern, with 0.01 added or taken away. Its second channel tells the slice."""

    class Watcher(AnatomyTransform):
        def __call__(self, images, healthy):
            seen.append(healthy)
            return images

    pattern, seen = np.random.default_rng(0).uniform(0.2, 0.7, (2, 9, 20, 18)), []
    pattern[1] = 0.1 * np.arange(1, 10)[:, None, None]
    images = np.stack([pattern + offset for offset in (-0.01, 0.01) * 4]).astype(np.float32)
    cohort = Cohort(images, np.full((9, 20, 18), 8), Grid((9, 20, 18), np.diag([3, 2, 2, 1])), ("T2w", "pet"))
    data = kind(subjects="unread.tsv", batch_size=8, transforms=[Watcher()], **settings)
    data.use(cohort, cohort, seed=0)
    next(iter(data.train_dataloader()))
    (crops,) = seen
    inside = crops.images[:, 0] > 0
    assert crops.contrasts == ["t2", "other"]
    assert torch.equal(crops.controls.brain[:, 0] > 0, inside)
    np.testing.assert_allclose((crops.images - crops.controls.mean).abs()[:, 0][inside], 0.01, atol=1e-6)
    np.testing.assert_allclose(crops.controls.deviation[:, 0][inside], 0.01, atol=1e-6)
    np.testing.assert_allclose(crops.position[:, 0][inside], 30 * (crops.controls.mean[:, 1][inside] - 0.5), atol=1e-4)
    assert (crops.position[:, 2].diff()[inside[..., 1:] & inside[..., :-1]] == 2).all()


def test_slices_no_thicker_than_the_voxels_keep_more_detail():
    def detail(voxel_mm):
        thick = transforms.RandThickSlices(prob=1, thickness_mm=(6, 6))
        return first_batches(VolumeDataModule, voxel_mm, transforms=[thick])[0][..., 12:].std()

    assert detail(1.0) < 0.7 * detail(6.0)


def test_monais_transforms_get_one_sample_at_a_time_without_its_coordinates():
    plain, _ = first_batches(PatchDataModule, coordinates=True)
    flipped, _ = first_batches(PatchDataModule, coordinates=True, transforms=[RandFlipd("image", 1, spatial_axis=1)])
    assert type(flipped) is torch.Tensor
    assert torch.equal(flipped, torch.cat([plain[:, :, :2].flip(-1), plain[:, :, 2:]], dim=2))
    noisy, _ = first_batches(
        PatchDataModule, coordinates=True, transforms=RandGaussianNoise(1, 0, 0.1, sample_std=False)
    )
    noise = (noisy - plain)[:, :, :2].flatten(0, 1)
    assert float(noise.std()) == pytest.approx(0.1, rel=0.05)
    assert not torch.allclose(noise[0], noise[1], atol=0.01)
