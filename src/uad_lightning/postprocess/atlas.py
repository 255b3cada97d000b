"""Naming the places of clusters with AAL3."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
from nibabel.affines import apply_affine

from uad_lightning.core import aal
from uad_lightning.core.geometry import Grid
from uad_lightning.postprocess.clusters import central, members
from uad_lightning.postprocess.region_names import readable

SEARCH_MM = 30
BRAIN_STEM = ((-15, -46, -75), (15, -12, -10))
"""The corners of a box, in MNI millimetres, within which what AAL3 leaves unlabelled is the brain stem."""


@dataclass(frozen=True, eq=False)
class Atlas:
    """AAL3 for label images on `grid`. It describes an average brain, so a name is a guide and not a segmentation."""

    grid: Grid

    @classmethod
    def for_brain(cls, mask: np.ndarray, grid: Grid) -> Self | None:
        """`None` unless `mask` `[z, y, x]` covers the atlas's brain in world coordinates. Headers are not trusted."""
        return cls(grid) if aal.overlap(mask, grid) >= aal.MIN_DICE else None

    def regions(self, labels: np.ndarray) -> dict[int, str]:
        """For each rank, the region with the most of its voxels, or the nearest one if most of them are in none."""
        return {rank: _name(apply_affine(self.grid.affine, indices)) for rank, indices in members(labels)}


def _name(points: np.ndarray) -> str:
    """The place of the voxels at `points` `[n, 3]`, in MNI millimetres."""
    names = _names()
    found = aal.labels_at(points)
    if 2 * np.count_nonzero(found) >= len(found):
        name, count = Counter(names[code] for code in found[found > 0].tolist()).most_common(1)[0]
        return name if 2 * count >= np.count_nonzero(found) else f"{name} and other regions"
    unlabelled = points[found == 0]
    centre = unlabelled[central(unlabelled)]
    if np.all((BRAIN_STEM[0] <= centre) & (centre <= BRAIN_STEM[1])):
        return "brain stem"
    around = aal.labels_at(centre + _offsets())
    if not around.any():
        return "outside the atlas"
    return f"white matter or CSF near the {names[int(around[np.argmax(around > 0)])]}"


@cache
def _names() -> dict[int, str]:
    return {code: readable(name) for code, name in aal.names().items()}


@cache
def _offsets() -> np.ndarray:
    """Steps `[n, 3]` to the places around a point, nearest first."""
    steps = np.mgrid[(slice(-SEARCH_MM, SEARCH_MM + 1, 2),) * 3].reshape(3, -1).T
    lengths = np.linalg.norm(steps, axis=1)
    return steps[np.argsort(lengths, kind="stable")[: np.count_nonzero(lengths <= SEARCH_MM)]]
