"""Merging, ranking and describing clusters."""

from collections.abc import Iterator, Mapping

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from uad_lightning.core.findings import Cluster
from uad_lightning.core.geometry import Grid, voxel_mm3
from uad_lightning.postprocess.components import Voxels
from uad_lightning.postprocess.morphology import close


def merge(cores: Voxels, mask: np.ndarray, grid: Grid, reach_mm: float) -> np.ndarray:
    """The voxels of `mask` `[z, y, x]` that `cores` cover once dilated by `reach_mm` and closed by one voxel."""
    elsewhere = np.ones(mask.shape, bool)
    elsewhere.ravel()[cores.indices] = False
    return close(ndimage.distance_transform_edt(elsewhere, sampling=grid.voxel_size) <= reach_mm, 1) & mask


def rank(cores: Voxels, extent: Voxels, level: float) -> np.ndarray:
    """Label `[z, y, x]` the components of `extent` that hold any of `cores`, by falling mass above `level`.

    Mass is volume times mean height, so a large lesion comes before a small focus that is somewhat higher.
    """
    components = extent.components()
    held = np.unique(components[np.searchsorted(extent.indices, cores.indices)])
    masses = np.bincount(components, (extent.scores.astype(np.float64) - level).clip(min=0))[held]
    ranks = np.zeros(components.max() + 1, np.int32)
    ranks[held[np.lexsort([-np.bincount(components)[held], -masses])]] = np.arange(1, len(held) + 1)
    labels = np.zeros(cores.shape, np.int32)
    labels.ravel()[extent.indices] = ranks[components]
    return labels


def members(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each rank that occurs in `labels` `[z, y, x]`, in order, with the indices `[n, 3]` of its voxels."""
    flat = np.flatnonzero(labels != 0)
    flat = flat[np.argsort(labels.ravel()[flat], kind="stable")]
    ranks, starts = np.unique(labels.ravel()[flat], return_index=True)
    indices = np.column_stack(np.unravel_index(flat, labels.shape))
    return zip(map(int, ranks), np.split(indices, starts)[1:], strict=True)


def describe_clusters(
    labels: np.ndarray, scores: np.ndarray, grid: Grid, regions: Mapping[int, str] | None = None
) -> list[Cluster]:
    """A record for each rank that occurs in `labels`. Of tied peaks, the one nearest to their centre is given."""
    clusters = []
    for number, indices in members(labels):
        values = scores[tuple(indices.T)]
        peaks = indices[values == values.max()]
        k, j, i = peak = peaks[central(apply_affine(grid.affine, peaks))].tolist()
        x, y, z = apply_affine(grid.affine, peak).tolist()
        clusters.append(
            Cluster(
                rank=number,
                volume_ml=len(values) * voxel_mm3(grid) / 1000,
                peak_score=float(values.max()),
                mean_score=float(values.mean(dtype=np.float64)),
                peak_zyx=(k, j, i),
                peak_xyz_mm=(x, y, z),
                region=(regions or {}).get(number),
                voxels=len(values),
            )
        )
    return clusters


def central(points: np.ndarray) -> int:
    """Which of `points` `[n, 3]` is nearest to their mean."""
    return int(np.square(points - points.mean(axis=0)).sum(axis=1).argmin())
