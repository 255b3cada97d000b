"""Cubes cut from whole scans, with their place in the grid."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.data.module import CohortDataModule


class CropDataModule(CohortDataModule):
    """Draws cubes around random brain voxels. Three more channels hold each voxel's z, y and x index.

    Args:
        crop_size: The side of a cube, in voxels. Where the scans are thinner, so is the cube.
        batch_size: Cubes in each batch.

    Example:
        >>> data = CropDataModule(subjects="subjects.tsv", crop_size=16, batch_size=2)
        >>> data.setup("fit")
        >>> next(iter(data.train_dataloader())).shape
        torch.Size([2, 1, 4, 6, 16, 16])
    """

    place_channels, splits_batches = 3, True

    def __init__(
        self,
        crop_size: Annotated[int, Field(ge=8, le=256)] = 32,
        batch_size: Annotated[int, Field(ge=2, le=4096)] = 8,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.crop_size, self.batch_size = crop_size, batch_size

    def input_shape(self, channels: int, grid: Grid) -> tuple[int, ...]:
        if min(grid.shape) == 1:
            raise UserError("This method needs 3D scans, but these are single slices. Choose a preset such as padim.")
        return channels, *(min(side, self.crop_size) for side in grid.shape)

    def samples_per_group(self, controls: int) -> int:
        return 1

    def draw(self, cohort: Cohort, rng: np.random.Generator) -> Tensor:
        shape = np.array(cohort.grid.shape)
        sides = np.minimum(shape, self.crop_size)
        centres = np.column_stack(np.unravel_index(rng.choice(cohort.common_voxels, self.batch_size), tuple(shape)))
        corners, indices = (centres - sides // 2).clip(0, shape - sides), np.indices(sides.tolist())
        batch = np.empty((self.batch_size, 1, cohort.images.shape[1] + 3, *sides), np.float32)
        for (crop,), scan, corner in zip(batch, rng.integers(len(cohort), size=self.batch_size), corners, strict=True):
            crop[:-3] = cohort.images[scan, :, *map(slice, corner, corner + sides)]
            crop[-3:] = indices + corner[:, None, None, None]
        return torch.from_numpy(batch)
