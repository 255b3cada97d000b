"""Voxel grids, and arrays that carry one.

Every array in memory has its spatial axes in the working orientation: they run towards superior, anterior and right.
So `array[k]` is a contiguous axial slice, whatever the orientation of the file that it came from.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

WORKING_AXES = ("S", "A", "R")
ROUNDING_TOLERANCE = 0.01
"""Two grids are the same if no voxel centre differs by more than this share of a voxel."""


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and the 4×4 affine from its indices to RAS+ millimetres. `space` is NIfTI's xform code.

    `colours` is 0 for a volume. A 2D picture has 1 or 3, and is one slice whose pixels count as 1 mm wide.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    space: int = 2
    colours: int = 0

    @classmethod
    def of_picture(cls, height: int, width: int, colours: int = 1) -> Self:
        """In the working orientation. The pixel in column c and row r, from the top left, lies at x = −c and y = −r."""
        affine = np.array([[0.0, 0, 1, 1 - width], [0, 1, 0, 1 - height], [1, 0, 0, 0], [0, 0, 0, 1]])
        return cls((1, height, width), affine, colours=colours)

    @classmethod
    def of_picture_file(cls, height: int, width: int, colours: int = 1) -> Self:
        """The same lattice, indexed by row and column."""
        affine = np.array([[0.0, -1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
        return cls((height, width, 1), affine, colours=colours)

    @property
    def is_picture(self) -> bool:
        return self.colours > 0

    @property
    def voxel_size(self) -> np.ndarray:
        """Millimetres per step along each axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def fitted(self, side: int) -> "Grid":
        """A picture's grid over the same field, with pixels of such a size that its longer side has `side` of them."""
        shape = np.maximum(np.rint(np.multiply(self.shape, side / max(self.shape))), 1).astype(int)
        shape[0] = 1
        steps = self.shape / shape
        to_own = np.vstack([np.column_stack([np.diag(steps), (steps - 1) / 2]), [0, 0, 0, 1]])
        return Grid(tuple(shape.tolist()), self.affine @ to_own, self.space, self.colours)

    def nearest_voxel(self, xyz_mm: ArrayLike) -> list[int]:
        indices = np.linalg.solve(self.affine, np.append(xyz_mm, 1))[:3]
        return [int(index) for index in np.rint(indices).clip(0, np.subtract(self.shape, 1))]

    def offset_mm(self, other: "Grid") -> float:
        """The largest distance between the places that the two affines give to one voxel of this grid."""
        corners = np.array(list(product(*((0, side - 1) for side in self.shape), (1,))))
        return float(np.linalg.norm(corners @ (self.affine - other.affine).T, axis=1).max())

    def matches(self, other: "Grid") -> bool:
        """Whether both are one lattice. A grey picture may match one in colour, but no picture matches a volume."""
        alike = self.shape == other.shape and self.is_picture == other.is_picture
        return alike and self.offset_mm(other) <= ROUNDING_TOLERANCE * self.voxel_size.min()

    def to_json(self) -> dict[str, Any]:
        """Stored detectors hold a digest of this, so a volume's keys must stay as they are."""
        stored = {"shape": list(self.shape), "affine": self.affine.tolist(), "space": self.space}
        return stored | {"colours": self.colours} if self.is_picture else stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        affine = np.array(stored["affine"], dtype=np.float64)
        return cls(tuple(stored["shape"]), affine, stored["space"], stored.get("colours", 0))

    def __str__(self) -> str:
        """Sizes in the order that viewers give them: left-right, back-front, bottom-top."""
        if self.is_picture:
            return f"{self.shape[2]}×{self.shape[1]} pixels"
        shape = "×".join(map(str, self.shape[::-1]))
        return f"{shape} voxels of {'×'.join(f'{size:.3g}' for size in self.voxel_size[::-1])} mm"


def voxel_mm3(grid: Grid) -> float:
    first, second, third = grid.affine[:3, :3].T
    return float(abs(first @ np.cross(second, third)))  # `det` goes through logarithms, and gives 7.999… for 8.


@dataclass(frozen=True, eq=False)
class Volume:
    """One image. `data` `[z, y, x]` lies on `grid`; `file_grid` is the same lattice in the file's own axis order."""

    data: np.ndarray
    grid: Grid
    file_grid: Grid


@dataclass(frozen=True, eq=False)
class Region:
    """Chosen voxels: `mask` is cut to their bounding box, which starts at `corner`. They are listed in C order."""

    corner: tuple[int, ...]
    mask: np.ndarray

    @classmethod
    def of(cls, mask: np.ndarray, corner: tuple[int, ...] = (0, 0, 0)) -> Self:
        """The true voxels of `mask` `[z, y, x]`, whose first voxel lies at `corner`. There must be at least one."""
        plane = np.any(mask, axis=0)
        spans = [np.flatnonzero(line) for line in (np.any(mask, (1, 2)), np.any(plane, 1), np.any(plane, 0))]
        start = tuple(int(offset + span[0]) for offset, span in zip(corner, spans, strict=True))
        return cls(start, mask[tuple(slice(span[0], span[-1] + 1) for span in spans)])

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + side) for start, side in zip(self.corner, self.mask.shape, strict=True))

    def slabs(self, voxels: int) -> list["Region"]:
        """Cut into runs of whole axial slices, each with at most `voxels` chosen voxels unless it is one slice."""
        counts = np.count_nonzero(self.mask, axis=(1, 2))
        starts, held = [0], 0
        for z, count in enumerate(counts):
            if held and count and held + count > voxels:
                starts.append(z)
                held = 0
            held += count
        return [
            Region.of(self.mask[start:stop], (self.corner[0] + start, *self.corner[1:]))
            for start, stop in zip(starts, [*starts[1:], len(counts)], strict=True)
        ]

    def flat_indices(self, shape: tuple[int, ...]) -> np.ndarray:
        """Each voxel's index into a flattened volume of `shape`."""
        indices = [index + start for index, start in zip(np.nonzero(self.mask), self.corner, strict=True)]
        return np.ravel_multi_index(indices, shape)
