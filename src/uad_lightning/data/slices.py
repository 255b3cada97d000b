"""Whole axial slices."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.data.module import CohortDataModule


class SliceDataModule(CohortDataModule):
    """Draws axial slices of random controls, each as often as it holds brain. A 2D image is one such slice.

    Args:
        batch_size: Slices in each step, on each device.
    """

    def __init__(self, batch_size: Annotated[int, Field(ge=2, le=4096)] = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batch_size = batch_size

    def input_shape(self, channels: int, grid: Grid) -> tuple[int, ...]:
        return channels, *grid.shape[1:]

    def samples_per_group(self, controls: int) -> int:
        return 1

    def draw(self, cohort: Cohort, rng: np.random.Generator) -> Tensor:
        heights = rng.choice(cohort.common_voxels, self.batch_size) // cohort.coverage[0].size
        return torch.from_numpy(cohort.images[rng.integers(len(cohort), size=self.batch_size), :, heights])[:, None]
