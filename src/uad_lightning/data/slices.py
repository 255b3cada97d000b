"""Whole axial slices."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.data.module import TRAINING, CohortDataModule

Change = Annotated[float, Field(ge=0, le=0.5)]


class SliceDataModule(CohortDataModule):
    """Draws axial slices of random controls, each as often as it holds brain. A 2D image is one such slice.

    Only training slices are augmented, each by its own uniform draws. The background stays zero.

    Args:
        batch_size: Slices in each batch.
        shift: The most that a slice is moved along each axis, by whole voxels, as a share of its side.
        brightness: The most that a channel's mean is raised or lowered, as a share of it.
        contrast: The most that a channel's differences from its mean are stretched or shrunk, as a share of them.

    Example:
        >>> data = SliceDataModule(subjects="subjects.tsv", batch_size=4, shift=0.1)
        >>> data.setup("fit")
        >>> data.sample_shape, next(iter(data.train_dataloader())).shape
        ((1, 32, 26), torch.Size([4, 1, 1, 32, 26]))
    """

    splits_batches = True

    def __init__(
        self,
        batch_size: Annotated[int, Field(ge=2, le=4096)] = 16,
        shift: Change = 0.0,
        brightness: Change = 0.0,
        contrast: Change = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.batch_size, self.shift, self.brightness, self.contrast = batch_size, shift, brightness, contrast

    def input_shape(self, channels: int, grid: Grid) -> tuple[int, ...]:
        return channels, *grid.shape[1:]

    def samples_per_group(self, controls: int) -> int:
        return 1

    def draw(self, cohort: Cohort, rng: np.random.Generator) -> Tensor:
        heights = rng.choice(cohort.common_voxels, self.batch_size) // cohort.coverage[0].size
        return torch.from_numpy(cohort.images[rng.integers(len(cohort), size=self.batch_size), :, heights])[:, None]

    def batch(self, stream: int, number: int, maps: Cohort | None = None) -> Tensor:
        rng, cohort = self._rng(stream, number), self._cohorts[stream]
        slices = self.draw(maps or cohort, rng)[:, 0].numpy()
        if stream == TRAINING and (self.shift or self.brightness or self.contrast):
            changes = rng.uniform(-1, 1, (2, len(slices), cohort.images.shape[1], 1, 1)).astype(np.float32)
            slices = self._move(slices if maps else self._relight(slices, *changes), rng)
        return torch.from_numpy(slices)[:, None]

    def _relight(self, slices: np.ndarray, brighter: np.ndarray, steeper: np.ndarray) -> np.ndarray:
        inside = slices.any(axis=1, keepdims=True)
        mean = slices.sum((2, 3), keepdims=True) / inside.sum((2, 3), keepdims=True, dtype=np.float32).clip(min=1)
        return inside * (slices + self.brightness * brighter * mean + self.contrast * steeper * (slices - mean))

    def _move(self, slices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        rows, columns = slices.shape[2:]
        reach = np.array([int(self.shift * rows), int(self.shift * columns)])
        padded = np.pad(slices, [(0, 0), (0, 0), *zip(reach, reach, strict=True)])
        corners = rng.integers(2 * reach + 1, size=(len(slices), 2))
        return np.stack([one[:, y : y + rows, x : x + columns] for one, (y, x) in zip(padded, corners, strict=True)])
