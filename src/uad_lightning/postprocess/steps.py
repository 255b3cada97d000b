"""The settings of post-processing, and the steps that they govern."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid, Region
from uad_lightning.core.records import Scan
from uad_lightning.core.settings import Count, PositiveShare, Weight
from uad_lightning.postprocess.clusters import merge, rank, voxel_mm3
from uad_lightning.postprocess.components import Voxels, highest_cluster_level, level_for_count
from uad_lightning.postprocess.fluid import parenchyma

SEARCHED_CLUSTERS = 10
MAX_MEDIAN_SIZE = 15
VOLUME_TOLERANCE = 1e-5
"""Headers hold voxel sizes in float32, which must not cost a cluster of exactly the least volume its place."""


@dataclass(frozen=True)
class Postprocess:
    """What happens to every score map, a control's as much as a patient's. Maps and masks are `[z, y, x]`.

    For pictures, a millimetre is a pixel of the run's grid.

    Args:
        smoothing_mm: The σ of a Gaussian filter that averages over brain voxels only. 0 is none.
        median_size: The odd side, in voxels, of a median filter that runs before it. 1 is none.
        exclude_csf: Give cerebrospinal fluid and the brain's outer rim the lowest score. The fluid comes from the
            table's `tissue` file, which holds 0 for background, 1 for CSF, 2 for grey and 3 for white matter. Without
            one it is estimated from the T1 and FLAIR channels, and a lesion as dark as fluid is then excluded too.
        min_cluster_mm3: Smaller 26-connected components are not clusters, and do not flag a scan.
        grow_to: Extend each cluster over the voxels connected to it that score above this share of a positive
            threshold. It changes no verdict. 1 is none.
        merge_mm: Dilate the clusters this far and close them, so that neighbours become one. 0 is none.
    """

    smoothing_mm: Weight = 0.0
    median_size: Count = 1
    exclude_csf: bool = False
    min_cluster_mm3: Weight = 82.0
    merge_mm: Weight = 0.0
    grow_to: PositiveShare = 1.0

    def __post_init__(self) -> None:
        if self.median_size % 2 == 0 or self.median_size > MAX_MEDIAN_SIZE:
            raise UserError(
                f"postprocess.median_size is {self.median_size}. Choose an odd number from 1 to {MAX_MEDIAN_SIZE}."
            )

    def check(self, grid: Grid) -> None:
        """Refuse what cannot be done on `grid`."""
        if self.exclude_csf and grid.is_picture:
            raise UserError("postprocess.exclude_csf is for brain scans, but these are 2D pictures. Set it to false.")

    def filter(self, scores: np.ndarray, scan: Scan, channels: Sequence[str], tissue: np.ndarray | None) -> np.ndarray:
        """The final float32 map. Voxels that are excluded, outside the mask or not finite get its lowest score."""
        self.check(scan.grid)
        scores = scores.astype(np.float32)
        kept = scan.mask & np.isfinite(scores)
        if not kept.any():
            raise ValueError(f"The map of {scan.name} has no finite score inside the brain mask.")
        if self.median_size > 1 or self.smoothing_mm > 0:
            brain = Region.of(kept)
            if self.median_size > 1:
                scores[brain.box] = _median(scores[brain.box], brain.mask, scan.grid, self.median_size)
            if self.smoothing_mm > 0:
                scores[brain.box] = _smooth(scores[brain.box], brain.mask, scan.grid, self.smoothing_mm)
        lowest = scores[kept].min()
        if self.exclude_csf:
            kept &= parenchyma(scan, channels, tissue)
        scores[~kept] = lowest
        return scores

    def statistic(self, scores: np.ndarray, mask: np.ndarray, grid: Grid) -> float:
        """The highest t at which {scores ≥ t} holds a cluster. It is −∞ if the mask itself is too small for one."""
        return highest_cluster_level(Voxels.of(scores, mask), self._min_voxels(grid))

    def label(self, scores: np.ndarray, mask: np.ndarray, grid: Grid, threshold: float | None) -> np.ndarray:
        """Each voxel's cluster rank in {scores > threshold}, or 0. There are clusters iff `statistic` > `threshold`.

        Without a threshold, one is sought that gives about ten clusters, as in Alaverdyan et al. (2020).
        """
        brain, size = Voxels.of(scores, mask), self._min_voxels(grid)
        grows = threshold is not None and threshold > 0 and self.grow_to < 1
        if threshold is None:
            threshold = level_for_count(brain, size, SEARCHED_CLUSTERS)
        cores = brain.above(threshold).in_clusters(size)
        if not len(cores):
            return np.zeros(scores.shape, np.int32)
        extent = brain.above(self.grow_to * threshold).touching(cores) if grows else cores
        if self.merge_mm > 0:
            extent = Voxels.of(scores, merge(extent, mask, grid, self.merge_mm))
        return rank(cores, extent, max(threshold, float(brain.scores.min())))

    def _min_voxels(self, grid: Grid) -> int:
        return max(1, math.ceil(self.min_cluster_mm3 / voxel_mm3(grid) * (1 - VOLUME_TOLERANCE)))


def _median(scores: np.ndarray, mask: np.ndarray, grid: Grid, size: int) -> np.ndarray:
    """Beyond `mask`, the filter sees the nearest score inside it."""
    nearest = ndimage.distance_transform_edt(~mask, grid.voxel_size, return_distances=False, return_indices=True)
    sides = [size if side > 1 else 1 for side in scores.shape]
    return ndimage.median_filter(scores[tuple(nearest)], sides, mode="nearest")


def _smooth(scores: np.ndarray, mask: np.ndarray, grid: Grid, sigma_mm: float) -> np.ndarray:
    sigmas = sigma_mm / grid.voxel_size * (np.array(scores.shape) > 1)
    radii = np.minimum(4 * sigmas + 0.5, scores.shape).astype(int).tolist()
    total, weight = (
        ndimage.gaussian_filter(values, sigmas, output=np.float64, mode="constant", radius=radii)
        for values in (np.where(mask, scores, 0), mask.astype(np.float32))
    )
    return np.divide(total, weight, out=total, where=mask)
