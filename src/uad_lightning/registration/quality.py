"""Scoring a registration."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import ndimage

from uad_lightning.core.geometry import Region

BINS = 16
DETAIL_MM = (2.0, 10.0)
"""Anatomy is what a Gaussian of the first deviation keeps and one of the second removes."""
EDGE_MM = 6.0
BRIGHTEST = 95
POOR_SIMILARITY, FAILED_SIMILARITY = 0.4, 0.18
POOR_OVERLAP, FAILED_OVERLAP = 0.85, 0.7
POOR_CHANNEL, FAILED_CHANNEL = 0.25, 0.1
SIMILARITY_GUIDE = (
    f"Under {POOR_SIMILARITY} is poor, and under {FAILED_SIMILARITY} is refused. "
    "No two brains reach 1, and a large lesion lowers it."
)
MAX_STRETCH = 1.6
"""The ratio of the largest to the smallest scale factor, beyond which a brain cannot be the target's shape."""


@dataclass(frozen=True)
class Quality:
    """How well a scan fits the target.

    Attributes:
        similarity: the `similarity` of the target and the anchor channel, where both are brain.
        overlap: the Dice coefficient of the two brain masks.
        stretch: the largest scale factor of the affine transform over its smallest.
        channel_similarity: the lowest `similarity` of the anchor and another channel, if there is one.
        across_contrasts: whether the target may be another modality. Less `similarity` is then asked for.
    """

    similarity: float
    overlap: float
    stretch: float
    channel_similarity: float | None = None
    across_contrasts: bool = False

    @property
    def poor(self) -> bool:
        return bool(self._shortfalls(POOR_SIMILARITY, POOR_OVERLAP, POOR_CHANNEL))

    @property
    def failures(self) -> list[str]:
        """The reasons why the result cannot be used."""
        return self._shortfalls(FAILED_SIMILARITY, FAILED_OVERLAP, FAILED_CHANNEL)

    def __str__(self) -> str:
        return ", and ".join(self._shortfalls(POOR_SIMILARITY, POOR_OVERLAP, POOR_CHANNEL)) or "good"

    def _shortfalls(self, similarity: float, overlap: float, channel: float) -> list[str]:
        across = max(channel, FAILED_SIMILARITY)  # Noise in the shape of a brain can pass for a channel.
        scores = {
            "its similarity to the target": (self.similarity, across if self.across_contrasts else similarity),
            "its brain's overlap with the target's": (self.overlap, overlap),
            "the similarity of its channels": (self.channel_similarity, channel),
        }
        found = [
            f"{name} is {min(score, least - 0.01):.2f} where at least {least} is expected"
            for name, (score, least) in scores.items()
            if score is not None and score < least
        ]
        if self.stretch > MAX_STRETCH:
            found.append(f"it had to be stretched {self.stretch:.1f} times more along one axis than another")
        return found


def similarity(fixed: np.ndarray, moving: np.ndarray, mask: np.ndarray, voxel_size: float) -> float:
    """How well the anatomy of two images `[z, y, x]` agrees inside `mask`, from 0 to 1, whatever their contrasts.

    Shading, bright vessels and the brain's edge are left out. With them, a brain that faces backwards can score higher
    than a well registered one from another scanner.
    """
    box = Region.of(mask).box if mask.any() else ()
    fixed, moving, mask = fixed[box], moving[box], mask[box]
    core = ndimage.binary_erosion(mask, iterations=max(1, round(EDGE_MM / voxel_size)))
    if not core.any():
        return 0.0
    return correlation_ratio(
        *(band_pass(image, mask, np.divide(DETAIL_MM, voxel_size))[core] for image in (fixed, moving))
    )


def band_pass(image: np.ndarray, mask: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """The difference of two Gaussian averages over `mask`, of `sigmas` voxels, with the brightest voxels clipped."""
    clipped = np.minimum(image, np.percentile(image[mask], BRIGHTEST)) * mask
    blur = partial(ndimage.gaussian_filter, mode="constant")
    fine, coarse = (blur(clipped, sigma) / blur(mask.astype(np.float32), sigma).clip(min=1e-3) for sigma in sigmas)
    return fine - coarse


def correlation_ratio(fixed: np.ndarray, moving: np.ndarray) -> float:
    """√ of the share of the variance of `fixed` `[n]` that the quantiles of `moving` `[n]` explain.

    It is about |r| where the two are linearly related, and also holds between contrasts.
    """
    if len(fixed) < 2 or fixed.min() == fixed.max():
        return 0.0
    edges = np.sort(moving)[np.arange(1, BINS) * len(moving) // BINS]
    bins, centred = np.searchsorted(edges, moving), fixed - fixed.mean(dtype=np.float64)
    explained = np.bincount(bins, centred) ** 2 / np.maximum(np.bincount(bins), 1)
    return float(np.sqrt(explained.sum() / np.square(centred).sum()))


def dice(first: np.ndarray, second: np.ndarray) -> float:
    return 2 * int((first & second).sum()) / max(int(first.sum() + second.sum()), 1)
