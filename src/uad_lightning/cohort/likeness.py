"""How closely a scan follows the mean of the controls, measured so that disease and scanners hardly matter.

Both are shrunk to voxels of about 4 mm. Anatomy and pose are judged by correlations within cubes of about 24 mm. Gain,
offset and a bias field drop out within a cube, and a lesion spoils only the cubes that it touches.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation
from scipy.stats import spearmanr

from uad_lightning.core.geometry import Grid

COARSE_MM, CUBE_MM = 4.0, 24.0
MIN_CUBE_SIDE, MIN_CUBE_VOXELS, MIN_CUBES = 4, 12, 4
CUBE_PERCENTILE = 80
"""A scan is judged by its better cubes, which even a stroke of a third of the brain spares."""
SHADING_MM, RIM_MM, MIN_CORE_VOXELS = 10.0, 12.0, 200
FLUID_RIM_MM, FLUID_PERCENTILE = 8.0, 90
FENCE = 4.0
"""Places this many quartile deviations above the median are left out: a bright lesion would pass for shading."""
NEIGHBOURS = ndimage.generate_binary_structure(3, 1)
BLUR_VOXELS = 0.55
SHIFT_MM, TURN_DEGREES, SCALES = 10, 15, (0.87, 1.15)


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


class Likeness:
    """The thumbnail of a mean, ready to be compared with those of scans on its grid."""

    def __init__(self, mean: Thumbnail) -> None:
        self._mean = mean
        voxels = np.argwhere(mean.brain > 0.5)
        sides = np.maximum(np.rint(CUBE_MM / mean.voxel_size), MIN_CUBE_SIDE).astype(int)
        cubes = np.ravel_multi_index((voxels // sides).T, mean.brain.shape)
        order = np.argsort(cubes, kind="stable")
        self._voxels, self._cubes = voxels[order], cubes[order]
        self._flat = np.flatnonzero(mean.brain > 0.5)[order]
        depth = ndimage.distance_transform_edt(mean.brain > 0.5, mean.voxel_size)
        self._core, self._inner = depth > RIM_MM, depth > FLUID_RIM_MM

    def anatomy(self, scan: Thumbnail, channel: int) -> float:
        """The correlation in the better cubes, or 0 if there is too little to measure."""
        cubes = _Cubes(self._cubes)
        if np.count_nonzero(cubes.filled) < MIN_CUBES:
            return 0.0
        found, usual = (cubes.standardise(self._brain(each, channel)) for each in (scan, self._mean))
        return float(np.percentile(cubes.sums(found * usual)[cubes.filled], CUBE_PERCENTILE))

    def contrast(self, scan: Thumbnail, channel: int) -> float:
        """How far the same tissue is the brightest in both, from −1 to 1, or NaN if there is too little to measure.

        Fluid is dark on T1, FLAIR and PET alike, so the images themselves correlate across modalities. A maximum filter
        wipes out the sulci, and leaves white matter on top in a T1, the cortex in FLAIR and PET, and fluid in a T2.
        Ranks are correlated, so that weak contrast counts as much as strong, and a lesion only by its volume.
        The rim is left out, where stripping and coils make the largest differences.
        """
        size, brain = self._mean.voxel_size, self._mean.brain > 0.5
        seen = ndimage.binary_erosion(brain & (scan.image[channel] != 0), border_value=1)
        if np.count_nonzero(self._core & seen) < MIN_CORE_VOXELS:
            return math.nan
        peaks = [ndimage.maximum_filter(each.image[channel], footprint=NEIGHBOURS) for each in (scan, self._mean)]
        quartile, median = np.percentile(peaks[0][self._core & seen], (25, 50))
        tissue = brain & (scan.image[channel] != 0) & (peaks[0] <= median + FENCE * (median - quartile))
        core = self._core & seen & tissue
        weight = ndimage.gaussian_filter(tissue.astype(np.float32), SHADING_MM / size)[core]
        found, usual = (
            one[core] - ndimage.gaussian_filter(one * tissue, SHADING_MM / size)[core] / weight for one in peaks
        )
        return float(spearmanr(found, usual).statistic) if np.ptp(found) and np.ptp(usual) else 0.0

    def shared_fluid(self, scan: Thumbnail, channels: tuple[int, int]) -> float:
        """How two `channels` of `scan` correlate in the cubes where they do so best, or NaN if there are too few.

        If fluid is dark in both, those are the cubes that hold fluid, and some are left whatever the lesion. A T2
        follows a T1 nowhere but in the rim, where both fade out, so the rim is left out.
        """
        seen = ndimage.binary_erosion((self._mean.brain > 0.5) & scan.image[list(channels)].all(0), border_value=1)
        kept = (self._inner & seen).ravel()[self._flat]
        cubes = _Cubes(self._cubes[kept])
        if np.count_nonzero(cubes.filled) < MIN_CUBES:
            return math.nan
        first, second = (cubes.standardise(self._brain(scan, channel)[kept]) for channel in channels)
        return float(np.percentile(cubes.sums(first * second)[cubes.filled], FLUID_PERCENTILE))

    def best_move(self, scan: Thumbnail, channel: int) -> tuple[str, float]:
        """The move of the mean that fits `scan` best, and what it adds to the correlation in the median cube.

        That gain is negative for a registered scan, and a mass that displaces a part of the brain leaves it so.
        Moving blurs the mean, which alone helps a noisy one, so a move must also beat the mean blurred in place.
        """
        names, moved = self._moved
        cubes = _Cubes(self._cubes)
        fits = cubes.sums(moved[channel] * cubes.standardise(self._brain(scan, channel)))[:, cubes.filled]
        gains = np.median(fits[2:] - fits[:2, None], axis=2).min(axis=0)
        return names[gains.argmax()], float(gains.max())

    @cached_property
    def _moved(self) -> tuple[list[str], np.ndarray]:
        """The moves' names, and the standardised mean `[channels, 2 + moves, n]`: as it is, blurred, and moved."""
        mean, cubes = self._mean, _Cubes(self._cubes)
        points = self._voxels * mean.voxel_size
        moves = list(_moves(points, (np.array(mean.brain.shape) - 1) * mean.voxel_size / 2))

        def versions(image: np.ndarray) -> Iterator[np.ndarray]:
            yield image.ravel()[self._flat]
            blurred, weight = (
                ndimage.gaussian_filter(each, BLUR_VOXELS).ravel()[self._flat]
                for each in (image * mean.brain, mean.brain)
            )
            yield blurred / weight
            for _, moved in moves:
                yield ndimage.map_coordinates(image, (moved / mean.voxel_size).T, order=1, mode="nearest")

        values = [[cubes.standardise(version) for version in versions(image)] for image in mean.image]
        return [name for name, _ in moves], np.array(values)

    def _brain(self, thumbnail: Thumbnail, channel: int) -> np.ndarray:
        return thumbnail.image[channel].ravel()[self._flat]


