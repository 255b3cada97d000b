"""What a run remembers of its training controls, and the test of whether a new scan is like them."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from uad_lightning.cohort.gaps import GapFinder
from uad_lightning.cohort.likeness import Likeness, Thumbnail
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.core.channels import anchor_channel, channel_contrast
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid, Volume
from uad_lightning.core.records import Gaps, Scan, ScanRecord, common_brain, covered_mean
from uad_lightning.io.files import atomic, read_json, write_json
from uad_lightning.io.images import read_volume, write_volume
from uad_lightning.io.masks import read_brain_mask
from uad_lightning.io.progress import track
from uad_lightning.processes.threads import thread_map

SUMMARY, MASK = "reference.json", "brain_mask.nii.gz"
MAX_COMPARED = 32
"""How many controls are held, as thumbnails, to learn how alike controls are."""
MIN_USUAL = 0.5
"""Controls that correlate less than this with the mean of the others give no grounds to refuse a scan."""
MAX_USUAL = 0.88
"""Simulated or warped controls are more alike than people are, and must not raise the bar."""
ANATOMY_SHARE = 0.6
"""Of the controls' correlation, a scan must reach this share."""
MIN_USUAL_CONTRAST, MAX_USUAL_CONTRAST, CONTRAST_SHARE = 0.2, 0.7, 1 / 3
"""The same three for the tissue contrast. Another modality has next to none, and a poor scan half the controls'."""
MAX_GAIN = 0.025
SECOND_FLAIR_CONTRAST, SECOND_FLAIR_GAIN = -0.12, 0.12
"""Tissues differ little in a FLAIR, and by sequence. Beside a sharper channel, it is refused only for the opposite
contrast of a T1, for a plainly wrong pose, or for bright fluid."""
MIN_SHARED_FLUID, MIN_USUAL_FLUID = 0.15, 0.5
"""A FLAIR must follow its own T1 this well where there is fluid, if the controls' means reach the second value."""
MAX_EXTRA_SIGNAL = 0.2
MAX_VOLUME_RATIO = 1.4
MIN_PRESENT = 0.4
"""With less of the controls' brain than this, a scan cannot be checked against them."""
MAX_UNSEEN, MAX_UNSEEN_IN_TRAINING = 1 / 6, 0.02


@dataclass(frozen=True)
class Norms:
    """What is usual among the controls.

    Attributes:
        anatomy, contrast: for each channel, the medians of those measures of a control against the mean of the others.
            Pictures have none: they need not be aligned, and whatever sets one apart is an anomaly to report.
        volumes: the 10th and 90th percentiles of the number of voxels in their masks.
        beyond_mask: for each channel, the 90th percentile of `Scan.beyond_mask`.
        one_mask: whether all were given the same brain mask.
    """

    channels: list[str]
    anatomy: list[float]
    contrast: list[float]
    volumes: list[int]
    beyond_mask: list[float]
    one_mask: bool

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Format 1 measured the contrast as a correlation within cubes. Its square is close to today's measure."""
        stored = dict(stored)
        if (pairs := stored.pop("likeness", None)) is not None:
            stored |= {"anatomy": [anatomy for anatomy, _ in pairs], "contrast": [old**2 for _, old in pairs]}
        return cls(**stored)


