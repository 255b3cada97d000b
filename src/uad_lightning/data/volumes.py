"""Whole volumes, in shuffled passes over the controls."""

import math
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Count, Share, Weight
from uad_lightning.data.module import TRAINING, CohortDataModule

MIN_BATCH = 2
"""Batch norm needs two volumes, and so do the losses that compare a batch's latents."""


class VolumeDataModule(CohortDataModule):
    """Serves each control once in a pass, reading only a batch at a time from the memory-mapped cohort.

    A pass is cut into batches of nearly equal sizes, the same number for every rank. None holds a single volume, so
    with fewer than two controls for each rank, some are repeated. Validation is neither shuffled nor augmented.

    Args:
        batch_size: The most volumes in a step, on each device. At 2, an odd one out makes a batch of 3.
        flip: The chance that a training volume is mirrored from left to right.
        max_shift: The most that a training volume is moved along each axis, in millimetres.
        steps_per_epoch: Training batches between two validations and checkpoints. By default, those of one pass.
        validation_steps: The most batches in each validation. By default, those of one pass.

    Example:
        >>> data = VolumeDataModule(subjects="subjects.tsv", batch_size=3, flip=0.5)
        >>> data.setup("fit")
        >>> next(iter(data.train_dataloader())).shape
        torch.Size([3, 1, 1, 6, 32, 26])
    """

    def __init__(
        self,
        batch_size: Annotated[int, Field(ge=MIN_BATCH, le=4096)] = 8,
        flip: Share = 0.0,
        max_shift: Weight = 0.0,
        steps_per_epoch: Count | None = None,
        validation_steps: Count | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.batch_size, self.flip, self.max_shift = batch_size, flip, max_shift
        self._training_steps, self._validation_steps = steps_per_epoch, validation_steps

    def input_shape(self, channels: int, grid: Grid) -> tuple[int, ...]:
        return channels, *grid.shape

    def samples_per_group(self, controls: int) -> int:
        return 1

    def steps(self, stream: int) -> int:
        steps = self._steps_per_pass(stream)
        if stream == TRAINING:
            return self._share(self._training_steps) if self._training_steps else steps
        return min(self._share(self._validation_steps), steps) if self._validation_steps else steps

    def batch(self, stream: int, number: int, maps: Cohort | None = None) -> Tensor:
        cohort, steps = maps or self._cohorts[stream], self._steps_per_pass(stream)
        passes, step = divmod(number, steps)
        order = np.arange(len(cohort))
        if stream == TRAINING:
            np.random.default_rng([self.seed, passes]).shuffle(order)
        order = np.resize(order, max(len(order), MIN_BATCH * self.batches_per_step))
        batches = np.array_split(order, steps * self.batches_per_step)
        images = cohort.images[batches[step * self.batches_per_step + self._place_in_step]]
        if stream == TRAINING and (self.flip or self.max_shift):
            return self.draw(replace(cohort, images=images), self._rng(stream, number))
        return torch.from_numpy(images)[:, None]

    def draw(self, cohort: Cohort, rng: np.random.Generator) -> Tensor:
        """Every volume of `cohort`, augmented: `[scans, 1, channels, z, y, x]`."""
        from monai.transforms import Compose, RandAffine, RandFlip  # Only training should wait for MONAI.

        transforms: list[Any] = [RandFlip(self.flip, spatial_axis=2)]
        if self.max_shift:
            reach = (self.max_shift / cohort.grid.voxel_size).tolist()
            transforms.append(RandAffine(1.0, translate_range=reach, padding_mode="zeros"))
        augment = Compose(transforms).set_random_state(int(rng.integers(2**32)))
        return torch.stack([augment(image).as_tensor() for image in torch.from_numpy(cohort.images)])[:, None]

    def _steps_per_pass(self, stream: int) -> int:
        share = len(self._cohorts[stream]) / self.batches_per_step
        return max(min(math.ceil(share / self.batch_size), int(share / MIN_BATCH)), 1)
