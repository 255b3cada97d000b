"""The settings of post-processing, and the steps that they govern."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from pydantic import FiniteFloat
from scipy import ndimage

from uad_lightning.core.errors import UserError
from uad_lightning.core.findings import Basis, Verdict
from uad_lightning.core.geometry import Grid, Region, voxel_mm3
from uad_lightning.core.records import Scan
from uad_lightning.core.settings import Count, PositiveShare, Share, Weight
from uad_lightning.postprocess.calibration import Calibration, Measure, control_levels
from uad_lightning.postprocess.clusters import merge, rank
from uad_lightning.postprocess.components import Voxels, level_for_count
from uad_lightning.postprocess.extent import Extent, Profile
from uad_lightning.postprocess.fluid import parenchyma

SEARCHED_CLUSTERS = 10
MAX_LESION_SHARE = 0.35
"""The largest infarcts and tumours take up about a quarter of the brain."""
CORE_MARGIN = 1.0
MAX_MEDIAN_SIZE = 15
VOLUME_TOLERANCE = 1e-5
"""Headers hold voxel sizes in float32, which must not cost a cluster of exactly the least volume its place."""


class Found(NamedTuple):
    verdict: Verdict
    labels: np.ndarray
    basis: Basis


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
        extent_weight: What an unusual extent counts for, against a peak that is as unusual. 0 judges a scan by its
            peak alone.
        outline_at: For maps of log-odds. A flagged scan's clusters are outlined at this score, and all are reported
            that have a core which is higher by 1. It changes no verdict, and takes the place of `grow_to`. No outline
            lies below a typical control's 99.5th percentile.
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
    extent_weight: Share = 0.5
    outline_at: FiniteFloat | None = None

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

    def measure(self, scores: np.ndarray, mask: np.ndarray, grid: Grid) -> Measure:
        """What calibration takes from a control's final map."""
        return Measure(Profile.of(Voxels.of(scores, mask), self._min_voxels(grid)), control_levels(scores, mask))

    def strongest(self, scores: np.ndarray, mask: np.ndarray, grid: Grid, basis: Basis) -> np.ndarray:
        """Label `[z, y, x]` with 1 the focus that reaches `basis.focus_score`, or those that tie for it."""
        labels = np.zeros(scores.shape, np.uint8)
        focus = Voxels.of(scores, mask & (scores >= basis.focus_score)).in_clusters(self._min_voxels(grid))
        labels.ravel()[focus.indices] = 1
        return labels

    def find(self, scores: np.ndarray, mask: np.ndarray, grid: Grid, calibration: Calibration, rate: float) -> Found:
        """The verdict on a final map, and its clusters.

        Without a threshold, a level is sought that gives about ten clusters, as in Alaverdyan et al. (2020).
        Where they or the colours take up much of the brain, only what stands out from those parts is outlined.
        """
        extent, size = calibration.extent, self._min_voxels(grid)
        profile = Profile.of(Voxels.of(scores, mask), size)
        verdict = calibration.verdict(extent.statistic(profile), rate)
        basis = Basis(size * voxel_mm3(grid), profile.peak, bool(extent.gains), merge_mm=self.merge_mm)
        if verdict.flagged is False:
            return Found(verdict, np.zeros(scores.shape, np.int32), basis)
        floor = calibration.scale[0]
        labels, level = self._label(scores, mask, grid, verdict.threshold, extent, floor, profile)
        coloured = (scores > floor) & mask
        raised = coloured if coloured.sum() > mask.sum() / 2 else labels > 0
        share = float(raised.sum() / mask.sum())
        if share <= MAX_LESION_SHARE or grid.is_picture or not verdict.flagged:
            return Found(verdict, labels, replace(basis, outline_level=level))
        # A fixed outline lies far above the usual scores, so the map need not come all the way down to them.
        target = calibration.usual if self.outline_at is None else (calibration.usual + floor) / 2
        rise = float(np.median(scores[raised]) - target)
        labels, level = self._label(scores - rise, mask, grid, verdict.threshold, extent, floor)
        basis = replace(basis, outline_level=None if level is None else level + rise)
        return Found(replace(verdict, raised_share=share), labels, basis)

    def _label(
        self,
        scores: np.ndarray,
        mask: np.ndarray,
        grid: Grid,
        threshold: float | None,
        extent: Extent,
        floor: float,
        profile: Profile | None = None,
    ) -> tuple[np.ndarray, float | None]:
        """The labels, and the level of their outlines if there are any. A caller may know the map's `profile`."""
        brain, size = Voxels.of(scores, mask), self._min_voxels(grid)
        if threshold is None:
            level = level_for_count(brain, size, SEARCHED_CLUSTERS)
            cores = outlined = brain.above(level).in_clusters(size)
        else:
            level, cores, outlined = self._outline(
                brain, profile or Profile.of(brain, size), size, threshold, extent, floor
            )
        if not len(cores):
            return np.zeros(scores.shape, np.int32), None
        if self.merge_mm > 0:
            outlined = Voxels.of(scores, merge(outlined, mask, grid, self.merge_mm))
        level = max(level, float(brain.scores.min()))
        return rank(cores, outlined, level), level

    def _outline(
        self, brain: Voxels, profile: Profile, size: int, threshold: float, extent: Extent, floor: float
    ) -> tuple[float, Voxels, Voxels]:
        """The level of the outlines, the clusters' cores, and all their voxels.

        A model that trained briefly scores healthy tissue near `outline_at`, so that level stays above the `floor`.
        """
        cores = brain.above(threshold).in_clusters(size)
        if extent.statistic(profile) <= threshold:
            return threshold, cores, cores
        level, below_peak = min(threshold, self.grow_to * threshold), math.nextafter(profile.peak, -math.inf)
        if self.outline_at is not None:
            top = min(max(self.outline_at, floor) + CORE_MARGIN, profile.peak)
            level = max(top - CORE_MARGIN, min(floor, below_peak))
            cores = brain.where(brain.scores >= top).in_clusters(size)
        elif extent.wide_score(profile) > threshold:
            wide_level, usual_size = extent.outline(brain, size)
            level = min(level, wide_level, below_peak)
            clusters = brain.above(level).in_clusters(size)
            components = clusters.components()
            sizes = np.bincount(components)
            # The largest is reported, and so is any that is larger than all that a control has at this level.
            wide = sizes[components] >= min(usual_size, sizes.max())
            cores = clusters.where(wide | np.isin(clusters.indices, cores.indices))
        return level, cores, brain.above(level).touching(cores)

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
