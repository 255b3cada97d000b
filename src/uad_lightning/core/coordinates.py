"""Coordinate channels, which tell a patch model where it is looking (Liu et al. 2018; Pinon 2024, V.2.2)."""

import numpy as np

AXES = 3


class ShapeWithCoordinates(tuple[int, ...]):
    """The shape of a sample whose last three channels are `coordinate_channels`, and not the image's."""

    __slots__ = ()


def coordinate_channels(corners: np.ndarray, box: tuple[int, ...], grid: tuple[int, ...]) -> np.ndarray:
    """The z, y and x of each voxel in boxes of shape `box` that start at `corners` `[..., 3]`, as `[..., 3, *box]`.

    Each is the voxel's index over the largest in `grid`. Beyond the grid it stays 0 or 1, and a lone slice has z = 0.
    """
    channels = np.empty((*corners.shape[:-1], AXES, *box), np.float32)
    for axis, (side, whole) in enumerate(zip(box, grid, strict=True)):
        steps = np.arange(side).reshape([side if other == axis else 1 for other in range(AXES)])
        channels[..., axis, :, :, :] = (corners[..., axis, None, None, None] + steps).clip(0, whole - 1) / max(
            whole - 1, 1
        )
    return channels
