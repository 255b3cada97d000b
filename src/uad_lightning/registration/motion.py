"""Undoing the head's movement between the frames of a PET scan, whose blur would look like a loss of uptake."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from uad_lightning.core.geometry import Volume
from uad_lightning.io.frames import Window
from uad_lightning.io.images import read_frames
from uad_lightning.registration.sampling import Image
from uad_lightning.registration.uptake import correlate, sample_of

SMOOTH_MM, MARGIN_MM = 10.0, 12.0
BRIGHT = 0.4
"""The share of the highest uptake that marks the brain."""
STILL_MM = 1.0
"""A frame that moved less is left as it is, since resampling would blur it too."""
MIN_CORRELATION = 0.7
"""A frame that is less like the reference has too few counts to be placed."""


def read_realigned(path: Path, window: Window | None) -> Volume:
    """As `read_volume`, with zero for what is not finite, and each frame moved onto the one that weighs most."""
    weights, volumes = zip(*read_frames(path, window), strict=True)
    for volume in volumes:
        volume.data[~np.isfinite(volume.data)] = 0
    if len(volumes) == 1:
        return volumes[0]
    frames = [Image(volume.data, volume.grid) for volume in volumes]
    heaviest = np.flatnonzero(np.isclose(weights, max(weights)))
    reference = frames[heaviest[len(heaviest) // 2]]
    grid, smooth = reference.grid, reference.blurred(SMOOTH_MM)
    bright = smooth.data >= BRIGHT * np.percentile(smooth.data, 99.9)
    points = sample_of(
        Image(ndimage.maximum_filter(bright, np.ceil(2 * MARGIN_MM / grid.voxel_size).astype(int)), grid)
    )
    values = smooth.at(points, order=0)
    total, seen = np.zeros((2, *grid.shape), np.float32)
    for weight, frame in zip(weights, frames, strict=True):
        matrix = None if frame is reference else _movement(points, values, frame)
        covered = 1 if matrix is None else frame.covers(grid, [matrix])
        total += weight * covered * (frame.data if matrix is None else frame.sample(grid, [matrix], fill=None))
        seen += weight * covered
    return replace(volumes[0], data=total / seen)


def _movement(points: np.ndarray, values: np.ndarray, frame: Image) -> np.ndarray | None:
    """The rigid matrix to `frame` from the reference, which has `values` at `points`, if the head is seen to move."""
    matrix, correlation = correlate(points, values, frame.blurred(SMOOTH_MM), np.eye(4), rigid=True)
    if correlation < MIN_CORRELATION:
        return None
    return matrix if np.linalg.norm(apply_affine(matrix, points) - points, axis=1).mean() >= STILL_MM else None
