"""The picture of volumes and their reconstructions that training draws."""

import numpy as np
from PIL import Image

MIN_TILE_SIDE = 160
ERROR_GAIN = 4


def volume_sheet(volumes: np.ndarray, rebuilt: np.ndarray) -> Image.Image:
    """The middle axial, coronal and sagittal slices of `[n, channels, z, y, x]`, side by side.

    Each channel has three rows: the inputs, the reconstructions, and four times their absolute difference. Slices are
    as radiologists view them, with a square for each voxel, and white is the brightest input voxel of the channel.
    """
    white = np.maximum(volumes.max(axis=(0, 2, 3, 4), keepdims=True), np.finfo(np.float32).tiny)
    side, tiles = max(volumes.shape[2:]), []
    for axis in (2, 3, 4):
        shown, made = ((each / white).take(volumes.shape[axis] // 2, axis) for each in (volumes, rebuilt))
        rows = np.stack([shown, made, ERROR_GAIN * np.abs(shown - made)], axis=2)[..., ::-1, ::-1]
        margins = [((side - size) // 2, (side - size + 1) // 2) for size in rows.shape[3:]]
        tiles.append(np.pad(rows, [(0, 0)] * 3 + margins))
    sheet = np.concatenate(tiles, axis=-1).transpose(1, 2, 3, 0, 4).reshape(-1, 3 * side * len(volumes))
    zoom = -(-MIN_TILE_SIDE // side)
    return Image.fromarray((sheet.clip(0, 1) * 255).astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1))
