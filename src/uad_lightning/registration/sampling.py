"""Moving arrays between grids, with one interpolation however many transforms lie between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from uad_lightning.core.geometry import Grid, Region
from uad_lightning.processes.threads import stop_if_abandoned
from uad_lightning.registration import itk

FWHM_PER_SIGMA = 2.355
TRUNCATE = 3
MAX_BLENDED_LABELS = 16


@dataclass(frozen=True, eq=False)
class Warp:
    """A displacement `[3, z, y, x]` at each voxel of `grid`, in RAS+ millimetres along x, y and z."""

    field: np.ndarray
    grid: Grid

    def move(self, points: np.ndarray) -> np.ndarray:
        """Displace `points` `[n, 3]`."""
        indices = apply_affine(np.linalg.inv(self.grid.affine), points).T
        return points + np.stack([ndimage.map_coordinates(part, indices, order=1) for part in self.field], axis=1)


Route = Sequence[np.ndarray | Warp]
"""The 4×4 matrices and warps that take a point of the new grid, one after another, to its place in the old image."""


def follow(points: np.ndarray, route: Route) -> np.ndarray:
    """Where `route` takes `points` `[n, 3]`."""
    for step in route:
        points = step.move(points) if isinstance(step, Warp) else apply_affine(step, points)
    return points


@dataclass(frozen=True, eq=False)
class Image:
    """An array `[z, y, x]` with its place in the world."""

    data: np.ndarray
    grid: Grid

    def sample(self, grid: Grid, route: Route = (), order: int = 1, fill: float | None = 0.0) -> np.ndarray:
        """Interpolate at the voxels of `grid`. Beyond the image lies `fill`, or with `None` its nearest voxel."""
        stop_if_abandoned()
        steps = [grid.affine, *route, np.linalg.inv(self.grid.affine)]
        if not any(isinstance(step, Warp) for step in steps):
            matrix = reduce(np.matmul, [np.asarray(step) for step in reversed(steps)])
            box = self.box(fill)
            shift = from_matvec(np.eye(3), [-side.start for side in box])
            return itk.affine_transform(self.data[box], (shift @ matrix).round(9), grid.shape, order, fill)
        options = {"order": order, "mode": "nearest" if fill is None else "grid-constant", "cval": fill or 0.0}
        result = np.empty(grid.shape, self.data.dtype)
        plane = np.indices((1, *grid.shape[1:])).reshape(3, -1).T
        for z in range(grid.shape[0]):
            points = follow(plane + np.array([z, 0, 0]), steps)
            result[z] = ndimage.map_coordinates(self.data, points.T, **options).reshape(grid.shape[1:])
        return result

    def box(self, background: float | None = 0, margin: int = 0) -> tuple[slice, ...]:
        """The voxels that differ from `background`, and a margin. Most of a head's grid is empty, and needs no work."""
        if background is None or not (differs := self.data != background).any():
            return tuple(slice(0, side) for side in self.grid.shape)
        return tuple(slice(max(0, side.start - margin), side.stop + margin) for side in Region.of(differs).box)

    def covers(self, grid: Grid, route: Route = ()) -> np.ndarray:
        """The voxels of `grid` that lie in this image's field of view."""
        return Image(np.ones(self.grid.shape, np.uint8), self.grid).sample(grid, route, order=0) > 0

    def at(self, points: np.ndarray, order: int = 1) -> np.ndarray:
        """The values `[n]` at world positions `[n, 3]`, which are zero beyond the image."""
        return ndimage.map_coordinates(self.data, apply_affine(np.linalg.inv(self.grid.affine), points).T, order=order)

    def blurred(self, voxel_size: float) -> "Image":
        """As float32, with no more detail than voxels of `voxel_size` can hold. Coarser axes are left as they are."""
        sigmas = np.sqrt(np.maximum((voxel_size / self.grid.voxel_size) ** 2 - 1, 0)) / FWHM_PER_SIGMA
        box, data = self.box(margin=int(TRUNCATE * sigmas.max()) + 1), np.zeros(self.data.shape, np.float32)
        data[box] = ndimage.gaussian_filter(self.data[box].astype(np.float32), sigmas, truncate=TRUNCATE)
        return Image(data, self.grid)

    def thinned(self, voxel_size: float) -> "Image":
        """Every few voxels, no further than `voxel_size` apart. The image must be blurred to that size already."""
        steps = np.maximum(voxel_size // self.grid.voxel_size.round(3), 1).astype(int)
        data = self.data[tuple(slice(None, None, step) for step in steps)].copy()
        return Image(data, Grid(data.shape, self.grid.affine * [*steps, 1], self.grid.space))

    def resample(self, grid: Grid, route: Route = ()) -> np.ndarray:
        """Intensities on `grid`, without aliasing."""
        return self.blurred(grid.voxel_size.min()).sample(grid, route)

    def resample_mask(self, grid: Grid, route: Route = ()) -> np.ndarray:
        """The voxels of `grid` that this boolean image mostly covers."""
        return self.resample(grid, route) >= 0.5

    def resample_labels(self, grid: Grid, route: Route = ()) -> np.ndarray:
        """The label that covers most of each voxel of `grid`. An atlas with many gets the nearest voxel's."""
        labels = np.unique(self.data[self.data != 0])
        if not 0 < len(labels) <= MAX_BLENDED_LABELS:
            return self.sample(grid, route, order=0)
        shares = np.stack([Image(self.data == label, self.grid).resample(grid, route) for label in labels])
        return np.where(shares.sum(axis=0) >= 0.5, labels[shares.argmax(axis=0)], 0)

    def points(self) -> np.ndarray:
        """The world positions `[n, 3]` of the voxels that are not zero, in C order."""
        return apply_affine(self.grid.affine, np.argwhere(self.data))

    def millilitres(self) -> float:
        """The volume of the voxels that are not zero."""
        return float(np.count_nonzero(self.data) * abs(np.linalg.det(self.grid.affine)) / 1000)


def grid_around(mask: Image, voxel_size: float, margin_mm: float) -> Grid:
    """Cubic voxels along the world's axes, centred on multiples of `voxel_size`, that cover `mask` and a margin."""
    box = Region.of(mask.data).box
    corners = apply_affine(mask.grid.affine, list(product(*((side.start, side.stop - 1) for side in box))))
    low = np.floor(np.round((corners.min(axis=0) - margin_mm) / voxel_size, 3))
    high = np.ceil(np.round((corners.max(axis=0) + margin_mm) / voxel_size, 3))
    affine = np.eye(4)
    affine[:3, :3] = voxel_size * np.eye(3)[::-1]
    affine[:3, 3] = voxel_size * low
    return Grid(tuple(int(side) for side in (high - low + 1)[::-1]), affine, mask.grid.space)
