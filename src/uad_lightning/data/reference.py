"""What a run remembers of its training controls, and the test of whether a new scan is like them."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.files import atomic, read_json, write_json
from uad_lightning.core.geometry import Grid, Volume
from uad_lightning.core.progress import track
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.core.threads import thread_map
from uad_lightning.data.images import read_volume, write_volume
from uad_lightning.data.likeness import Thumbnail, likeness
from uad_lightning.data.scans import ScanReader, read_brain_mask

SUMMARY, MASK = "reference.json", "brain_mask.nii.gz"
MAX_COMPARED = 32
"""How many controls are held, as thumbnails, to learn how alike controls are."""
MIN_USUAL = 0.3
"""Controls that correlate less than this with the mean of the others give no grounds to refuse a scan."""
MAX_USUAL = np.array([0.7, 0.6])
"""Simulated or warped controls are more alike than people are, and must not raise the bar."""
REQUIRED_SHARE = np.array([0.5, 0.3])
MAX_EXTRA_SIGNAL = 0.2
MAX_VOLUME_RATIO = 1.4

REGISTER = "Give the raw scan to `uad predict --register`, or prepare it like the controls with `uad preprocess`."


@dataclass(frozen=True)
class Norms:
    """The controls' median `likeness` `[channels][2]`, the range of their masks' voxel counts, and `Scan.beyond_mask`.

    `one_mask` says that all of them were given the same brain mask.
    """

    channels: list[str]
    likeness: list[list[float]]
    volumes: list[int]
    beyond_mask: list[float]
    one_mask: bool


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
        thumbnails, volumes, beyond, one_mask = [], [], [], True
        for record, scan in controls:
            if first is None:
                first, channels = scan, list(record.channels)
                total, coverage = np.zeros(scan.image.shape), np.zeros(scan.mask.shape, np.int32)
            total += scan.image
            coverage += scan.mask
            one_mask = one_mask and record.brain_mask is not None and np.array_equal(scan.mask, first.mask)
            volumes.append(int(np.count_nonzero(scan.mask)))
            beyond.append(scan.beyond_mask or (0.0,) * len(channels))
            if len(thumbnails) < MAX_COMPARED:
                thumbnails.append(Thumbnail.of(scan.image, scan.mask, scan.grid))
        if first is None:
            return None
        mask = coverage >= coverage.max() / 2
        means = (total * mask / np.maximum(coverage, 1)).astype(np.float32)
        extent = np.quantile(volumes, [0.1, 0.9]).astype(int).tolist()
        norms = Norms(channels, _usual(thumbnails).tolist(), extent, np.quantile(beyond, 0.9, 0).tolist(), one_mask)
        return cls(means, mask, first.grid, norms)

    @classmethod
    def build(cls, records: Sequence[ScanRecord], reader: ScanReader, folder: Path) -> Self:
        """Summarise `records`, which `check_scans` has passed, into `folder`. It names no subject."""
        scans = track(thread_map(reader.scan, records), "Averaging controls", len(records))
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
            grid, norms = Grid.from_json(stored["grid"]), Norms(**stored["norms"])
        except (FileNotFoundError, KeyError, TypeError) as error:
            raise UserError(
                f"{folder / SUMMARY} is missing or damaged, but it must describe the run's controls. "
                "Restore it from a copy, or train again."
            ) from error
        means = np.stack([read_volume(folder / _mean_name(index)).data for index in range(len(norms.channels))])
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

    def faults(self, record: ScanRecord, scan: Scan) -> list[str]:
        """Why the `scan` of an adopted `record`, on this grid, cannot be compared with the controls.

        A mirror image passes, as healthy brains are nearly symmetric.
        """
        usual = np.array(self.norms.likeness)
        judged = usual >= MIN_USUAL
        if not judged[:, 0].any():
            return []
        paths = list(record.channels.values())
        if fault := self._volume_fault(scan):
            return [f"{paths[0]} is unlike the controls: {fault}"]
        found = likeness(Thumbnail.of(scan.image, scan.mask, scan.grid), self._thumbnail)
        needed = np.where(judged & judged[:, :1], REQUIRED_SHARE * np.minimum(usual, MAX_USUAL), -np.inf)
        faults = [
            self._skull_fault(scan, index) or self._likeness_fault(index, found[index], needed[index])
            for index in range(len(paths))
        ]
        return [f"{path} is unlike the controls: {fault}" for path, fault in zip(paths, faults, strict=True) if fault]

    @cached_property
    def _thumbnail(self) -> Thumbnail:
        return Thumbnail.of(self.means, self.mask, self.grid)

    def _volume_fault(self, scan: Scan) -> str | None:
        (low, high), volume = self.norms.volumes, np.count_nonzero(scan.mask)
        if low / MAX_VOLUME_RATIO <= volume <= high * MAX_VOLUME_RATIO:
            return None
        cause = "the skull was left on" if volume > high else "part of the brain is missing"
        return (
            f"its brain (its brain_mask, or else all that is not zero) is {volume / self.mask.sum():.2f} times the "
            f"size of theirs, so {cause}, or it is not registered to them. {REGISTER}"
        )

    def _skull_fault(self, scan: Scan, channel: int) -> str | None:
        """A mask of the scan's own is trusted to remove the skull. The controls' mask only hides that it is there."""
        found, usual = scan.beyond_mask[channel] if scan.beyond_mask else 0.0, self.norms.beyond_mask[channel]
        hidden = self.norms.one_mask and np.array_equal(scan.mask, self.mask)
        if not hidden or usual > MAX_EXTRA_SIGNAL or found <= usual + MAX_EXTRA_SIGNAL:
            return None
        return (
            f"outside their brain mask it has tissue of {found:.0%} of the brain's volume, where they have "
            f"{usual:.0%}, so the skull was left on, or it is not registered to them. {REGISTER}"
        )

    def _likeness_fault(self, channel: int, found: np.ndarray, needed: np.ndarray) -> str | None:
        if np.all(found >= needed):
            return None
        name, failed = self.norms.channels[channel], int(np.argmax(found < needed))
        subject, cause = (
            ("anatomy", f"it is not registered to them, or is not a {name} image of a brain"),
            ("tissue contrast", f"it is another modality than {name}, or is not registered to them"),
        )[failed]
        return (
            f"its {subject} correlates {found[failed]:.2f} with their mean {name}, where a control has "
            f"{self.norms.likeness[channel][failed]:.2f} and {needed[failed]:.2f} is needed, so {cause}. "
            f"Check the modality{' and the order of the channels' if len(self.means) > 1 else ''}. {REGISTER}"
        )


def _mean_name(index: int) -> str:
    return f"mean_{index}.nii.gz"


def _usual(thumbnails: Sequence[Thumbnail]) -> np.ndarray:
    """The median likeness `[channels, 2]` of a control to the mean of the others, which is 0 if there are none."""
    total = sum(each.image.astype(np.float64) * each.brain for each in thumbnails)
    coverage = sum(each.brain.astype(np.float64) for each in thumbnails)

    def others(left_out: Thumbnail) -> Thumbnail:
        weight = coverage - left_out.brain
        image = (total - left_out.image.astype(np.float64) * left_out.brain) / np.maximum(weight, 1e-6)
        return Thumbnail(image, weight / max(len(thumbnails) - 1, 1), left_out.voxel_size)

    return np.median([likeness(each, others(each)) for each in thumbnails], axis=0)
