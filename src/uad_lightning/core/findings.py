"""What was found in one scan."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Scan, ScanRecord


@dataclass(frozen=True)
class Cluster:
    """Connected anomalous voxels. Ranks start at 1, and the peak is given as an index and in RAS+ millimetres."""

    rank: int
    volume_ml: float
    peak_score: float
    mean_score: float
    peak_zyx: tuple[int, int, int]
    peak_xyz_mm: tuple[float, float, float]
    region: str | None = None
    voxels: int = 0

    @property
    def peak_pixel(self) -> tuple[int, int]:
        """In a picture, the peak's column and row, from the top left."""
        return round(-self.peak_xyz_mm[0]), round(-self.peak_xyz_mm[1])


@dataclass(frozen=True)
class Verdict:
    """A scan against the `controls` that calibrated a detector.

    With too few of them for `false_alarm_rate` there is no `threshold`, `flagged` is `None`, and `note` says why.
    With none there is no `p_value` either. `scan_score` is the number that was compared with theirs: that of
    a map's strongest cluster, or, for a detector that judges the `whole_scan`, all that it gives.
    `raised_share` is the share of the brain that scores high, where that is too much for a lesion.
    """

    false_alarm_rate: float | None
    controls: int
    threshold: float | None
    p_value: float | None
    flagged: bool | None
    note: str | None = None
    scan_score: float | None = None
    whole_scan: bool = False
    raised_share: float | None = None

    def withheld(self) -> Self:
        """For a run that claims no false-alarm rate. Its threshold still draws the clusters."""
        return replace(self, false_alarm_rate=None, p_value=None, flagged=None, note=None)


@dataclass(frozen=True)
class Basis:
    """What a map's scan score and outlines rest on, for a page to explain.

    Attributes:
        focus_mm3: The least volume of a cluster.
        focus_score: The most that the map reaches throughout that volume. A higher scan score is due to extent.
        weighs_extent: Whether extent can raise this detector's scan scores.
        outline_level: Clusters hold connected voxels that score above this. `None` if no cluster was drawn so.
        merge_mm: How far they were then widened.
        missing: How many of the first clusters are missing tissue, which is outlined as it is.
    """

    focus_mm3: float
    focus_score: float
    weighs_extent: bool = False
    outline_level: float | None = None
    merge_mm: float = 0.0
    missing: int = 0


@dataclass(frozen=True)
class Place:
    """A point in RAS+ millimetres, and the atlas's name for it."""

    xyz_mm: tuple[float, ...]
    region: str | None = None


@dataclass(frozen=True, eq=False)
class Finding:
    """One detector's result. `labels` holds each voxel's cluster rank, or 0; like `scores` it is `[z, y, x]`.

    Without a threshold, the clusters are only the scan's most anomalous places, and a healthy scan has them too.
    `scale` is where colours start and saturate. It comes from controls, and is the same for all scans.
    `expected` `[channels, z, y, x]` is the reconstruction that the scan was compared with, if the detector has one.
    It stays on the run's grid when a picture's finding is brought to the size of its file.
    A map with no cluster has a `strongest` place: the peak of the focus that came nearest to being one.
    If the scores were rounded, they are multiples of `step`.
    """

    scores: np.ndarray
    labels: np.ndarray
    clusters: list[Cluster]
    verdict: Verdict
    scale: tuple[float, float]
    expected: np.ndarray | None = None
    basis: Basis | None = None
    strongest: Place | None = None
    step: float | None = None

    @classmethod
    def blank(cls, shape: tuple[int, ...], verdict: Verdict) -> Self:
        """For a detector with no map. Its flat scores lie below the colours, so it is moved and drawn as any other."""
        scores, labels = np.zeros(shape, np.float32), np.zeros(shape, np.int32)
        return cls(scores, labels, [], replace(verdict, whole_scan=True), (1, 2))

    @property
    def has_map(self) -> bool:
        return not self.verdict.whole_scan

    def with_strongest_moved(self, move: Callable[[np.ndarray], np.ndarray], grid: Grid) -> Self:
        """To the nearest voxel of `grid`. `move` takes points `[n, 3]` to that grid's space."""
        if self.strongest is None:
            return self
        (point,) = move(np.array([self.strongest.xyz_mm]))
        xyz_mm = (grid.affine @ [*grid.nearest_voxel(point), 1])[:3].tolist()
        return replace(self, strongest=replace(self.strongest, xyz_mm=tuple(xyz_mm)))


@dataclass(frozen=True, eq=False)
class ScanResult:
    """All detectors' findings, main detector first, on the grid of `scan`. `lesion` is the truth, if it is known."""

    record: ScanRecord
    scan: Scan
    findings: Mapping[str, Finding]
    lesion: np.ndarray | None = None
    notes: tuple[str, ...] = ()
