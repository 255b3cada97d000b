import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from phantoms import save, scan, write_cohort

from uad_lightning import UserError
from uad_lightning.cohort.cache import cached_cohort
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.cohort.table import read_table
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.data import PatchDataModule
from uad_lightning.data.patches import gather_cubes, gather_patches

SHAPE = (3, 9, 7)


def labelled_cohort(scans):
    """Channel 0 holds the scan's number and channel 1 the voxel's. Only the middle slice is brain."""
    images = np.empty((scans, 2, *SHAPE), np.float32)
    images[:, 0] = np.arange(scans)[:, None, None, None]
    images[:, 1] = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    coverage = np.zeros(SHAPE, int)
    coverage[1] = scans
    return Cohort(images, coverage, Grid(SHAPE, np.eye(4)))


def centres(batch):
    return batch[:, :, 0, 1, 1].numpy(), batch[:, :, 1, 1, 1].numpy()


@given(st.sampled_from([1, 3, 5, 7]), st.integers(0, 100))
def test_patches_are_slices_of_the_zero_padded_image(size, seed):
    rng = np.random.default_rng(seed)
    images = rng.random((4, 2, *SHAPE), dtype=np.float32)
    scans, voxels = rng.integers(4, size=30), rng.integers(np.prod(SHAPE), size=30)
    padded = np.pad(images, [(0, 0)] * 3 + [(size // 2, size // 2)] * 2)
    places = zip(scans, *np.unravel_index(voxels, SHAPE), strict=True)
    expected = [padded[s, :, z, y : y + size, x : x + size] for s, z, y, x in places]
    np.testing.assert_array_equal(gather_patches(images, scans, voxels, size), expected)
    padded = np.pad(padded, [(0, 0)] * 2 + [(size // 2, size // 2)] + [(0, 0)] * 2)
    places = zip(scans, *np.unravel_index(voxels, SHAPE), strict=True)
    expected = [padded[s, :, z : z + size, y : y + size, x : x + size] for s, z, y, x in places]
    np.testing.assert_array_equal(gather_cubes(images, scans, voxels, size), expected)


@pytest.mark.parametrize("cubes", [False, True])
@pytest.mark.parametrize("colocated", [False, True])
def test_coordinates_are_each_voxels_place_in_the_whole_grid(cubes, colocated):
    data = PatchDataModule(
        subjects=None, patch_size=5, batch_size=30, colocated=colocated, cubes=cubes, coordinates=True
    )
    cohort = labelled_cohort(3)
    batch = data.draw(cohort, np.random.default_rng(0)).numpy()
    assert batch.shape[2:] == data.input_shape(2, cohort.grid)
    _, voxel, z, y, x = np.moveaxis(batch, 2, 0)
    inside = voxel > 0
    np.testing.assert_allclose((z * 2 * 63 + y * 8 * 7 + x * 6)[inside], voxel[inside], rtol=1e-6)
    assert (batch[:, :, 2:].min(), batch[:, :, 2:].max()) == (0, 1)


def test_cubes_of_flat_images_and_huge_batches_of_cubes_are_refused():
    with pytest.raises(UserError, match="one slice"):
        PatchDataModule(subjects=None, cubes=True).input_shape(1, Grid((1, 40, 40), np.eye(4)))
    with pytest.raises(UserError, match="Lower batch_size"):
        PatchDataModule(subjects=None, cubes=True, patch_size=63)


@pytest.mark.parametrize(("asked", "held"), [(2, 2), (4, 4), (60, 6)])
def test_a_colocated_group_is_one_brain_voxel_in_distinct_controls(asked, held):
    data = PatchDataModule(subjects=None, patch_size=3, batch_size=40, group_size=asked)
    scans, voxels = centres(data.draw(labelled_cohort(6), np.random.default_rng(0)))
    assert all(len(set(group)) == held for group in scans)
    assert (voxels == voxels[:, :1]).all()
    assert (voxels // 63 == 1).all()


def test_random_groups_mix_places():
    data = PatchDataModule(subjects=None, patch_size=3, batch_size=5, group_size=30, colocated=False)
    _, voxels = centres(data.draw(labelled_cohort(2), np.random.default_rng(0)))
    assert all(len(set(group)) > 10 for group in voxels)


def test_batches_differ_by_rank_and_epoch_and_validation_repeats():
    def batches(rank, done, stage):
        data = PatchDataModule(subjects=None, patch_size=3, steps_per_epoch=4, validation_steps=4)
        data.use(labelled_cohort(5), labelled_cohort(3), seed=0)
        progress = SimpleNamespace(batch_progress=SimpleNamespace(total=SimpleNamespace(completed=done)))
        gpu, loop = SimpleNamespace(root_device=torch.device("cuda")), SimpleNamespace(epoch_loop=progress)
        data.trainer = SimpleNamespace(global_rank=rank, world_size=2, strategy=gpu, fit_loop=loop)
        return torch.stack(list(getattr(data, f"{stage}_dataloader")()))

    assert not torch.equal(batches(0, 0, "train"), batches(1, 0, "train"))
    assert not torch.equal(batches(0, 0, "train"), batches(0, 2, "train"))
    assert torch.equal(batches(0, 0, "train")[1], batches(0, 1, "train")[0])
    assert torch.equal(batches(0, 0, "val"), batches(0, 2, "val"))


def test_the_cache_follows_files_and_settings(tmp_path):
    records = read_table(write_cohort(tmp_path, splits=["train"]))[:1]
    grid, path = ScanReader().scan(records[0]).grid, records[0].channels["T1w"]

    def cached(reader):
        images = cached_cohort(records, reader, grid, tmp_path / "cache").images
        np.testing.assert_array_equal(images[0], reader.scan(records[0]).image)
        return images

    first = cached(ScanReader())
    assert not np.array_equal(cached(ScanReader("minmax")), first)
    before = path.stat()
    save(path, scan(99))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not np.array_equal(cached(ScanReader()), first)
    cached(ScanReader())
    assert len(list((tmp_path / "cache").glob("*/images.npy"))) == 3


def test_a_large_batch_of_single_patches_is_centred_in_the_brain():
    data = PatchDataModule(subjects=None, patch_size=3, batch_size=20_000, group_size=1, colocated=False)
    _, voxels = centres(data.draw(labelled_cohort(2), np.random.default_rng(0)))
    assert np.bincount(voxels.astype(int).ravel(), minlength=126)[63:].clip(250, 390).sum() == 20_000
