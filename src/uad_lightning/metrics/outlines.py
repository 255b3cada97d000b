"""How far an outline is from the true one, by MONAI's metrics."""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from uad_lightning.core.geometry import Region

OUTLINE_METRICS = ("hd95_mm", "volume_error")


def outline_errors(found: np.ndarray, lesion: np.ndarray, voxel_mm: Sequence[float]) -> dict[str, float]:
    """The `OUTLINE_METRICS` of two boolean masks `[z, y, x]`. Both are NaN without a lesion.

    `hd95_mm` is the 95th percentile of the distances from one surface to the other, in the worse direction. It is NaN
    if nothing was found. `volume_error` is the absolute difference in volume, as a share of the lesion's.
    One slice is a 2D picture, whose surfaces are its outlines.

    Example:
        >>> import numpy as np
        >>> found, lesion = np.array([[[0, 1, 0, 0]]], bool), np.array([[[0, 0, 0, 1]]], bool)
        >>> outline_errors(found, lesion, voxel_mm=(1, 1, 2))
        {'hd95_mm': 4.0, 'volume_error': 0.0}
    """
    if not lesion.any():
        return dict.fromkeys(OUTLINE_METRICS, math.nan)
    if not found.any():
        return {"hd95_mm": math.nan, "volume_error": 1.0}
    # `uad compare` imports this package, and should not wait for torch.
    import torch
    from monai.metrics import compute_absolute_volume_difference, compute_hausdorff_distance

    box, flat = Region.of(found | lesion).box, int(len(lesion) == 1)
    ours, true = (torch.from_numpy(mask[box].copy())[None] for mask in (found, lesion))
    ours, true = (mask if flat else mask[None] for mask in (ours, true))
    # MONAI's own call uses that argument. The filter stays, as putting the old ones back is not safe among threads.
    warnings.filterwarnings("ignore", ".*always_return_as_numpy")
    distance = compute_hausdorff_distance(
        ours, true, include_background=True, percentile=95, spacing=list(map(float, voxel_mm[flat:]))
    )
    difference = compute_absolute_volume_difference(ours, true)
    return {"hd95_mm": float(distance), "volume_error": float(difference) / int(true.sum())}
