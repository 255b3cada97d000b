"""Scores as z-scores, against those that healthy people get at the same place."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from uad_lightning.core.geometry import Grid
from uad_lightning.core.protocols import VoxelScorer
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import PositiveShare
from uad_lightning.detectors.base import UNSCORED, Arrays, ScanView
from uad_lightning.detectors.centred import everywhere
from uad_lightning.detectors.own import ModelScore
from uad_lightning.detectors.reconstruction import smoothed

MEAN_SMOOTHING_MM, VARIANCE_SMOOTHING_MM = 2.0, 4.0
"""The σ of a Gaussian over each, since few controls estimate them poorly."""
SHRINKAGE = 0.001


class StandardisedScore(ModelScore):
    """The model's score minus its mean at that voxel in the `val` controls, divided by its deviation there.

    A faint change in white matter, where healthy people all score alike, can then outrank the cortex, where they do
    not. When the `val` controls help to set the threshold, each is standardised on the others. With fewer than
    three of them, the training controls take their place.

    Args:
        shrinkage: Each voxel's variance is moved this share of the way to the brain's mean variance. 1 only centres.

    Example:
        >>> import torch
        >>> class Brightness:
        ...     def score(self, image, region):
        ...         return torch.tensor(image[0][region.box][region.mask])
        >>> controls = [[[[[1]]]], [[[[2]]]], [[[[3]]]]]
        >>> StandardisedScore().map_of([[[[5]]]], controls, Brightness())
        array([[[3.]]], dtype=float32)
    """

    fits_on = "val"
    or_train = True
    min_controls = 3
    has_model_scale = False
    remedy = "Use the model's score as it is, with --detectors.default own"

    def __init__(self, shrinkage: PositiveShare = SHRINKAGE) -> None:
        self.shrinkage = shrinkage

    @property
    def val_is_held_out(self) -> bool:
        return True

    def shards(self, model: VoxelScorer, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        return [partial(self._fit, model, controls)]

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,) = shards
        return z_scores(super().score(view, ()), view.scan.mask, view.scan.grid, fitted, self.shrinkage)

    def score_val(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,), scan = shards, view.scan
        scores, count = everywhere(view.model, scan.image), int(fitted["controls"])
        offsets = np.where(fitted["known"], scores - fitted["mean"], 0)
        others = {
            "mean": fitted["mean"] - offsets / (count - 1),
            "variance": (fitted["variance"] * (count - 1) - offsets**2 * count / (count - 1)) / (count - 2),
        }
        return z_scores(scores[scan.mask], scan.mask, scan.grid, {**fitted, **others}, self.shrinkage)

    def _fit(self, model: VoxelScorer, controls: Cohort) -> Arrays:
        return moments((everywhere(model, image) for image in controls.images), controls.coverage > 0)


def moments(maps: Iterable[np.ndarray], brain: np.ndarray) -> dict[str, np.ndarray]:
    """The voxel-wise mean and variance of two or more maps `[z, y, x]`, where in the `brain` all have a score."""
    (mean, squares), known, count = np.zeros((2, *brain.shape)), brain.copy(), 0
    for count, scores in enumerate(maps, start=1):
        known &= np.isfinite(scores)
        offsets = np.where(known, scores - mean, 0)
        mean += offsets / count
        squares += offsets**2 * (count - 1) / count
    mean, variance = ((known * values).astype(np.float32) for values in (mean, squares / (count - 1)))
    return {"mean": mean, "variance": variance, "known": known, "controls": np.array(count)}


def z_scores(
    scores: np.ndarray, mask: np.ndarray, grid: Grid, usual: Arrays, shrinkage: float = SHRINKAGE
) -> np.ndarray:
    """The `scores` `[voxels]` of `mask`, in the units of the `moments` of healthy maps."""
    known = usual["known"]
    mean = smoothed(usual["mean"], known, MEAN_SMOOTHING_MM / grid.voxel_size)
    variance = smoothed(usual["variance"], known, VARIANCE_SMOOTHING_MM / grid.voxel_size)
    variance = (1 - shrinkage) * variance[mask].clip(min=0) + shrinkage * (variance[known].mean() or 1)
    return np.where(known[mask], (scores - mean[mask]) / np.sqrt(variance), UNSCORED)
