"""Finding all that is wrong with a cohort before any long work starts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.geometry import Grid
from uad_lightning.core.progress import track
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.core.threads import thread_map
from uad_lightning.data.copies import sketch
from uad_lightning.data.images import is_picture_path, read_grids, read_volume
from uad_lightning.data.masks import read_brain_mask, read_tissue_map
from uad_lightning.data.pictures import read_picture
from uad_lightning.data.reference import REGISTER, Reference
from uad_lightning.data.scans import RESAMPLE, ScanReader, grid_fault, read_channels

K = TypeVar("K")

SAMPLED, GRID_VOTERS = 32, 9
"""How many controls make the mean that a cohort is checked against, and how many of those choose its grid."""


def check_scans(
    source: object,
    records: Sequence[ScanRecord],
    reader: ScanReader,
    grid: Grid | None = None,
    table_faults: Callable[[], Sequence[str]] = list,
    reference: Reference | None = None,
) -> Grid:
    """Read every scan and label image in full, and raise all faults of `source` together, `table_faults` first.

    Those are asked for after the reading, which leaves the sketches by which they find copies.
    The scans must lie on `grid`, or without one on the commonest grid among them. That grid is returned.
    For pictures, it has colour if any that may be trained on has.
    With a `reference`, which must have adopted the records, they must also be like its controls.
    """
    faults: list[str] = []
    grids: dict[Path, Grid] = {}
    colours = 1
    outcomes = track(thread_map(partial(_inspect, reader, reference), records), "Checking scans", len(records))
    for (scan_grid, scan_faults), record in zip(outcomes, records, strict=True):
        faults += scan_faults
        if scan_grid is not None:
            grids[next(iter(record.channels.values()))] = scan_grid
            if record.split in ("train", None) and record.group != "patient":
                colours = max(colours, scan_grid.colours)
    owner, remedy = "the run", REGISTER
    if grid is None and grids:
        example = _on_commonest_grid(grids)
        grid, owner, remedy = grids[example], f"the other scans, such as {example}", RESAMPLE
        if grid.is_picture:
            grid = replace(grid, colours=3 if reader.colour == "rgb" else colours)
    if grid is not None:
        faults += filter(None, (grid_fault(path, found, owner, grid, remedy) for path, found in grids.items()))
    raise_faults(source, [*table_faults(), *faults])
    if grid is None:
        raise UserError(f"{source}: there are no scans to read. Add a row for each scan.")
    return grid


def check_files(source: object, records: Sequence[ScanRecord]) -> None:
    """For scans that may lie on any grids: raise together the faults of all the files that cannot be read."""
    paths = [path for one in records for path in (*one.channels.values(), one.brain_mask, one.tissue, one.lesion)]
    found = thread_map(partial(_faults_of, read_volume), dict.fromkeys(filter(None, paths)))
    raise_faults(source, (fault for faults in found for fault in faults))


def require_volumes(records: Sequence[ScanRecord], command: str) -> None:
    """Refuse pictures, for a `command` that has no meaning for them."""
    if path := next((path for one in records for path in one.channels.values() if is_picture_path(path)), None):
        raise UserError(
            f"{command} is for 3D brain scans, but {path} is a 2D picture. Leave it out: pictures are resized to "
            "data.image_size as they are read."
        )


def own_reference(records: Sequence[ScanRecord], reader: ScanReader) -> Reference | None:
    """What a cohort's own controls look like, from a sample of them, or of all its rows if it names no controls.

    Unreadable scans and those on other grids are left out, for `check_scans` to report. Pictures have none.
    """
    if records and all(is_picture_path(path) for record in records for path in record.channels.values()):
        return None
    reader = reader.whole
    controls = [record for record in records if record.group == "control"] or records
    sample = (
        [controls[index * len(controls) // SAMPLED] for index in range(SAMPLED)] if controls[SAMPLED:] else controls
    )
    grids = _grids(sample[:GRID_VOTERS]) or _grids(records)
    return Reference.of(_readable(sample, reader, grids[_on_commonest_grid(grids)])) if grids else None


def _grids(records: Sequence[ScanRecord]) -> dict[str, Grid]:
    """By name, the grid in the header of each record's first channel, if that is a volume's and can be read."""
    grids = {}
    for record in records:
        with suppress(UserError):
            grids[record.name] = read_grids(next(iter(record.channels.values())))[0]
    return grids


def _readable(records: Sequence[ScanRecord], reader: ScanReader, grid: Grid) -> Iterator[tuple[ScanRecord, Scan]]:
    """The records whose scans can be read and lie on `grid`."""

    def read(record: ScanRecord) -> Scan | None:
        try:
            return reader.scan(record)
        except UserError:
            return None

    scans = track(thread_map(read, records), "Averaging controls", len(records))
    for scan, record in zip(scans, records, strict=True):
        if scan is not None and scan.grid.matches(grid):
            yield record, scan


def _inspect(reader: ScanReader, reference: Reference | None, record: ScanRecord) -> tuple[Grid | None, list[str]]:
    """The grid of a record's scan, if it can be read, and its faults."""
    try:
        volumes = read_channels(record)
        scan = reader.whole.scan(record, volumes)
    except UserError as error:
        if reference is not None and record.brain_mask and record.brain_mask == reference.shared_mask:
            # The user never named this mask, so a scan on another grid is told so without it.
            grid, faults = _inspect(reader, None, replace(record, brain_mask=None))
            if grid is None or not grid.matches(reference.grid):
                return grid, faults
        # Reading stops at the first fault, so try each file alone for more. Repeats are dropped when they are raised.
        faults = [str(error)]
        for path in record.channels.values():
            faults += _faults_of(read_picture if is_picture_path(path) else read_volume, path)
        if record.brain_mask:
            faults += _faults_of(read_brain_mask, record.brain_mask)
        if record.lesion:
            faults += _faults_of(reader.read_lesion_mask, record.lesion)
        if record.tissue:
            faults += _faults_of(read_tissue_map, record.tissue)
        return None, faults
    for path, volume in zip(record.channels.values(), volumes, strict=False):
        sketch(path, volume.data)
    faults = _faults_of(reader.labels, record, scan) + _faults_of(reader.tissue, record, scan)
    faults += _faults_of(reader.kept, record, scan.mask, scan.grid)
    if reference is not None and scan.grid.matches(reference.grid) and len(scan.image) == len(reference.means):
        faults += reference.faults(record, scan)
    return scan.grid, faults


def _faults_of(read: Callable[..., object], *arguments: object) -> list[str]:
    try:
        read(*arguments)
    except UserError as error:
        return [str(error)]
    return []


def _on_commonest_grid(grids: dict[K, Grid]) -> K:
    """The first key of the largest set whose grids match."""
    counts: dict[K, int] = {}
    for path, grid in grids.items():
        first = next((other for other in counts if grid.matches(grids[other])), path)
        counts[first] = counts.get(first, 0) + 1
    return max(counts, key=counts.__getitem__)
