"""Aligning PET by its uptake, which outlines a brain more surely than any mask that is made from it."""

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from uad_lightning.registration.descent import descend
from uad_lightning.registration.quality import DETAIL_MM, band_pass
from uad_lightning.registration.sampling import Image

POINTS, MIN_POINTS = 12_000, 100
SMOOTH_MM = (10.0, 5.0)
AROUND_MM = (5.0, 12.0)
"""The shell around a brain that counts as background. Nearer, uptake spills over, where a target is cut to zero."""


def align_uptake(target: Image, mask: np.ndarray, head: Image, start: np.ndarray) -> np.ndarray:
    """The affine matrix near `start` from the brain `mask` of `target` to a whole `head`.

    It stays `start` if the head is dark where the target is bright, as with another tracer.
    """
    seen = mask & head.covers(target.grid, [start])
    sigmas = np.divide(DETAIL_MM, target.grid.voxel_size.mean())
    ours, theirs = (band_pass(data, seen, sigmas)[seen] for data in (target.data, head.resample(target.grid, [start])))
    if ours @ theirs <= 0:
        return start
    away = ndimage.distance_transform_edt(~mask, target.grid.voxel_size)
    points = sample_of(Image(mask | ((away > AROUND_MM[0]) & (away <= AROUND_MM[1])), target.grid))
    values = Image(target.data * mask, target.grid).at(points, order=0)
    for size in SMOOTH_MM:
        start = correlate(points, values, head.blurred(size), start)[0]
    return start


def sample_of(region: Image) -> np.ndarray:
    """The world positions `[n, 3]` of some of its voxels, and always the same ones."""
    return np.random.default_rng(0).permutation(region.points())[:POINTS]


def correlate(
    points: np.ndarray, values: np.ndarray, image: Image, start: np.ndarray, rigid: bool = False
) -> tuple[np.ndarray, float]:
    """The matrix near `start` under which `image` is most like `values` `[n]` at `points`, and their correlation.

    Points beyond the field of view, or in its noisy outermost slices, do not count. Hot and cold spots count less.
    """
    to_index = np.linalg.inv(image.grid.affine)
    indices = apply_affine(to_index @ start, points)
    seen = ((indices >= 0.5) & (indices <= np.subtract(image.grid.shape, 1.5))).all(axis=1)
    if np.count_nonzero(seen) < MIN_POINTS:
        return start, 0.0
    points, values = points[seen], _standard(values[seen])

    def found(matrix: np.ndarray) -> np.ndarray:
        there = apply_affine(to_index @ matrix, points).T
        return _standard(ndimage.map_coordinates(image.data, there, order=1, mode="nearest"))

    matrix = descend(lambda matrix: found(matrix) - values, start, points.mean(axis=0), rigid, "soft_l1")
    return matrix, float(np.mean(found(matrix) * values))


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(dtype=np.float64)) / (values.std(dtype=np.float64) or 1)
