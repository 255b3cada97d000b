"""Aligning a brain by the anatomy inside it, for when its outline misleads.

Mutual information lays one outline on the other, and so stretches a brain to fill a cavity or a short field of view.
Here only band-passed images are compared, and only where both are brain, so what is absent pulls on nothing.
"""

from itertools import product

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from uad_lightning.registration.descent import descend
from uad_lightning.registration.quality import band_pass
from uad_lightning.registration.sampling import Image

BANDS_MM = ((5.0, 16.0), (2.5, 10.0))
"""The two Gaussian deviations of each level, from coarse to fine."""
POINTS, SEARCH_POINTS = 12_000, 1000
TILTS, SHIFTS = range(-30, 31, 15), range(-32, 33, 8)


class Interior:
    """Two images that are zero outside their brains, each on cubic voxels."""

    def __init__(self, fixed: Image, moving: Image) -> None:
        self._levels = [(_detail(fixed, band), _detail(moving, band)) for band in BANDS_MM]
        self._fixed, self._moving = (Image(_core(image), image.grid) for image in (fixed, moving))
        self._points = np.random.default_rng(0).permutation(self._fixed.points())

    def refine(self, matrix: np.ndarray) -> np.ndarray:
        """The affine matrix from fixed to moving, near `matrix`, at which the two correlate best."""
        for fixed, moving in self._levels:
            points = self._points[self._moving.at(apply_affine(matrix, self._points), order=0)][:POINTS]
            if len(points) >= SEARCH_POINTS / 4:
                matrix = _fit(fixed.at(points), moving, points, matrix)
        return matrix

    def search(self) -> np.ndarray:
        """A start that trusts the header's axes and the brain's length, but neither its centre nor its volume."""
        (fixed, moving), points, theirs = self._levels[0], self._points[:SEARCH_POINTS], self._moving.points()
        scale = np.ptp(theirs, axis=0).max() / np.ptp(self._points, axis=0).max()
        origin, centre, values = self._points.mean(axis=0), theirs.mean(axis=0), fixed.at(points)
        turns = scale * Rotation.from_euler("x", np.array(TILTS)[:, None], degrees=True).as_matrix()
        starts = [
            from_matvec(turn, centre + shift - turn @ origin) for turn in turns for shift in product(SHIFTS, repeat=3)
        ]
        return max(starts, key=lambda start: values @ moving.at(apply_affine(start, points)))


def _fit(values: np.ndarray, moving: Image, points: np.ndarray, start: np.ndarray) -> np.ndarray:
    values = _unit(values)
    return descend(lambda matrix: _unit(moving.at(apply_affine(matrix, points))) - values, start, points.mean(axis=0))


def _core(image: Image) -> np.ndarray:
    """The brain without its outermost voxels, which are partly background."""
    return ndimage.binary_erosion(image.data != 0)


def _detail(image: Image, band_mm: tuple[float, float]) -> Image:
    """It fades out at the brain's edge, and is compressed so that ventricles and lesions do not outweigh the rest."""
    brain = _core(image)
    detail = band_pass(image.data, brain, np.divide(band_mm, image.grid.voxel_size.mean()))
    fade = ndimage.gaussian_filter(brain.astype(np.float32), 1)
    return Image(np.tanh(detail / (2 * detail[brain].std() or 1)) * fade, image.grid)


def _unit(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64) / (values.std() or 1)
