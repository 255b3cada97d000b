"""The frozen records that pass between packages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from unicodedata import normalize
from urllib.parse import quote

import numpy as np

from uad_lightning.core.geometry import Grid

Split = Literal["train", "val", "calibration", "test"]
Group = Literal["control", "patient"]


@dataclass(frozen=True)
class ScanRecord:
    """One row of a subjects table. Paths are absolute, and a missing value is `None`."""

    participant_id: str
    channels: Mapping[str, Path]
    session_id: str | None = None
    split: Split | None = None
    group: Group | None = None
    brain_mask: Path | None = None
    lesion: Path | None = None
    tissue: Path | None = None
    healthy: Path | None = None
    site: str | None = None
    age: float | None = None
    sex: str | None = None
    others: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.participant_id if self.session_id is None else f"{self.participant_id}_{self.session_id}"

    @property
    def file_stem(self) -> str:
        return file_stem(self.name)


def controls_in(records: Sequence[ScanRecord], split: str) -> list[ScanRecord]:
    return [record for record in records if record.split == split and record.group == "control"]


def person_key(participant_id: str) -> str:
    """What two spellings of one participant's id share: letter case, Unicode's forms and BIDS's prefix do not count."""
    return normalize("NFKC", participant_id).casefold().removeprefix("sub-")


def file_stem(name: str) -> str:
    """`name` as part of a file name: characters that a file system would interpret are percent-encoded."""
    return "".join(c if c.isalnum() or c in " +" else quote(c, safe="") for c in name)


@dataclass(frozen=True)
class Scaling:
    """How a channel was normalised: (value − offset) / unit, perhaps clipped to [0, 1]."""

    offset: float = 0.0
    unit: float = 1.0
    clipped: bool = False


@dataclass(frozen=True, eq=False)
class Gaps:
    """The voxels `[z, y, x]` of the controls' brain in which a scan's tissue is `missing`, or that are `unseen`."""

    missing: np.ndarray
    unseen: np.ndarray


@dataclass(frozen=True, eq=False)
class Scan:
    """What a model may see of a subject. It carries no lesion mask, so scoring cannot use one.

    `image` is float32 `[channels, z, y, x]`, normalised, finite, and zero outside the boolean `mask` `[z, y, x]`.
    `file_grid` is that of the first channel's file. `beyond_mask` is, for each channel, the volume that was as bright
    as tissue outside the mask, as a share of the mask's: it tells whether the mask hid a skull.
    A scan that was read for scoring has its `gaps`, if there are any, filled in and counted in its mask.
    A picture's channels are its colours, its mask is full, and its file may have another size than `grid`.
    """

    name: str
    image: np.ndarray
    mask: np.ndarray
    grid: Grid
    file_grid: Grid
    beyond_mask: tuple[float, ...] = ()
    scalings: tuple[Scaling, ...] = ()
    gaps: Gaps | None = None


@dataclass(frozen=True, eq=False)
class Labels:
    """The truth for one scan, as boolean `[z, y, x]` arrays. Voxels in `ignore` count in no metric.

    Where several labels are lesions, `by_label` holds the part of `lesion` that each of those in this mask marks.
    `excluded` holds the regions that `data.exclude_regions` keeps from being scored.
    """

    lesion: np.ndarray
    ignore: np.ndarray
    by_label: Mapping[int, np.ndarray] = field(default_factory=dict)
    excluded: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Cohort:
    """Scans on one grid, memory-mapped: `images` `[scans, channels, z, y, x]`.

    `coverage` `[z, y, x]` counts the scans whose brain mask holds each voxel. `channels` are their columns.
    `patients` are the indices of the patients' scans, which only a supervised model is given.
    """

    images: np.ndarray
    coverage: np.ndarray
    grid: Grid
    channels: tuple[str, ...] = ()
    patients: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def common_voxels(self) -> np.ndarray:
        """The flat indices of the voxels that most scans call brain."""
        return np.flatnonzero(common_brain(self.coverage))

    @cached_property
    def mean(self) -> np.ndarray:
        """The `covered_mean` of the scans, as float64 `[channels, z, y, x]`."""
        return covered_mean(self.images.sum(0, np.float64), self.coverage)


def common_brain(coverage: Any) -> Any:
    """The voxels that most scans call brain, given an array or a tensor of how many do at each."""
    return coverage >= coverage.max() / 2


def covered_mean(total: np.ndarray, coverage: np.ndarray) -> np.ndarray:
    """At each voxel, the mean of the scans that have brain there, given their sum and their number."""
    return total / coverage.clip(min=1)
