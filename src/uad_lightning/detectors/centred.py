"""A model's own score, relative to what it gives healthy people at the same place."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from scipy import ndimage

from uad_lightning.core.geometry import Grid, Region
from uad_lightning.core.protocols import VoxelScorer
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Share, Weight
from uad_lightning.detectors.base import Arrays, ScanView
from uad_lightning.detectors.own import ModelScore


class CentredScore(ModelScore):
    """The model's score minus its mean at that voxel in the `val` controls.

    The model never trained on them, so they show where it doubts healthy people: at the cortex, say, where
    registration is poor. When they help to set the threshold, each is centred on the others.

    Args:
        smoothing_mm: The σ of a Gaussian over that mean.
        above_quantile: Subtract only what the mean has above this quantile of itself. Scores then keep their scale,
            so that log-odds stay log-odds. With none, the whole mean is subtracted.

    Example:
        >>> import torch
        >>> class Brightness:
        ...     def score(self, image, region):
        ...         return torch.tensor(image[0][region.box][region.mask])
        >>> scan, control = [[[[1, 3]]]], [[[[1, 2]]]]
        >>> CentredScore(smoothing_mm=0).map_of(scan, [control, control], Brightness())
        array([[[0., 1.]]], dtype=float32)
    """

    fits_on = "val"
    min_controls = 2
    remedy = "Move some controls to val, or use the model's score as it is, with --detectors.default own"

    def __init__(self, smoothing_mm: Weight = 2.0, above_quantile: Share | None = None) -> None:
        self.smoothing_mm, self.above_quantile = smoothing_mm, above_quantile
        self.has_model_scale = above_quantile is not None

    @property
    def val_is_held_out(self) -> bool:
        return True

    def shards(self, model: VoxelScorer, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        return [partial(self._fit, model, controls)]

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,) = shards
        return super().score(view, ()) - self._offsets(fitted["mean"], view.scan.mask)

    def score_val(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,), scan = shards, view.scan
        scores, count = everywhere(view.model, scan.image), int(fitted["controls"])
        others = (count * fitted["mean"] - self._mean([scores], scan.grid)) / (count - 1)
        return scores[scan.mask] - self._offsets(others, scan.mask)

    def _fit(self, model: VoxelScorer, controls: Cohort) -> Arrays:
        mean = self._mean((everywhere(model, image) for image in controls.images), controls.grid)
        return {"mean": mean, "controls": np.array(len(controls))}

    def _mean(self, maps: Iterable[np.ndarray], grid: Grid) -> np.ndarray:
        """It is 0 where the model gives no score."""
        total, count = np.zeros((2, *grid.shape))
        for scores in maps:
            total += np.where(np.isfinite(scores), scores, 0)
            count += np.isfinite(scores)
        sums, weights = (ndimage.gaussian_filter(one, self.smoothing_mm / grid.voxel_size) for one in (total, count))
        return ((count > 0) * sums / weights.clip(min=1e-6)).astype(np.float32)

    def _offsets(self, mean: np.ndarray, mask: np.ndarray) -> np.ndarray:
        if self.above_quantile is None or not mean.any():
            return mean[mask]
        return (mean[mask] - np.quantile(mean[mean != 0], self.above_quantile)).clip(min=0)


def everywhere(model: VoxelScorer, image: np.ndarray) -> np.ndarray:
    """The model's scores `[z, y, x]` of all of an image."""
    return model.score(image, Region.of(np.ones(image.shape[1:], bool))).cpu().numpy().reshape(image.shape[1:])
