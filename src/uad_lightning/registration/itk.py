"""Arrays to SimpleITK's images and back. Its filters release the GIL, so several scans can share a process."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

TIE_BREAK = 1e-7
"""ITK's rounding errors would otherwise decide which of two voxels is the nearer."""


@cache
def library() -> Any:
    """SimpleITK on one thread. With more, its sums come in any order, and results differ each time."""
    sitk = import_module("SimpleITK")
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    return sitk


def to_image(data: np.ndarray, voxel_size: np.ndarray) -> Any:
    """An image with no origin or direction, whose coordinates are millimetres along the axes of `data`."""
    image = library().GetImageFromArray(data.T.astype(np.uint8 if data.dtype == bool else np.float32, order="C"))
    image.SetSpacing(voxel_size.tolist())
    return image


def to_array(image: Any) -> np.ndarray:
    return np.array(library().GetArrayViewFromImage(image).T, order="C")


def affine_transform(
    data: np.ndarray, matrix: np.ndarray, shape: tuple[int, ...], order: int, fill: float | None
) -> np.ndarray:
    """As scipy's function, in a third of its time. Beyond `data` lies `fill`, or with `None` its nearest voxel."""
    sitk, offset = library(), matrix[:3, 3] + (0 if order else TIE_BREAK)
    if fill is not None:
        data, offset = np.pad(data, 1, constant_values=fill), offset + 1
    moved = sitk.Resample(
        sitk.GetImageFromArray(data.view(np.uint8) if data.dtype == bool else data),
        [int(side) for side in shape[::-1]],
        sitk.AffineTransform(matrix[2::-1, 2::-1].ravel().tolist(), offset[::-1].tolist()),
        sitk.sitkLinear if order else sitk.sitkNearestNeighbor,
        defaultPixelValue=float(fill or 0),
        useNearestNeighborExtrapolator=fill is None,
    )
    return np.asarray(sitk.GetArrayFromImage(moved).view(data.dtype))
