"""Operations on boolean `[z, y, x]` arrays. The edge of the array wears nothing away, so one slice works too."""

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull

_THICKNESS = 1e-3


def close(mask: np.ndarray, steps: int) -> np.ndarray:
    """`steps` dilations, then as many erosions, with a cross."""
    inner = (slice(steps, -steps),) * mask.ndim
    return ndimage.binary_closing(np.pad(mask, steps, mode="edge"), iterations=steps)[inner]


def erode(mask: np.ndarray) -> np.ndarray:
    return ndimage.binary_erosion(mask, border_value=1)


def convex_hull(mask: np.ndarray) -> np.ndarray:
    """The voxels whose centres lie in the convex hull of those of `mask`, which must not be empty."""
    z, y = np.nonzero(mask.any(axis=2))
    rows, x = mask[z, y], np.arange(mask.shape[2])
    ends = np.concatenate([np.column_stack([z, y, end]) for end in (rows.argmax(1), x[-1] - rows[:, ::-1].argmax(1))])
    # A little thickness gives flat sets a hull, and keeps rounding from dropping the voxels on its faces.
    points = np.concatenate([ends + step for step in _THICKNESS * np.vstack([np.eye(3), -np.eye(3)])])
    along_z, along_y, along_x, offset = np.unique(ConvexHull(points).equations, axis=0).T
    along_x = np.where(np.abs(along_x) < 1e-12, 1e-12, along_x)
    hull = np.zeros(mask.shape, bool)
    for plane in range(z.min(), z.max() + 1):
        crossings = -(along_z * plane + along_y * np.arange(mask.shape[1])[:, None] + offset) / along_x
        low, high = crossings[:, along_x < 0].max(1, keepdims=True), crossings[:, along_x > 0].min(1, keepdims=True)
        hull[plane] = (low <= x) & (x <= high)
    return hull
