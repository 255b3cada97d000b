"""Lesion outlines, real or random, put at any size anywhere in a brain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from uad_lightning.core.geometry import Grid, Region
from uad_lightning.simulation.fields import random_field

Size = Literal["small", "medium", "large"]

SIZES: dict[Size, tuple[tuple[int, int], tuple[float, float]]] = {
    "small": ((8, 40), (0.05, 3.0)),
    "medium": ((1, 2), (3.0, 20.0)),
    "large": ((1, 1), (40.0, 160.0)),
}
"""The range of the number of foci, and of each one's volume in ml before it is cut to the brain's tissue."""
RANDOM_SIDE = 32
DEEP_MM = 28
"""Small foci lie mostly this far inside the brain or more, as plaques and lacunes do."""


@dataclass(frozen=True, eq=False)
class Shape:
    """A boolean array `[z, y, x]` cut to its bounding box, and the size of its voxels in mm."""

    mask: np.ndarray
    voxel_size: np.ndarray

    @classmethod
    def of(cls, mask: np.ndarray, voxel_size: np.ndarray) -> Self:
        """The largest connected part of `mask`, which is not empty."""
        parts, _ = ndimage.label(Region.of(mask).mask, np.ones((3, 3, 3)))
        return cls(Region.of(parts == np.bincount(parts[parts > 0]).argmax()).mask, voxel_size)

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        """A rough ellipsoid."""
        axes = [np.linspace(-2, 2, RANDOM_SIDE)] * 3
        distance = np.linalg.norm(np.meshgrid(*axes, indexing="ij"), axis=0)
        return cls.of(distance < np.exp(0.3 * random_field(rng, axes, 0.5)), np.exp(rng.uniform(-0.4, 0.4, 3)))

    def place(self, ml: float, centre: np.ndarray, grid: Grid, rng: np.random.Generator) -> np.ndarray:
        """The mask on `grid` of this shape, turned at random, with a volume of `ml` around the index `centre`."""
        own_size = self.voxel_size * (1000 * ml / (self.mask.sum() * self.voxel_size.prod())) ** (1 / 3)
        middle = np.argwhere(self.mask).mean(axis=0)
        reach = np.linalg.norm(np.maximum(middle, self.mask.shape - middle) * own_size) // grid.voxel_size + 1
        start, stop = np.maximum(centre - reach, 0).astype(int), np.minimum(centre + reach + 1, grid.shape).astype(int)
        matrix = Rotation.from_quat(rng.standard_normal(4)).as_matrix() * grid.voxel_size / own_size[:, None]
        placed = np.zeros(grid.shape, bool)
        placed[tuple(map(slice, start, stop))] = ndimage.affine_transform(
            self.mask, matrix, middle + matrix @ (start - centre), tuple(stop - start), order=0, mode="grid-constant"
        )
        placed[tuple(centre)] = True
        return placed


def draw_outline(
    size: Size, shapes: Sequence[Shape], tissue: np.ndarray, brain: np.ndarray, grid: Grid, rng: np.random.Generator
) -> np.ndarray:
    """A boolean mask `[z, y, x]` of foci centred in `tissue`. Without `shapes`, they are random ones."""
    (fewest, most), volumes = SIZES[size]
    depth = ndimage.distance_transform_edt(ndimage.binary_fill_holes(brain), grid.voxel_size)[tissue]
    odds = np.minimum(depth / DEEP_MM, 1) ** (4 if size == "small" else 1)
    outline = np.zeros(grid.shape, bool)
    for centre in rng.choice(np.argwhere(tissue), rng.integers(fewest, most, endpoint=True), p=odds / odds.sum()):
        shape = shapes[int(rng.integers(len(shapes)))] if shapes else Shape.random(rng)
        outline |= shape.place(np.exp(rng.uniform(*np.log(volumes))), centre, grid, rng)
    return outline
