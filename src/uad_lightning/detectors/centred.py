"""A model's own score, relative to what it gives healthy people at the same place."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from scipy import ndimage

from uad_lightning.core.geometry import Region
from uad_lightning.core.protocols import VoxelScorer
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Weight
from uad_lightning.detectors.base import Arrays, ScanView
from uad_lightning.detectors.own import ModelScore


class CentredScore(ModelScore):
    """The model's score minus its mean at that voxel in the `val` controls.

    The model never trained on them, so they show where it doubts healthy people: at the cortex, say, where
    registration is poor. They are not the controls that set the threshold.

    Args:
        smoothing_mm: The σ of a Gaussian over that mean.
    """

    fits_on = "val"
    min_controls = 2
    remedy = "Move some controls to val, or use the model's score as it is, with --detectors.default own"

    def __init__(self, smoothing_mm: Weight = 2.0) -> None:
        self.smoothing_mm = smoothing_mm

    def shards(self, model: VoxelScorer, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        return [partial(self._fit, model, controls)]

    def _fit(self, model: VoxelScorer, controls: Cohort) -> Arrays:
        everywhere = Region.of(np.ones(controls.grid.shape, bool))
        total, count = np.zeros((2, *controls.grid.shape))
        for image in controls.images:
            scores = model.score(image, everywhere).cpu().numpy().reshape(total.shape)
            total += np.where(np.isfinite(scores), scores, 0)
            count += np.isfinite(scores)
        sigma = self.smoothing_mm / controls.grid.voxel_size
        total, count = (ndimage.gaussian_filter(values, sigma) for values in (total, count))
        return {"mean": (total / count.clip(min=1e-6)).astype(np.float32)}

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,) = shards
        return super().score(view, ()) - fitted["mean"][view.scan.mask]
