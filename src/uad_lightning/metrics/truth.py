"""One scan's lesions, prepared once for judging any number of score maps."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from uad_lightning.metrics.one_threshold import DiceCurve
from uad_lightning.metrics.outlines import OUTLINE_METRICS, outline_errors
from uad_lightning.metrics.ranks import VOXEL_METRICS, rank_metrics

LESION_SIZES = {"small_found": (0, 100), "medium_found": (100, 1000), "large_found": (1000, math.inf)}
"""The sensitivity is also given for the lesions in each of these ranges of mm³."""
DETECTION_METRICS = ("dice", "lesion_sensitivity", "lesion_precision", "false_clusters", "lesion_f1", *LESION_SIZES)
CLUSTER_METRICS = ("hd95_mm", "lesion_precision")
"""These are undefined without a cluster, so missing a patient can improve their means."""
MIN_LESION_SHARE = 0.3
"""A cluster with less lesion in it than this does not show where the lesion is."""
MIN_LESION_MM3 = 30.0
"""Missing a smaller lesion costs no F1: it is a few voxels, which raters often miss too."""


class Truth:
    """Boolean arrays of one shape, `[z, y, x]` or `[y, x]`. `mask` holds the voxels that were scored.

    A healthy voxel counts if it is in `mask`. A lesion voxel counts wherever it is: outside `mask`, it is missed at
    every threshold. Voxels in `ignore` count in nothing. Nor do those in `excluded`, which the user chose not to score,
    but for `outside_mask`.
    The regions of AU PRO are the 26-connected (2D: 8-connected) components of the lesion voxels that count.

    Attributes:
        prevalence: the lesion share of the voxels that count, which is AU PR at chance. NaN if none counts.
        regions: the number of lesions.
        voxels: the number of lesion voxels that count.
        weights: `[p]`, each scored lesion voxel's share of its own lesion.
        missed: the same for the lesion voxels that were not scored.
        outside_mask: the share of lesion voxels, ignored ones aside, that lie outside `mask`. NaN without lesions.

    Example:
        >>> import numpy as np
        >>> truth = Truth(np.array([[False, False, True, True]]))
        >>> truth.evaluate(np.array([[0.1, 0.4, 0.3, 0.9]]))["auroc"]
        0.75
    """

    def __init__(
        self,
        lesion: np.ndarray,
        mask: np.ndarray | None = None,
        ignore: np.ndarray | None = None,
        excluded: np.ndarray | None = None,
    ) -> None:
        if lesion.ndim not in (2, 3):
            raise ValueError(f"Expected one scan's lesion mask, in 2D or 3D, but its shape is {lesion.shape}.")
        self._shape = lesion.shape
        counted = np.ones(self._shape, bool) if mask is None else self._checked("mask", mask).astype(bool, order="C")
        ignored, left_out = self._indices("ignore", ignore), self._indices("excluded", excluded)
        marked = np.setdiff1d(self._indices("lesion", lesion), ignored, assume_unique=True)
        voxels = np.setdiff1d(marked, left_out, assume_unique=True)
        scored = counted.ravel()[voxels]
        self._not_healthy = np.concatenate([marked, ignored, left_out])
        counted.ravel()[self._not_healthy] = False

        self.prevalence = _share(len(voxels), len(voxels) + int(np.count_nonzero(counted)))
        self.outside_mask = _share(len(marked) - int(np.count_nonzero(scored)), len(marked))
        self._healthy = counted
        self._lesion = np.unravel_index(voxels, self._shape)
        self._scored = tuple(indices[scored] for indices in self._lesion)
        self._regions = _regions(self._lesion) if len(voxels) else np.empty(0, np.intp)
        self.regions, self.voxels = int(self._regions.max(initial=0)), len(voxels)
        weights = 1 / np.bincount(self._regions)[self._regions]
        self.weights, self.missed = weights[scored], weights[~scored]

    def evaluate(self, scores: np.ndarray) -> dict[str, float]:
        """The `VOXEL_METRICS` of a map in which higher is more anomalous.

        All are NaN without lesions, or if there is no healthy voxel to rank the scored lesion voxels against.
        """
        positives, negatives = self.divide(scores)
        if not self.regions or (positives.size and not negatives.size):
            return dict.fromkeys(VOXEL_METRICS, math.nan)
        return rank_metrics(positives, negatives, self.weights, self.missed)

    def divide(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Copies of the scores that count: `[p]` of the scored lesion voxels, and `[n]` of the healthy ones."""
        scores = np.asarray(self._checked("scores", scores))
        positives, negatives = scores[self._scored], scores[self._healthy]
        if faulty := sum(values.size - np.count_nonzero(np.isfinite(values)) for values in (positives, negatives)):
            raise ValueError(f"Scores must be finite inside the mask; NaN or infinite voxels found: {faulty}.")
        return positives, negatives

    def dice_curve(self, scores: np.ndarray) -> DiceCurve | None:
        """A map's Dice at each threshold, if there are lesions."""
        return DiceCurve.of(*self.divide(scores), len(self.missed)) if self.regions else None

    def detection(self, labels: np.ndarray, voxel_mm3: float = 1.0) -> dict[str, float]:
        """The `DETECTION_METRICS` of clusters, numbered from 1 in `labels`, less their ignored and excluded voxels.

        A lesion is found if a cluster touches it. A cluster is true if `MIN_LESION_SHARE` of it is lesion, and else
        false. The recall in `lesion_f1` is the share of the lesions of `MIN_LESION_MM3` or more that a true cluster
        touches. Precision is NaN without clusters, and all but `false_clusters` are NaN without such lesions.
        """
        on_lesion, on_healthy = self._checked("labels", labels)[self._lesion], labels[self._on_healthy(labels)]
        hits = on_lesion != 0
        _, cluster_of, sizes = np.unique(
            np.concatenate([on_lesion[hits], on_healthy]), return_inverse=True, return_counts=True
        )
        overlap = int(np.count_nonzero(hits))
        true = np.bincount(cluster_of[:overlap], minlength=len(sizes)) / sizes >= MIN_LESION_SHARE
        values = dict.fromkeys(DETECTION_METRICS, math.nan) | {"false_clusters": float(np.count_nonzero(~true))}
        if not self.regions:
            return values
        volumes = (np.bincount(self._regions)[1:] * voxel_mm3).round(3)  # Headers hold voxel sizes in float32.
        numbers, touched = np.arange(1, self.regions + 1), self._regions[hits]
        found, matched = np.isin(numbers, touched), np.isin(numbers, touched[true[cluster_of[:overlap]]])
        precision, recall = _mean(true), _mean(matched[volumes >= MIN_LESION_MM3])
        return values | {
            "dice": 2 * overlap / (overlap + on_healthy.size + hits.size),
            "lesion_sensitivity": _mean(found),
            "lesion_precision": precision,
            "lesion_f1": 2 * precision * recall / (precision + recall) if recall > 0 else recall,
            **{name: _mean(found[(low <= volumes) & (volumes < high)]) for name, (low, high) in LESION_SIZES.items()},
        }

    def outline(self, labels: np.ndarray, voxel_mm: Sequence[float]) -> dict[str, float]:
        """The `OUTLINE_METRICS` of all the clusters in `labels` `[z, y, x]` together, on the voxels that count."""
        if not self.regions:
            return dict.fromkeys(OUTLINE_METRICS, math.nan)
        found, lesion = self._on_healthy(self._checked("labels", labels)), np.zeros(self._shape, bool)
        found[self._lesion], lesion[self._lesion] = labels[self._lesion] != 0, True
        return outline_errors(found, lesion, voxel_mm)

    def _on_healthy(self, labels: np.ndarray) -> np.ndarray:
        """The voxels of clusters that are neither lesion, ignored nor excluded."""
        elsewhere = np.not_equal(labels, 0, order="C")
        elsewhere.ravel()[self._not_healthy] = False
        return elsewhere

    def _indices(self, name: str, mask: np.ndarray | None) -> np.ndarray:
        """The flat indices of the true voxels."""
        return np.flatnonzero([] if mask is None else self._checked(name, mask).astype(bool, copy=False))

    def _checked(self, name: str, array: np.ndarray) -> np.ndarray:
        if array.shape != self._shape:
            raise ValueError(f"The shape of `{name}` is {array.shape}, but that of `lesion` is {self._shape}.")
        return array


def _share(part: int, whole: int) -> float:
    return part / whole if whole else math.nan


def _mean(flags: np.ndarray) -> float:
    return _share(int(np.count_nonzero(flags)), flags.size)


def _regions(voxels: tuple[np.ndarray, ...]) -> np.ndarray:
    """The component, numbered from 1, of each of the `[p]` voxels, given by their indices along each axis."""
    packed = tuple(_close_gaps(indices) for indices in voxels)
    box = np.zeros([indices.max() + 1 for indices in packed], bool)
    box[packed] = True
    return ndimage.label(box, structure=np.ones((3,) * box.ndim))[0][packed]


def _close_gaps(indices: np.ndarray) -> np.ndarray:
    """Renumber planes from 0 so that each run of empty ones shrinks to one: the same components in a smaller box."""
    occupied = np.bincount(indices) > 0
    kept = occupied | np.append(False, occupied[:-1])
    return (np.cumsum(kept) - 1)[indices]
