"""Finding all that is wrong with a cohort before any long work starts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from uad_lightning.cohort.copies import sketch
from uad_lightning.cohort.prepared import is_only_scored, other_grid_remedy, preparation_faults, unlike_remedy
from uad_lightning.cohort.reference import Reference
from uad_lightning.cohort.scans import ScanReader, grid_fault, holds_picture, read_channels
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.core.wording import for_trained_run
from uad_lightning.io.disk import lack_of_room
from uad_lightning.io.frames import ALL_FRAMES
from uad_lightning.io.images import image_digest, is_picture_path, read_grids, read_volume
from uad_lightning.io.masks import read_brain_mask, read_tissue_map
from uad_lightning.io.pictures import read_values
from uad_lightning.io.progress import log, track
from uad_lightning.processes.threads import thread_map

K = TypeVar("K")

SAMPLED, GRID_VOTERS = 32, 9
"""How many controls make the mean that a cohort is checked against, and how many of those choose its grid."""


def check_scans(
    source: object,
    records: Sequence[ScanRecord],
    reader: ScanReader,
    table_faults: Callable[[], Sequence[str]] = list,
    reference: Reference | None = None,
) -> Grid:
    """Read every scan and label image in full, and raise all faults of `source` together, `table_faults` first.

    Those are asked for after the reading, which leaves the sketches by which they find copies.
    The scans must lie on the commonest grid among them, which is returned. For pictures, it has colour if any that may
    be trained on has.
    With a `reference`, which must have adopted the records, they must also be like its controls.
    A patient whom `uad preprocess` could not prepare is no fault here, and is listed when the test scans are scored.
    """
    unprepared = {record.name: fault for record in records for fault in preparation_faults(record)}
    waived = [record.name for record in records if record.name in unprepared and is_only_scored(record)]
    if waived:
        log.warning("`uad preprocess` failed on these scans, which will be unscored: %s.", ", ".join(waived))
    faults = [
        f"{name}: {fault} Mend it, or delete its row." for name, fault in unprepared.items() if name not in waived
    ]
    records = [record for record in records if record.name not in unprepared]
    grids: dict[Path, Grid] = {}
    colours, grid = 1, None
    for (scan_grid, found), record in zip(_inspect_all(records, reader, reference, False), records, strict=True):
        faults += found
        if scan_grid is not None:
            grids[next(iter(record.channels.values()))] = scan_grid
            if record.split in ("train", None) and record.group != "patient":
                colours = max(colours, scan_grid.colours)
    if grids:
        example = _on_commonest_grid(grids)
        grid, owner = grids[example], f"the other scans, such as {example}"
        if grid.is_picture:
            grid = replace(grid, colours=3 if reader.colour == "rgb" else colours)
        faults += filter(None, (grid_fault(path, found, owner, grid) for path, found in grids.items()))
    raise_faults(source, [*table_faults(), *faults])
    if grid is None:
        raise UserError(f"{source}: there are no scans to read. Add a row for each scan.")
    return grid


def scan_faults(
    records: Sequence[ScanRecord], reader: ScanReader, grid: Grid, reference: Reference | None
) -> Iterator[list[str]]:
    """The faults of each record, for a trained run on `grid`."""
    for (own, faults), record in zip(_inspect_all(records, reader, reference, True), records, strict=True):
        elsewhere = _off_run(next(iter(record.channels.values())), own, grid) if own else None
        found = [*faults, *filter(None, [elsewhere]), *_original_faults(record)]
        yield list(dict.fromkeys(map(for_trained_run, found)))


def file_faults(records: Sequence[ScanRecord], reader: ScanReader | None = None) -> Iterator[list[str]]:
    """For scans that may lie on any grids: why each record's files cannot be read. A `reader` checks labels too."""

    def check(record: ScanRecord) -> list[str]:
        paths = filter(None, (*record.channels.values(), record.brain_mask, record.tissue))
        faults = [fault for path in paths for fault in _faults_of(path, read_volume, path, ALL_FRAMES)]
        if record.lesion:
            faults += _faults_of(record.lesion, reader.read_lesion_mask if reader else read_volume, record.lesion)
        return [*faults, *_original_faults(record)]

    return thread_map(check, records)


def check_files(source: object, records: Sequence[ScanRecord]) -> None:
    """Raise all the `file_faults` together."""
    raise_faults(source, (fault for faults in file_faults(records) for fault in faults))


@contextmanager
def as_fault_of(subject: object) -> Iterator[None]:
    """Make any failure to read or score one scan a `UserError`, so that it need not stop the others."""
    try:
        yield
    except Exception as error:
        if isinstance(error, UserError) or lack_of_room(error):
            raise
        remedy = "Use a machine with more memory" if isinstance(error, MemoryError) else "Check the scan in a viewer"
        raise UserError(f"{subject}: the work on it stopped with {type(error).__name__}: {error}. {remedy}.") from error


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
    if records and all(map(holds_picture, records)):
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


def _off_run(path: Path, own: Grid, grid: Grid) -> str | None:
    return grid_fault(path, own, "the run", grid, other_grid_remedy(path))


def _inspect_all(
    records: Sequence[ScanRecord], reader: ScanReader, reference: Reference | None, has_run: bool
) -> Iterable[tuple[Grid | None, list[str]]]:
    def inspect(record: ScanRecord) -> tuple[Grid | None, list[str]]:
        try:
            with as_fault_of(record.name):
                return _inspect(reader, reference, has_run, record)
        except UserError as error:
            return None, [str(error)]

    return track(thread_map(inspect, records), "Checking scans", len(records))


def _inspect(
    reader: ScanReader, reference: Reference | None, has_run: bool, record: ScanRecord
) -> tuple[Grid | None, list[str]]:
    """The grid of a record's scan, if it can be read, and its faults."""
    try:
        volumes = read_channels(record)
        scan = reader.whole.scan(record, volumes)
    except UserError as error:
        if reference is not None and record.brain_mask and record.brain_mask == reference.shared_mask:
            # The user never named this mask, so a scan on another grid is told so without it.
            grid, faults = _inspect(reader, None, has_run, replace(record, brain_mask=None))
            if grid is None or not grid.matches(reference.grid):
                return grid, faults
        # Reading stops at the first fault, so try each file alone for more. Repeats are dropped when they are raised.
        faults = [str(error)]
        for path in record.channels.values():
            faults += _faults_of(path, read_values, path)
        masks = {"brain_mask": read_brain_mask, "lesion": reader.read_lesion_mask, "tissue": read_tissue_map}
        for column, read in masks.items():
            if mask := getattr(record, column):
                faults += _faults_of(mask, read, mask)
        return None, faults
    for path, volume in zip(record.channels.values(), volumes, strict=False):
        sketch(path, volume.data)
    faults = _faults_of(record.lesion, reader.labels, record, scan)
    faults += _faults_of(record.tissue, reader.tissue, record, scan)
    faults += _faults_of(record.name, reader.kept, record, scan.mask, scan.grid)
    if reference is not None and scan.grid.matches(reference.grid) and len(scan.image) == len(reference.means):
        remedy = unlike_remedy(next(iter(record.channels.values())), has_run)
        faults += reference.faults(record, scan, remedy)
    return scan.grid, faults


def _original_faults(record: ScanRecord) -> list[str]:
    """The `healthy` file is decoded only for a reconstruction, but it must be there."""
    return _faults_of(record.healthy, image_digest, record.healthy) if record.healthy else []


def _faults_of(subject: object, read: Callable[..., object], *arguments: object) -> list[str]:
    try:
        with as_fault_of(subject):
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
