"""How closely a scan follows the mean of the controls, measured so that disease and scanners hardly matter.

Both are shrunk to voxels of about 4 mm and correlated within cubes of about 24 mm. Gain, offset and a bias field
drop out within a cube, and a lesion spoils only the cubes that it touches. A wrong pose or contrast spoils them all.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from uad_lightning.core.geometry import Grid

COARSE_MM = 4.0
CUBE_MM = 24.0
MIN_CUBE_SIDE = 4
MIN_CUBE_VOXELS = 12
MIN_CUBES = 4
CUBE_PERCENTILE = 60


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """Block means of the brain's voxels, `image` `[channels, z, y, x]`, and each block's share of `brain`."""

    image: np.ndarray
    brain: np.ndarray
    voxel_size: np.ndarray

    @classmethod
    def of(cls, image: np.ndarray, mask: np.ndarray, grid: Grid) -> Self:
        """`image` must be zero outside `mask`."""
        factors = np.clip(np.rint(COARSE_MM / grid.voxel_size), 1, grid.shape).astype(int).tolist()
        counts = _block_sums(mask.view(np.uint8), factors)
        means = np.stack([_block_sums(channel, factors) for channel in image]) / np.maximum(counts, 1)
        return cls(means, counts / math.prod(factors), grid.voxel_size * factors)


def likeness(scan: Thumbnail, mean: Thumbnail) -> np.ndarray:
    """Two correlations `[channels, 2]`, each 0 if there is too little to measure.

    The first covers the whole brain, and tells whether the anatomy is in place. The second leaves out the darkest
    third of the mean, since fluid is dark on T1, FLAIR and PET alike: it follows the contrast among the tissues.
    """
    sides = np.maximum(np.rint(CUBE_MM / mean.voxel_size), MIN_CUBE_SIDE).astype(int)
    counts = -(-np.array(mean.brain.shape) // sides)
    z, y, x = np.ix_(*(np.arange(length) // side for length, side in zip(mean.brain.shape, sides, strict=True)))
    shared = np.flatnonzero((scan.brain > 0.5) & (mean.brain > 0.5))
    cubes = ((z * counts[1] + y) * counts[2] + x).ravel()[shared]
    result = np.zeros((len(mean.image), 2))
    for channel in range(len(result) if len(shared) else 0):
        found, usual = (each.image[channel].ravel()[shared].astype(np.float64) for each in (scan, mean))
        bright = np.flatnonzero(usual > np.quantile(usual, 1 / 3))
        result[channel] = _correlation(found, usual, cubes), _correlation(found[bright], usual[bright], cubes[bright])
    return result


def _correlation(found: np.ndarray, usual: np.ndarray, cubes: np.ndarray) -> float:
    """A percentile of the correlations within the well-filled cubes. All three arguments are `[n]`."""
    sizes = np.bincount(cubes)
    filled = sizes >= max(MIN_CUBE_VOXELS, sizes.max(initial=0) / 4)
    if np.count_nonzero(filled) < MIN_CUBES:
        return 0.0
    a, b = (values - (np.bincount(cubes, values) / np.maximum(sizes, 1))[cubes] for values in (found, usual))
    ab, aa, bb = (np.bincount(cubes, product)[filled] for product in (a * b, a * a, b * b))
    return float(np.percentile(ab / np.maximum(np.sqrt(aa * bb), np.finfo(float).tiny), CUBE_PERCENTILE))


def _block_sums(volume: np.ndarray, factors: list[int]) -> np.ndarray:
    """Adding strided planes is several times quicker than reducing a reshaped array. Leftover planes are dropped."""
    for axis, factor in enumerate(factors):
        planes = np.moveaxis(volume, axis, 0)
        stop = len(planes) // factor * factor
        total = planes[:stop:factor].astype(np.float32)
        for start in range(1, factor):
            total += planes[start:stop:factor]
        volume = np.moveaxis(total, 0, axis)
    return volume
