"""A table with a column of another tool's maps: its rows, each scan's brain, and each map on its scan's grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from uad_lightning.cohort.columns import is_mask_name, is_scan_path
from uad_lightning.cohort.reference import Reference
from uad_lightning.cohort.scans import ScanReader, grid_fault
from uad_lightning.cohort.table import RESERVED_COLUMNS, read_table
from uad_lightning.core.channels import anchor_channel, channel_kind
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import Scan, ScanRecord, controls_in
from uad_lightning.io.delimited import column_key, read_delimited
from uad_lightning.io.images import is_picture_path, read_volume
from uad_lightning.io.masks import read_brain_mask
from uad_lightning.registration.inputs import RawScan
from uad_lightning.registration.sampling import Image
from uad_lightning.scoring.gaps import as_acquired, read_filled

MIN_COVERED = 0.8
"""A map on another grid that covers less of the brain is more likely to lie in another space."""
PARALLEL = 1e-3


@dataclass(frozen=True)
class MapTable:
    """`records` have the scans as their channels, or else the map. `maps` holds the files of those that have one."""

    records: list[ScanRecord]
    channels: list[str]
    maps: dict[str, Path]
    has_scans: bool

    @classmethod
    def read(cls, path: Path, column: str, channels: Sequence[str] | None) -> Self:
        """The maps are read as a channel, so that no name of their column can make them the truth."""
        header = read_delimited(path).header
        if column_key(column) in RESERVED_COLUMNS or column_key(column) not in map(column_key, header):
            free = [name for name in header if column_key(name) not in RESERVED_COLUMNS]
            raise UserError(f"--maps is {column!r}, but must name the column of maps in {path}: {', '.join(free)}.")
        records = read_table(path, [column], optional=[column])
        maps = {record.name: record.channels[column] for record in records if column in record.channels}
        if any(map(is_picture_path, maps.values())):
            raise UserError("--maps is for 3D maps of brain scans, but these are 2D pictures. Give NIfTI files.")
        if not (scans := list(channels or _scan_columns(records))):
            return cls([one for one in records if one.channels or one.split in ("test", None)], [column], maps, False)
        records = read_table(path, [*scans, column], optional=[column])
        records = [replace(one, channels={name: one.channels[name] for name in scans}) for one in records]
        return cls(records, scans, maps, True)


def _scan_columns(records: Sequence[ScanRecord]) -> list[str]:
    """Those that every row fills with a path. Beside a column that is named as a scan, others may be more maps."""
    full = [name for name in records[0].others if all(Path(one.others.get(name, "")).is_absolute() for one in records)]
    full = [name for name in full if not is_mask_name(name) and not is_picture_path(records[0].others[name])]
    named = [name for name in full if channel_kind(name) in ("t1", "mri", "pet") and "map" not in name.casefold()]
    return named or [name for name in full if is_scan_path(records[0].others[name])][:1]


@dataclass(frozen=True)
class Brains:
    """Finds the voxels that a run on the same table would score.

    The `reference` of its training controls gives a scan their shared mask, and tells which parts were not seen.
    `raw` scans are masked as `--register` masks them.
    """

    reader: ScanReader
    reference: Reference | None
    has_scans: bool
    raw: bool

    @classmethod
    def of(cls, table: MapTable, reader: ScanReader, raw: bool, scratch: Path) -> Self:
        if raw and reader.exclude_regions:
            raise UserError("data.exclude_regions needs scans in MNI space, and these are raw. Leave it out.")
        controls = controls_in(table.records, "train") if table.has_scans and not raw else []
        reference = Reference.build(controls, reader, scratch / "reference") if controls else None
        return cls(reader, reference, table.has_scans, raw)

    def scan(self, record: ScanRecord) -> Scan:
        if self.reference:
            return as_acquired(read_filled(self.reader, self.reference, self.reference.adopt(record)))
        if self.has_scans and not self.raw:
            return self.reader.scan(record)
        if self.has_scans:
            raw = RawScan.read(record)
            first, brain = next(iter(raw.channels.values())), raw.find_brain(anchor_channel(raw.channels))[0].image
            mask = brain.data if brain.grid.matches(first.grid) else brain.resample_mask(first.grid)
            return Scan(record.name, first.data[None], mask, first.grid, raw.file_grid)
        if record.brain_mask is None:
            raise UserError(
                f"{record.name} has neither a scan nor a brain_mask, so it is unknown which voxels are brain. "
                "Add one of those columns."
            )
        volume, (mask, grid) = read_volume(record.brain_mask), read_brain_mask(record.brain_mask)
        return Scan(record.name, volume.data[None], self.reader.kept(record, mask, grid), grid, volume.file_grid)


def is_binary(path: Path) -> bool:
    """Whether a map is a mask: all 0, and 1 or 255."""
    data = read_volume(path).data
    marked = data[(data != 0) & ~np.isnan(data)]
    return bool((marked == 1).all() or (marked == 255).all())


def read_map(path: Path, scan: Scan, binary: bool) -> tuple[np.ndarray, list[str]]:
    """The map `[z, y, x]` on the grid of `scan`, with NaN where it has no score, and what to warn of."""
    volume, notes = read_volume(path), []
    scores = np.where(np.isneginf(volume.data), np.nan, volume.data)
    scores[np.isposinf(scores)] = np.max(scores, where=np.isfinite(scores), initial=np.finfo(np.float32).min)
    if fault := grid_fault(path, volume.grid, f"the scan of {scan.name}", scan.grid, ""):
        image = Image(scores, volume.grid)
        covered = image.covers(scan.grid)
        theirs, ours = (one.affine[:3, :3] / one.voxel_size for one in (volume.grid, scan.grid))
        # A crop or another resolution keeps the axes. The same shape elsewhere is a header that was lost.
        alike = np.allclose(theirs, ours, atol=PARALLEL) and volume.grid.shape != scan.grid.shape
        if not alike or covered[scan.mask].mean() < MIN_COVERED:
            raise UserError(f"{fault}It may lie in another space, or have lost its header. Save it on the scan's grid.")
        known = Image(np.isfinite(scores).astype(np.float32), volume.grid).sample(
            scan.grid, order=int(not binary), fill=None
        )
        total = Image(np.nan_to_num(scores), volume.grid).sample(scan.grid, order=int(not binary), fill=None)
        scores = np.divide(total, known, out=np.full_like(total, np.nan), where=covered & (known >= 0.5))
        notes.append(f"Its map has {volume.grid}, and was resampled by its header, which must be in the scan's space.")
    if (unknown := np.isnan(scores[scan.mask]).mean()) == 1:
        raise UserError(f"{path} has no finite score inside the brain of {scan.name}. Make the map again.")
    if unknown and not binary:
        notes.append(f"Its map has no score in {100 * unknown:.2g}% of the brain, which is given the lowest.")
    return scores, notes
