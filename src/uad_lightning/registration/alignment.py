"""Registering a brain to a target, and a channel to the anchor, from wherever the scanner put them."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from uad_lightning.registration import engine
from uad_lightning.registration.quality import correlation_ratio
from uad_lightning.registration.sampling import Image, Warp, grid_around

FINEST_MM = 2.0
"""Transforms are estimated on voxels no smaller than this, whatever grid they are then applied to."""
MARGIN_MM, RIM_MM = 16.0, 6.0
SEARCH_MM, SEARCH_POINTS = 10.0, 1500
TILTS, TURNS = range(-60, 61, 15), range(-45, 46, 15)
"""Degrees about the left-right axis, and about the other two, that a head is likely to lie from its header's axes."""
OTHER_POSES = 1500
SAME_START_MM = 10.0
SHIFTS = range(-48, 49, 12)
"""Millimetres tried around the centre of a channel, as a neck pulls that away from the brain's."""


@dataclass(frozen=True, eq=False)
class Fixed:
    """What others are registered to, on cubic voxels around its brain. `reach` adds a rim to `brain`."""

    image: Image
    brain: np.ndarray
    reach: np.ndarray

    @classmethod
    def of(cls, image: Image, mask: np.ndarray) -> Self:
        size = max(FINEST_MM, float(image.grid.voxel_size.min()))
        grid = grid_around(Image(mask, image.grid), size, MARGIN_MM)
        brain = Image(mask, image.grid).resample_mask(grid)
        reach = ndimage.binary_dilation(brain, iterations=max(1, round(RIM_MM / size)))
        return cls(Image(_tamed(image.resample(grid), brain), grid), brain, reach)

    @property
    def centre(self) -> np.ndarray:
        return _centre(Image(self.brain, self.image.grid))

    def view(self, moving: Image, matrix: np.ndarray) -> np.ndarray:
        """`moving`, which is already blurred to this grid, as `matrix` places it."""
        return _tamed(moving.sample(self.image.grid, [matrix]), self.brain)

    def similarity(self, moving: Image, matrix: np.ndarray) -> float:
        return correlation_ratio(self.image.data[self.reach], self.view(moving, matrix)[self.reach])


def align_brain(fixed: Fixed, image: Image, mask: np.ndarray, nonlinear: bool) -> tuple[np.ndarray, tuple[Warp, ...]]:
    """The affine matrix from the target to the brain `mask` of `image`, and the warps that come before it."""
    grid, brain = fixed.image.grid, Image(mask, image.grid)
    moving = Image(image.data * mask, image.grid).blurred(grid.voxel_size.min())
    scale = (brain.millilitres() / Image(fixed.brain, grid).millilitres()) ** (1 / 3)
    origin, centre = fixed.centre, _centre(brain)
    likely, others = (
        [from_matvec(scale * turn, centre - scale * turn @ origin) for turn in turns]
        for turns in (_likely_turns(), Rotation.random(OTHER_POSES, random_state=0).as_matrix())
    )
    starts = _best_starts(fixed, moving, likely, others)
    # Both are stripped, and the background counts: inside a tight mask, shrinking the brain raises the information.
    everywhere = np.ones(grid.shape, bool)
    results = [start @ engine.linear(fixed.image, fixed.view(moving, start), everywhere, "Affine") for start in starts]
    matrix = max(results, key=lambda result: fixed.similarity(moving, result))
    return matrix, engine.nonlinear(fixed.image, fixed.view(moving, matrix), everywhere) if nonlinear else ()


def align_channel(fixed: Fixed, image: Image) -> np.ndarray:
    """The rigid matrix from `fixed` to another image of the same head, with or without its skull."""
    moving = image.blurred(fixed.image.grid.voxel_size.min())
    origin, centre = fixed.centre, _centre(Image(moving.data > moving.data.mean(), moving.grid))
    moved = [from_matvec(np.eye(3), centre - origin + shift) for shift in product(SHIFTS, repeat=3)]
    results = []
    for start in _best_starts(fixed, moving, [np.eye(4)], moved):
        if not np.array_equal(start, np.eye(4)):
            turned = [start @ from_matvec(turn, origin - turn @ origin) for turn in _likely_turns()]
            start = _best_starts(fixed, moving, turned, [])[0]
        results.append(start @ engine.linear(fixed.image, fixed.view(moving, start), fixed.reach, "Rigid"))
    return max(results, key=lambda result: fixed.similarity(moving, result))


def _best_starts(fixed: Fixed, moving: Image, likely: list[np.ndarray], others: list[np.ndarray]) -> list[np.ndarray]:
    """The best of the `likely` matrices, and of the `others` if that is better, judged on a few blurred voxels.

    A likely start that hardly overlaps is left out, as ANTs could not begin from it.
    """
    chosen = np.random.default_rng(0).permutation(np.count_nonzero(fixed.reach))[:SEARCH_POINTS]
    points = Image(fixed.reach, fixed.image.grid).points()[chosen]
    values = fixed.image.blurred(SEARCH_MM).data[fixed.reach][chosen]
    coarse, to_index = moving.blurred(SEARCH_MM).data, np.linalg.inv(moving.grid.affine)

    def seen(matrix: np.ndarray) -> np.ndarray:
        return ndimage.map_coordinates(coarse, apply_affine(to_index @ matrix, points).T, order=1)

    def score(matrix: np.ndarray) -> float:
        return correlation_ratio(values, seen(matrix))

    first = max(likely, key=score)
    best = max([first, *others], key=score)
    if np.linalg.norm(apply_affine(best, points) - apply_affine(first, points), axis=1).mean() < SAME_START_MM:
        return [first]
    return [first, best] if np.mean(seen(first) != 0) > 0.5 else [best]


def _likely_turns() -> np.ndarray:
    return Rotation.from_euler("xyz", list(product(TILTS, TURNS, TURNS)), degrees=True).as_matrix()


def _centre(mask: Image) -> np.ndarray:
    return apply_affine(mask.grid.affine, ndimage.center_of_mass(mask.data))


def _tamed(data: np.ndarray, brain: np.ndarray) -> np.ndarray:
    """Scaled to [0, 1] with outliers clipped, as they would squeeze the tissues into a few bins of a histogram."""
    low, high = np.percentile(data[brain], (0.5, 99.5)) if brain.any() else (0, 0)
    low = min(low, 0)
    return (data.clip(low, high) - low) / (high - low) if high > low else data
