"""A data module and a model as a user might write them."""

import torch

from uad_lightning.data.module import CohortDataModule
from uad_lightning.models.slices import SliceAutoEncoder


class LowestSlices(CohortDataModule):
    def input_shape(self, channels, grid):
        return channels, *grid.shape[1:]

    def samples_per_group(self, controls):
        return 1

    def draw(self, cohort, rng):
        return torch.from_numpy(cohort.images[rng.integers(len(cohort), size=(4, 1)), :, 0])


class SlicesOfVolumes(SliceAutoEncoder):
    """Unlike its parent, it takes volumes."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        super().__init__((input_shape[0], *input_shape[2:]))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[:, :, :, 0]
