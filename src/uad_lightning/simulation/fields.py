"""Smooth fields on rectangular lattices. A lattice is given by its `axes`: the z, y and x positions in mm."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from uad_lightning.core.geometry import Grid

Axes = Sequence[np.ndarray]

KNOT_BLUR = 0.7
"""The deviation of a random field's blur, as a share of its scale."""


def lattice(grid: Grid) -> Axes:
    return [size * np.arange(side) for size, side in zip(grid.voxel_size, grid.shape, strict=True)]


def blur(values: np.ndarray, sigma_mm: float, grid: Grid) -> np.ndarray:
    return ndimage.gaussian_filter(values, sigma_mm / grid.voxel_size, output=np.float32)


def resample(volume: np.ndarray, source: Axes, target: Axes, sigma: float) -> np.ndarray:
    """Means of `volume` `[z, y, x]` around the points of `target`, with Gaussian weights of deviation `sigma` mm."""
    weights = [_gaussian(new, old, sigma) for new, old in zip(target, source, strict=True)]
    return _along_axes([matrix / matrix.sum(axis=1, keepdims=True) for matrix in weights], volume)


def random_field(rng: np.random.Generator, axes: Axes, scale: float) -> np.ndarray:
    """A Gaussian field `[z, y, x]` of mean 0 and variance 1: white noise on knots `scale` mm apart, blurred."""
    knots = [np.arange(axis[0] - scale, axis[-1] + 2 * scale, scale) for axis in axes]
    weights = [_gaussian(axis, points, KNOT_BLUR * scale) for axis, points in zip(axes, knots, strict=True)]
    noise = rng.standard_normal([len(points) for points in knots], dtype=np.float32)
    return _along_axes([matrix / np.linalg.norm(matrix, axis=1, keepdims=True) for matrix in weights], noise)


def _gaussian(rows: np.ndarray, columns: np.ndarray, sigma: float) -> np.ndarray:
    """`[rows, columns]` weights. The tails are cut, since subnormal numbers make products many times slower."""
    distance = np.abs(rows[:, None] - columns) / sigma
    return np.where(distance < 5, np.exp(-0.5 * distance**2), 0).astype(np.float32)


def _along_axes(matrices: Sequence[np.ndarray], volume: np.ndarray) -> np.ndarray:
    """Multiply each axis of `volume` by its matrix `[new, old]`, slice by slice, giving float32."""
    z, y, x = matrices
    return y @ (z @ volume.astype(np.float32, copy=False).swapaxes(0, 1)).swapaxes(0, 1) @ x.T