@dataclass(frozen=True, eq=False)
class Reference:
    """The controls' normalised `means` `[channels, z, y, x]`, within the `mask` of voxels that most call brain."""

    means: np.ndarray
    mask: np.ndarray
    grid: Grid
    norms: Norms
    folder: Path | None = None

    @classmethod
    def of(cls, controls: Iterable[tuple[ScanRecord, Scan]]) -> Self | None:
        """Summarise scans on one grid, one at a time and in memory only. `None` if there are none."""
        first: Scan | None = None
        thumbnails: list[Thumbnail] = []
        volumes, beyond, one_mask = [], [], True
        for record, scan in controls:
            if first is None:
                first, channels = scan, list(record.channels)
                total, coverage = np.zeros(scan.image.shape), np.zeros(scan.mask.shape, np.int32)
            total += scan.image
            coverage += scan.mask
            one_mask = one_mask and record.brain_mask is not None and np.array_equal(scan.mask, first.mask)
            volumes.append(int(np.count_nonzero(scan.mask)))
            beyond.append(scan.beyond_mask or (0.0,) * len(channels))
            if len(thumbnails) < MAX_COMPARED and not scan.grid.is_picture:
                thumbnails.append(Thumbnail.of(scan.image, scan.mask, scan.grid))
        if first is None:
            return None
        mask = common_brain(coverage)
        means = covered_mean(total * mask, coverage).astype(np.float32)
        extent = np.quantile(volumes, [0.1, 0.9]).astype(int).tolist()
        anatomy, contrast = _usual(thumbnails).T.tolist() if thumbnails else ([], [])
        norms = Norms(channels, anatomy, contrast, extent, np.quantile(beyond, 0.9, 0).tolist(), one_mask)
        return cls(means, mask, first.grid, norms)

    @classmethod
    def build(
        cls, records: Sequence[ScanRecord], reader: ScanReader, folder: Path, scans: Iterable[Scan] | None = None
    ) -> Self:
        """Summarise `records`, which `check_scans` has passed, into `folder`. It names no subject.

        Their `scans` are read, unless they are given.
        """
        scans = scans or track(thread_map(reader.whole.scan, records), "Averaging controls", len(records))
        made = cls.of(zip(records, scans, strict=True))
        if made is None:
            raise UserError("There are no training controls to average. Put some controls in the train split.")
        with atomic(folder) as draft:
            for index, mean in enumerate(made.means):
                write_volume(draft / _mean_name(index), mean, made.grid)
            write_volume(draft / MASK, made.mask, made.grid, dtype=np.uint8)
            write_json(draft / SUMMARY, {"grid": made.grid.to_json(), "norms": asdict(made.norms)})
            if (folder / SUMMARY).exists():
                shutil.rmtree(folder)
        return replace(made, folder=folder.absolute())

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            stored = read_json(folder / SUMMARY)
            grid, norms = Grid.from_json(stored["grid"]), Norms.from_json(stored["norms"])
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{folder / SUMMARY} is missing or damaged, but it must describe the run's controls. "
                "Restore it from a copy, or train again."
            ) from error
        channels = range(grid.colours or len(norms.channels))
        means = np.stack([read_volume(folder / _mean_name(index)).data for index in channels])
        return cls(means, read_brain_mask(folder / MASK)[0], grid, norms, folder.absolute())

    def mean(self, channel: str) -> Volume:
        """One channel's mean, which is zero outside `mask`."""
        return Volume(self.means[self.norms.channels.index(channel)], self.grid, self.grid)

    @property
    def shared_mask(self) -> Path | None:
        """The stored copy of the brain mask, if all the controls were given the same one."""
        return self.folder / MASK if self.folder and self.norms.one_mask else None

    def adopt(self, record: ScanRecord) -> ScanRecord:
        """`record`, with the shared mask if it has none, so that its scan is masked and normalised as controls were."""
        return record if record.brain_mask else replace(record, brain_mask=self.shared_mask)

    def gaps(self, scan: Scan, acquired: np.ndarray | None = None) -> Gaps | None:
        """Where a whole-brain `scan` lacks the controls' brain. `acquired` is its field of view, if known."""
        return None if self.grid.is_picture else self._gap_finder.find(scan, acquired)

    def faults(self, record: ScanRecord, scan: Scan, remedy: str = "", acquired: np.ndarray | None = None) -> list[str]:
        """Why the `scan` of an adopted `record`, on this grid, cannot be compared with the controls.

        The `remedy`, which depends on what the user has tried, follows the faults that preparation could mend.
        A mirror image passes, as healthy brains are nearly symmetric.
        """
        judged = [index for index, anatomy in enumerate(self.norms.anatomy) if anatomy >= MIN_USUAL]
        if not judged:
            return []
        paths, thumbnail = list(record.channels.values()), Thumbnail.of(scan.image, scan.mask, scan.grid)
        gaps = self.gaps(scan, acquired)
        if fault := self._volume_fault(scan, gaps):
            faults: dict[int, str | None] = {0: fault}
        else:
            faults = {
                i: self._skull_fault(scan, i) or self._likeness_fault(thumbnail, i) or self._fluid_fault(thumbnail, i)
                for i in judged
            }
        found = [f"{paths[i]} is unlike the controls: {fault} {remedy}".strip() for i, fault in faults.items() if fault]
        cut = self._coverage_fault(record, gaps) if gaps else None
        return [f"{' or '.join(map(str, paths))} is unlike the controls: {cut}", *found] if cut else found

    @cached_property
    def _gap_finder(self) -> GapFinder:
        return GapFinder(self.mask, self.means, self.grid)

    @cached_property
    def _thumbnail(self) -> Thumbnail:
        return Thumbnail.of(self.means, self.mask, self.grid)

    @cached_property
    def _likeness(self) -> Likeness:
        return Likeness(self._thumbnail)

    def _coverage_fault(self, record: ScanRecord, gaps: Gaps) -> str | None:
        """Training reads scans as they are, and would learn a black slab."""
        unseen, trains = np.count_nonzero(gaps.unseen) / np.count_nonzero(self.mask), record.split in ("train", "val")
        if unseen <= (limit := MAX_UNSEEN_IN_TRAINING if trains else MAX_UNSEEN):
            return None
        return (
            f"it has no data in {unseen:.0%} of their brain, so its field of view is cut. A scan that is "
            f"{'trained on' if trains else 'scored'} may lack {limit:.0%}. Give one that covers more of the brain."
        )

    def _volume_fault(self, scan: Scan, gaps: Gaps | None) -> str | None:
        """A brain may be small because it has gaps, if enough is left."""
        (low, high), volume = self.norms.volumes, np.count_nonzero(scan.mask)
        whole = np.count_nonzero(scan.mask | gaps.missing | gaps.unseen) if gaps else volume
        if low * MIN_PRESENT <= volume <= high * MAX_VOLUME_RATIO and whole >= low / MAX_VOLUME_RATIO:
            return None
        cause = "the skull was left on" if volume > high else "part of the brain is missing"
        return (
            f"its brain (its brain_mask, or else all that is not zero) is {volume / self.mask.sum():.2f} times the "
            f"size of theirs, so {cause}, or it is not registered to them."
        )

    def _skull_fault(self, scan: Scan, channel: int) -> str | None:
        """A mask of the scan's own is trusted to remove the skull. The controls' mask only hides that it is there."""
        found, usual = scan.beyond_mask[channel] if scan.beyond_mask else 0.0, self.norms.beyond_mask[channel]
        hidden = self.norms.one_mask and np.array_equal(scan.mask, self.mask)
        if not hidden or usual > MAX_EXTRA_SIGNAL or found <= usual + MAX_EXTRA_SIGNAL:
            return None
        return (
            f"outside their brain mask it has tissue of {found:.0%} of the brain's volume, where they have "
            f"{usual:.0%}, so the skull was left on, or it is not registered to them."
        )

    def _likeness_fault(self, scan: Thumbnail, channel: int) -> str | None:
        name, usual = self.norms.channels[channel], self.norms.anatomy[channel]
        anatomy, contrast = self._likeness.anatomy(scan, channel), self._likeness.contrast(scan, channel)
        move, gain = self._likeness.best_move(scan, channel)
        check = f"Check the modality{' and the order of the channels' if len(self.means) > 1 else ''}."
        if anatomy < (needed := ANATOMY_SHARE * min(usual, MAX_USUAL)):
            return (
                f"its anatomy correlates {anatomy:.2f} with their mean, where a control has {usual:.2f} and "
                f"{needed:.2f} is needed, so it is not registered to them, or is another modality than {name}, or "
                f"shows no brain. {check}"
            )
        usual_contrast = self.norms.contrast[channel]
        needed, max_gain = CONTRAST_SHARE * min(usual_contrast, MAX_USUAL_CONTRAST), MAX_GAIN
        if channel_contrast(name) == "flair" and name != anchor_channel(self.norms.channels):
            needed, max_gain = SECOND_FLAIR_CONTRAST, SECOND_FLAIR_GAIN
        other_contrast = usual_contrast >= MIN_USUAL_CONTRAST and contrast < needed
        if gain > max_gain:
            return (
                f"it correlates {gain:.2f} better with their mean {move} than with that mean as it lies, so it is not "
                f"registered to them{f', or is another modality than {name}. {check}' if other_contrast else '.'}"
            )
        if other_contrast:
            return (
                f"its tissue contrast correlates {contrast:.2f} with that of their mean, where a control has "
                f"{usual_contrast:.2f} and {needed:.2f} is needed, so it is another modality than {name}, or is not "
                f"registered to them. {check}"
            )
        return None

    def _fluid_fault(self, scan: Thumbnail, channel: int) -> str | None:
        """A T2 has the tissue contrast of a FLAIR. Only their fluid differs, and the scan's T1 shows where that is."""
        name, anchor = self.norms.channels[channel], anchor_channel(self.norms.channels)
        if (channel_contrast(name), channel_contrast(anchor)) != ("flair", "t1"):
            return None
        pair = channel, self.norms.channels.index(anchor)
        found, usual = (self._likeness.shared_fluid(each, pair) for each in (scan, self._thumbnail))
        if found < MIN_SHARED_FLUID and usual >= MIN_USUAL_FLUID:
            return (
                f"its fluid is not dark where that of its {anchor} is, as in a T2: they correlate {found:.2f} there, "
                f"where the controls have {usual:.2f} and {MIN_SHARED_FLUID:.2f} is needed. Check that it is a FLAIR."
            )
        return None


def _mean_name(index: int) -> str:
    return f"mean_{index}.nii.gz"


def _usual(thumbnails: Sequence[Thumbnail]) -> np.ndarray:
    """The median anatomy and contrast `[channels, 2]` of a control against the mean of the others."""
    total = sum(each.image.astype(np.float64) * each.brain for each in thumbnails)
    coverage = sum(each.brain.astype(np.float64) for each in thumbnails)

    def likeness(left_out: Thumbnail) -> list[tuple[float, float]]:
        weight = coverage - left_out.brain
        image = (total - left_out.image.astype(np.float64) * left_out.brain) / np.maximum(weight, 1e-6)
        others = Likeness(Thumbnail(image, weight / max(len(thumbnails) - 1, 1), left_out.voxel_size))
        return [(others.anatomy(left_out, index), others.contrast(left_out, index)) for index in range(len(image))]

    return np.median(np.nan_to_num([likeness(each) for each in thumbnails]), axis=0)
