"""Axial patches or cubes in groups: siamese pairs, co-located groups, or patches from anywhere."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.coordinates import AXES, ShapeWithCoordinates, coordinate_channels
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Count
from uad_lightning.data.module import CohortDataModule

MAX_PATCHES_PER_BATCH = 2**20
MAX_CUBE_VOXELS_PER_BATCH = 2**26


class PatchDataModule(CohortDataModule):
    """Draws groups of axial patches centred in the brain, with the channels stacked.

    Args:
        patch_size: The side of a patch, in voxels. It is odd, so that a patch has a centre.
        batch_size: Groups in each batch.
        group_size: Patches in a group; 2 gives siamese pairs. A co-located group has at most one from each control.
        colocated: Whether a group is one place in different controls, or patches from anywhere.
        cubes: Draw cubes instead of axial squares.
        coordinates: Add three channels in [0, 1], which hold each voxel's place in the grid (Pinon 2024, V.2.2).

    Example:
        >>> data = PatchDataModule(subjects="subjects.tsv", batch_size=4, group_size=5)
        >>> data.setup("fit")
        >>> next(iter(data.train_dataloader())).shape
        torch.Size([4, 5, 1, 15, 15])
    """

    splits_batches = True

    def __init__(
        self,
        patch_size: Annotated[int, Field(ge=1, le=255)] = 15,
        batch_size: Count = 500,
        group_size: Count = 2,
        colocated: bool = True,
        cubes: bool = False,
        coordinates: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if patch_size % 2 == 0:
            raise UserError(f"patch_size is {patch_size}, but must be odd, so that a patch has a centre.")
        if not 2 <= batch_size * group_size <= MAX_PATCHES_PER_BATCH:
            raise UserError(
                f"batch_size × group_size is {batch_size * group_size:,}, but a batch must hold from 2 (for batch "
                f"norm) to {MAX_PATCHES_PER_BATCH:,} patches."
            )
        if cubes and batch_size * group_size * patch_size**3 > MAX_CUBE_VOXELS_PER_BATCH:
            raise UserError(
                f"A batch of {batch_size * group_size:,} cubes of side {patch_size} would hold over "
                f"{MAX_CUBE_VOXELS_PER_BATCH:,} voxels. Lower batch_size or patch_size."
            )
        self.patch_size, self.batch_size, self.group_size = patch_size, batch_size, group_size
        self.colocated, self.cubes, self.coordinates = colocated, cubes, coordinates
        self.place_channels = AXES if coordinates else 0

    def input_shape(self, channels: int, grid: Grid) -> tuple[int, ...]:
        if min(grid.shape[1:]) < self.patch_size:
            raise UserError(
                f"The scans ({grid}) have axial slices smaller than a patch of {self.patch_size}×{self.patch_size}. "
                "Use finer scans or a smaller data.patch_size."
            )
        if self.cubes and grid.shape[0] == 1:
            raise UserError(f"data.cubes needs volumes, but the scans ({grid}) have one slice. Set it to false.")
        sides = (self.patch_size,) * (3 if self.cubes else 2)
        return ShapeWithCoordinates((channels + AXES, *sides)) if self.coordinates else (channels, *sides)

    def samples_per_group(self, controls: int) -> int:
        # A lone validation control still has to fill a pair.
        return min(self.group_size, max(controls, 2)) if self.colocated else self.group_size

    def draw(self, cohort: Cohort, rng: np.random.Generator) -> Tensor:
        groups, size = self.batch_size, self.samples_per_group(len(cohort))
        if self.colocated:
            orders = rng.permuted(np.broadcast_to(np.arange(len(cohort)), (groups, len(cohort))), axis=1)
            scans = orders[:, np.arange(size) % len(cohort)]
        else:
            scans = rng.integers(len(cohort), size=(groups, size))
        centres = rng.choice(cohort.common_voxels, (groups, 1 if self.colocated else size))
        gather = gather_cubes if self.cubes else gather_patches
        patches = gather(cohort.images, scans, np.broadcast_to(centres, scans.shape), self.patch_size)
        if self.coordinates:
            patches = np.concatenate([patches, self._coordinates(centres, cohort.grid, size)], axis=2)
        return torch.from_numpy(patches)

    def _coordinates(self, centres: np.ndarray, grid: Grid, group_size: int) -> np.ndarray:
        box = (self.patch_size if self.cubes else 1, self.patch_size, self.patch_size)
        corners = np.stack(_unravel(centres, grid.shape), axis=-1) - np.array(box) // 2
        channels = coordinate_channels(corners, box, grid.shape)
        channels = channels if self.cubes else channels[:, :, :, 0]
        return np.broadcast_to(channels, (len(channels), group_size, *channels.shape[2:]))


def gather_patches(images: np.ndarray, scans: np.ndarray, centres: np.ndarray, size: int) -> np.ndarray:
    """Patches `[*scans.shape, channels, size, size]` around the flat voxel indices `centres`, in one indexed read.

    A patch that crosses the image's edge is filled with zeros.
    """
    z, y, x = _unravel(centres, images.shape[2:])
    top, left = y - size // 2, x - size // 2
    inner_top, inner_left = top.clip(0, images.shape[3] - size), left.clip(0, images.shape[4] - size)
    patches = _windows(images, size)[scans, :, z, inner_top, inner_left]

    crossing = (top != inner_top) | (left != inner_left)
    if crossing.any():
        margin = size // 2
        padded = np.pad(patches[crossing], [(0, 0), (0, 0), (margin, margin), (margin, margin)])
        rows, columns = (top - inner_top)[crossing] + margin, (left - inner_left)[crossing] + margin
        patches[crossing] = _windows(padded, size)[np.arange(len(padded)), :, rows, columns]
    return patches


def gather_cubes(images: np.ndarray, scans: np.ndarray, centres: np.ndarray, size: int) -> np.ndarray:
    """As `gather_patches`, for cubes `[*scans.shape, channels, size, size, size]`."""
    plane = images.shape[3] * images.shape[4]
    stacked = centres[..., None] + (np.arange(size) - size // 2) * plane
    inside = (stacked >= 0) & (stacked < images.shape[2] * plane)
    patches = gather_patches(images, np.broadcast_to(scans[..., None], stacked.shape), stacked * inside, size)
    patches[~inside] = 0
    return np.ascontiguousarray(patches.swapaxes(-4, -3))


def _unravel(voxels: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Not np.unravel_index: in numpy 2.3 it returns wrong indices for a long array whose last axis has size 1."""
    row, x = np.divmod(voxels, shape[2])
    z, y = np.divmod(row, shape[1])
    return z, y, x


def _windows(array: np.ndarray, size: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(array, (size, size), axis=(-2, -1))  # type: ignore[call-overload]
