"""Registering a brain to a target, and a channel to the anchor, from wherever the scanner put them."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from uad_lightning.core.geometry import Region
from uad_lightning.registration import engine
from uad_lightning.registration.interior import Interior
from uad_lightning.registration.quality import POOR_SIMILARITY, correlation_ratio, similarity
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
ABSENT_MM, EXTRA_MM = 7.0, 12.0
"""Outlines disagree if a ball of this radius fits where only the target has brain, or where only the scan has."""
CUT_MM2 = 1500
"""A brain whose outermost slice has a larger area was cut by the field of view."""
MIN_GAIN = 0.1
"""What aligning the interior must add to the similarity. It adds a little to any scan, as that is what it optimises."""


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
    tissue = Image(mask & (image.data != 0), image.grid)
    if _is_cut(tissue) or _outlines_disagree(fixed, tissue, matrix):
        matrix = _align_interior(fixed, moving, tissue, matrix)
    if not nonlinear:
        return matrix, ()
    # Cost-function masking (Brett et al. 2001): otherwise the warp would pull the brain over a cavity.
    absent = _balls(fixed.brain & ~tissue.resample_mask(grid, [matrix]), ABSENT_MM, grid.voxel_size)
    if absent.any():
        everywhere = ndimage.distance_transform_edt(~absent, grid.voxel_size) > ABSENT_MM + RIM_MM
    return matrix, engine.nonlinear(fixed.image, fixed.view(moving, matrix), everywhere)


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


def _is_cut(tissue: Image) -> bool:
    brain, size = Region.of(tissue.data).mask, tissue.grid.voxel_size
    ends = [np.count_nonzero(brain.take(end, axis)) * size.prod() / size[axis] for axis in range(3) for end in (0, -1)]
    return bool(max(ends) > CUT_MM2)


def _outlines_disagree(fixed: Fixed, tissue: Image, matrix: np.ndarray) -> bool:
    """Whether the scan has lost a part of its brain, or kept much that is not brain."""
    moved, size = tissue.resample_mask(fixed.image.grid, [matrix]), fixed.image.grid.voxel_size
    return bool(
        _balls(fixed.brain & ~moved, ABSENT_MM, size).any() or _balls(moved & ~fixed.brain, EXTRA_MM, size).any()
    )


def _balls(region: np.ndarray, radius_mm: float, voxel_size: np.ndarray) -> np.ndarray:
    """The centres of the balls that fit in `region`."""
    # Most regions are too thin even for the cube inside a ball, which is much quicker to try.
    cubes = ndimage.minimum_filter(region, 2 * (radius_mm / np.sqrt(3) // voxel_size).astype(int) + 1)
    return ndimage.distance_transform_edt(region, voxel_size) > radius_mm if cubes.any() else cubes


def _align_interior(fixed: Fixed, moving: Image, tissue: Image, matrix: np.ndarray) -> np.ndarray:
    """A matrix under which the anatomy agrees clearly better and the outline proves misleading, or else `matrix`."""
    grid, size = fixed.image.grid, float(fixed.image.grid.voxel_size.min())
    own = grid_around(tissue, size, MARGIN_MM)
    interior = Interior(
        Image(fixed.image.data * fixed.brain, grid), Image(moving.sample(own) * tissue.resample_mask(own), own)
    )

    def agreement(matrix: np.ndarray) -> float:
        shared = fixed.brain & tissue.resample_mask(grid, [matrix])
        return similarity(fixed.image.data, moving.sample(grid, [matrix]), shared, size)

    def is_better(refined: np.ndarray) -> bool:
        needed = max(before + MIN_GAIN, POOR_SIMILARITY)
        return agreement(refined) >= needed and _outlines_disagree(fixed, tissue, refined)

    before = agreement(matrix)
    if is_better(refined := interior.refine(matrix)):
        return refined
    if before < POOR_SIMILARITY and is_better(refined := interior.refine(interior.search())):
        return refined
    return matrix


def _best_starts(fixed: Fixed, moving: Image, likely: list[np.ndarray], others: list[np.ndarray]) -> list[np.ndarray]:
    """The best of the `likely` matrices, and of the `others` if that is better, judged on a few blurred voxels.

    A likely start that hardly overlaps is left out, as ITK could not begin from it.
    """
    chosen = np.random.default_rng(0).permutation(np.count_nonzero(fixed.reach))[:SEARCH_POINTS]
    points = Image(fixed.reach, fixed.image.grid).points()[chosen]
    values = fixed.image.blurred(SEARCH_MM).data[fixed.reach][chosen]
    # It then fits in the processor's cache, from which thousands of poses are sampled.
    coarse = moving.thinned(fixed.image.grid.voxel_size.min()).blurred(SEARCH_MM).thinned(SEARCH_MM / 2)

    def seen(matrix: np.ndarray) -> np.ndarray:
        return coarse.at(apply_affine(matrix, points))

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
    box = mask.box()
    return apply_affine(mask.grid.affine, np.add(ndimage.center_of_mass(mask.data[box]), [side.start for side in box]))


def _tamed(data: np.ndarray, brain: np.ndarray) -> np.ndarray:
    """Scaled to [0, 1] with outliers clipped, as they would squeeze the tissues into a few bins of a histogram."""
    low, high = np.percentile(data[brain], (0.5, 99.5)) if brain.any() else (0, 0)
    low = min(low, 0)
    return (data.clip(low, high) - low) / (high - low) if high > low else data