class _Cubes:
    """Sums over the cubes of `[..., n]` voxels, given each one's cube `[n]` in ascending order."""

    def __init__(self, cubes: np.ndarray) -> None:
        self._starts = np.flatnonzero(np.diff(cubes, prepend=-1))
        self._sizes = np.diff(self._starts, append=len(cubes))
        self.filled = self._sizes >= max(MIN_CUBE_VOXELS, self._sizes.max(initial=0) / 4)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts, axis=-1)

    def standardise(self, values: np.ndarray) -> np.ndarray:
        """`values` `[n]` with a sum of 0 and a norm of 1 in each cube, so that `sums` of products are correlations."""
        values = values.astype(np.float64)
        values -= np.repeat(self.sums(values) / self._sizes, self._sizes)
        norms = np.sqrt(self.sums(values**2))
        return (values / np.repeat(np.where(norms > 0, norms, 1), self._sizes)).astype(np.float32)


def _moves(points: np.ndarray, grid_centre: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each wrong pose, and the places `[n, 3]` to which it takes `points`, in millimetres along z, y and x."""
    centre = points.mean(axis=0)
    for direction in (*np.eye(3), *-np.eye(3), *np.array(list(product((-1, 1), repeat=3))) / math.sqrt(3)):
        turn = Rotation.from_rotvec(TURN_DEGREES * direction, degrees=True)
        yield f"shifted by {SHIFT_MM} mm", points + SHIFT_MM * direction
        yield f"rotated by {TURN_DEGREES}°", turn.apply(points - centre) + centre
    for scale in SCALES:
        yield f"scaled by {scale}", (points - centre) / scale + centre
    for pivot in (centre, grid_centre):
        yield "turned upside down", (points - pivot) * [-1, 1, 1] + pivot
        yield "flipped front to back", (points - pivot) * [1, -1, 1] + pivot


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
