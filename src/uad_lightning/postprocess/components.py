"""The 26-connected components of a map's highest voxels.

Searching for a level labels many sets that each hold a sliver of the volume. So voxels are ascending flat indices,
and components are found among their runs along x, at a cost that does not depend on the size of the volume.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

FIRST_GUESS, GROWTH = 64, 4
"""The search for the highest level starts from this many clusters' worth of voxels, and multiplies them by that."""
MAX_MARKED_SHARE = 0.05
LADDER_STEPS = 24


@dataclass(frozen=True, eq=False)
class Voxels:
    """Ascending flat `indices` `[n]` into a volume of `shape`, and their `scores` `[n]`."""

    indices: np.ndarray
    scores: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def of(cls, scores: np.ndarray, mask: np.ndarray) -> Self:
        indices = np.flatnonzero(mask)
        return cls(indices, scores.ravel()[indices], scores.shape)

    def __len__(self) -> int:
        return len(self.indices)

    def where(self, chosen: np.ndarray) -> "Voxels":
        positions = np.flatnonzero(chosen)
        return Voxels(self.indices[positions], self.scores[positions], self.shape)

    def above(self, level: float) -> "Voxels":
        return self.where(self.scores > np.float64(level))  # A plain float would be rounded to the scores' type.

    def components(self) -> np.ndarray:
        """Each voxel's component `[n]`, numbered from 0."""
        if not len(self):
            return np.zeros(0, np.intp)
        _, height, width = self.shape
        row, plane = width + 1, (width + 1) * (height + 1)
        # A spare column and a spare row keep the two sides of the volume from touching.
        padded = self.indices + self.indices // width + self.indices // (width * height) * row
        bounds = np.concatenate([[0], np.flatnonzero(np.diff(padded) > 1) + 1, [len(self)]])
        firsts, lasts = padded[bounds[:-1]], padded[bounds[1:] - 1]

        # In each of the four later rows that adjoin it, a run touches the runs from `starts` up to `stops`.
        steps = np.array([[row], [plane - row], [plane], [plane + row]])
        starts = np.searchsorted(lasts, firsts + steps - 1).T.ravel()
        stops = np.searchsorted(firsts, lasts + steps + 1, side="right").T.ravel()
        ends = np.cumsum(stops - starts)
        touched = np.arange(ends[-1]) + np.repeat(stops - ends, stops - starts)
        graph = csr_array((np.ones(len(touched)), touched, np.append(0, ends[3::4])), shape=(len(firsts),) * 2)
        return np.repeat(connected_components(graph, directed=False)[1], np.diff(bounds))

    def touching(self, seeds: "Voxels") -> "Voxels":
        """Those in a component with any of `seeds`, which are among them."""
        components = self.components()
        return self.where(np.isin(components, components[np.searchsorted(self.indices, seeds.indices)]))

    def in_clusters(self, size: int) -> "Voxels":
        """Those in components of at least `size` voxels."""
        components = self.components()
        return self.where((np.bincount(components) >= size)[components])


def highest_cluster_level(voxels: Voxels, size: int) -> float:
    """The highest t at which {scores ≥ t} has a component of `size` voxels, or −∞ if there is none.

    Components only shrink as t rises, so each level that has one leaves fewer voxels to search.
    """
    ascending, count = np.sort(voxels.scores), FIRST_GUESS * size
    found = voxels.where(np.zeros(0, bool))
    while not len(found):
        if not len(ascending):
            return -math.inf
        level = ascending[-min(count, len(ascending))]
        found = voxels.where(voxels.scores >= level).in_clusters(size)
        ascending, count = ascending[: np.searchsorted(ascending, level)], count * GROWTH

    levels = np.unique(found.scores)
    while len(levels) > 1:
        middle = len(levels) // 2
        higher = found.where(found.scores >= levels[middle]).in_clusters(size)
        if len(higher):
            found, levels = higher, np.unique(higher.scores[higher.scores <= levels[-1]])
        else:
            levels = levels[:middle]
    return float(levels[0])


def level_for_count(voxels: Voxels, size: int, wanted: int) -> float:
    """A level above which lie about `wanted` components of `size` voxels.

    It falls until there are that many. Should that take over 5% of the voxels, it is the level that gave the most.
    """
    if len(voxels) <= size:
        return math.inf
    descending = np.sort(voxels.scores)[::-1]
    deepest = min(max(int(MAX_MARKED_SHARE * len(voxels)), 2 * wanted * size), len(voxels) - 1)
    candidates = voxels.above(descending[deepest])

    def clusters(rank: int) -> int:
        return int(np.count_nonzero(np.bincount(candidates.above(descending[rank]).components()) >= size))

    counts: dict[int, int] = {}
    too_few = 0
    for rank in np.unique(np.geomspace(size, deepest, LADDER_STEPS).round().astype(int)).tolist():
        counts[rank] = clusters(rank)
        if counts[rank] >= wanted:
            while counts[rank] > wanted and (middle := (too_few + rank) // 2) > too_few:
                counts[middle] = clusters(middle)
                too_few, rank = (too_few, middle) if counts[middle] >= wanted else (middle, rank)
            return float(descending[rank])
        too_few = rank
    return float(descending[max(counts, key=lambda rank: (counts[rank], rank))])
