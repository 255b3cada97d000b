from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.data import VolumeDataModule
from uad_lightning.data.module import TRAINING, VALIDATION

SHAPE = (7, 9, 11)
SPOT = (3, 4, 3)
VOXEL_SIZE = (8.0, 4.0, 2.0)


def module(scans, rank=0, ranks=1, seed=0, **settings):
    """Channel 0 holds the scan's number, and channel 1 one bright voxel on the left."""
    images = np.zeros((scans, 2, *SHAPE), np.float32)
    images[:, 0], images[:, 1, *SPOT] = np.arange(scans)[:, None, None, None], 1
    cohort = Cohort(images, np.ones(SHAPE, int), Grid(SHAPE, np.diag([*VOXEL_SIZE, 1])))
    data = VolumeDataModule(subjects=None, **settings)
    data.use(cohort, cohort, seed)
    if ranks > 1:
        data.trainer = SimpleNamespace(global_rank=rank, world_size=ranks)
    return data


def scans_of(data, stream, epoch=0):
    steps = data.steps(stream)
    return [data.batch(stream, epoch * steps + step)[:, 0, 0, *SPOT].int().tolist() for step in range(steps)]


@given(st.integers(1, 40), st.integers(2, 9), st.integers(1, 4), st.sampled_from([TRAINING, VALIDATION]))
def test_ranks_share_one_pass_in_equal_steps_with_no_batch_of_one(scans, size, ranks, stream):
    shares = [scans_of(module(scans, rank, ranks, batch_size=size), stream) for rank in range(ranks)]
    batches = [batch for share in shares for batch in share]
    served = [scan for batch in batches for scan in batch]
    assert len(set(map(len, shares))) == 1
    assert all(2 <= len(batch) <= size or (size == 2 and len(batch) <= 4) for batch in batches)
    assert set(served) == set(range(scans))
    assert len(served) == max(scans, 2 * ranks)


def test_the_order_follows_the_seed_and_the_epoch():
    first = scans_of(module(20), TRAINING)
    assert first == scans_of(module(20), TRAINING)
    assert first != scans_of(module(20), TRAINING, epoch=1)
    assert first != scans_of(module(20, seed=1), TRAINING)


def test_short_epochs_continue_the_pass():
    data = module(12, batch_size=2, steps_per_epoch=3, validation_steps=100)
    assert scans_of(data, TRAINING) + scans_of(data, TRAINING, 1) == scans_of(module(12, batch_size=2), TRAINING)
    assert data.steps(VALIDATION) == 6


def test_the_loader_gives_plain_tensors_that_are_copies():
    data = module(5, batch_size=3, flip=0.5)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        batches = list(loader)
        assert [(type(batch), batch.shape) for batch in batches] == [(torch.Tensor, (n, 1, 2, *SHAPE)) for n in (3, 2)]
        assert not np.shares_memory(batches[0].numpy(), data.training_cohort.images)


def test_flips_swap_left_and_right_in_training_alone():
    data = module(40, batch_size=40, flip=0.5)
    spots = data.batch(TRAINING, 0)[:, 0, 1].nonzero()[:, 1:]
    assert set(map(tuple, spots.tolist())) == {SPOT, (3, 4, 7)}
    assert data.batch(VALIDATION, 0)[:, 0, 1, *SPOT].all()


def test_shifts_are_in_millimetres_and_repeat():
    data = module(60, batch_size=60, max_shift=4)
    batch = data.batch(TRAINING, 0)
    centres = np.einsum("nzyx,azyx->na", batch[:, 0, 1], np.indices(SHAPE))
    assert np.abs((centres - SPOT) * VOXEL_SIZE).max(0) == pytest.approx([3.8] * 3, abs=0.21)
    assert torch.equal(batch, data.batch(TRAINING, 0))
    assert not torch.equal(batch[:, :, 1], data.batch(TRAINING, 1)[:, :, 1])
