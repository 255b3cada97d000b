"""Finding all that is wrong with a cohort before any long work starts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.geometry import Grid
from uad_lightning.core.progress import track
from uad_lightning.core.records import ScanRecord
from uad_lightning.core.threads import thread_map
from uad_lightning.data.images import image_digest, read_volume
from uad_lightning.data.scans import ScanReader, grid_fault, read_brain_mask


def check_scans(
    source: object,
    records: Sequence[ScanRecord],
    reader: ScanReader,
    grid: Grid | None = None,
    earlier_faults: Sequence[str] = (),
) -> Grid:
    """Read every scan and lesion mask in full, and raise all faults of `source` together, `earlier_faults` first.

    The scans must lie on `grid`, or without one on the commonest grid among them. That grid is returned.
    """
    faults = list(earlier_faults)
    grids: dict[Path, Grid] = {}
    outcomes = track(thread_map(partial(_inspect, reader), records), "Checking scans", len(records))
    for (scan_grid, scan_faults), record in zip(outcomes, records, strict=True):
        faults += scan_faults
        if scan_grid is not None:
            grids[next(iter(record.channels.values()))] = scan_grid
    reference = "the run"
    if grid is None and grids:
        example = _on_commonest_grid(grids)
        grid, reference = grids[example], f"the other scans, such as {example}"
    if grid is not None:
        faults += filter(None, (grid_fault(path, found, reference, grid) for path, found in grids.items()))
    raise_faults(source, faults)
    if grid is None:
        raise UserError(f"{source}: there are no scans to read. Add a row for each scan.")
    return grid


def training_faults(records: Sequence[ScanRecord]) -> list[str]:
    """What would let patients, or held-out data, into a model. Unreadable files are left to `check_scans`."""
    faults = []
    if any(record.group is None for record in records):
        faults.append(
            "there is no group column, but training must know who is healthy. "
            "Add a column called group, with control or patient in every row."
        )
    faults += [
        f"{record.name} is a patient in the {record.split} split, which must hold only controls. Move it to test."
        for record in records
        if record.group == "patient" and record.split in ("train", "calibration")
    ]
    return [*faults, *_participants_in_two_splits(records), *_files_in_two_splits(records)]


def reuse_faults(records: Sequence[ScanRecord], used_ids: Collection[str], used_digests: Collection[str]) -> list[str]:
    """Records that cannot be evaluated fairly, as the run used their participant or one of their files."""
    ids, digests = set(used_ids), set(used_digests)
    used = "was used to train, validate or calibrate this run, but evaluation needs unseen people"
    faults = [
        f"participant {record.participant_id} {used}. Remove their rows, or change the id if this is someone else."
        for record in records
        if record.participant_id in ids
    ]
    strangers = [record for record in records if record.participant_id not in ids]
    contents = _contents(strangers)
    faults += [
        f"{path} of {record.name} is identical to a file that {used}. Remove the row, or correct its path."
        for record in strangers
        for path in record.channels.values()
        if contents[path] in digests
    ]
    return list(dict.fromkeys(faults))


def _inspect(reader: ScanReader, record: ScanRecord) -> tuple[Grid | None, list[str]]:
    """The grid of a record's scan, if it can be read, and its faults."""
    try:
        scan = reader.scan(record)
    except UserError as error:
        # Reading stops at the first fault, so try each file alone for more. Repeats are dropped when they are raised.
        faults = [str(error)]
        for path in record.channels.values():
            faults += _faults_of(read_volume, path)
        if record.brain_mask:
            faults += _faults_of(read_brain_mask, record.brain_mask)
        if record.lesion:
            faults += _faults_of(reader.read_lesion_mask, record.lesion)
        return None, faults
    return scan.grid, _faults_of(reader.labels, record, scan)


def _faults_of(read: Callable[..., object], *arguments: object) -> list[str]:
    try:
        read(*arguments)
    except UserError as error:
        return [str(error)]
    return []


def _on_commonest_grid(grids: dict[Path, Grid]) -> Path:
    """The first file of the largest set whose grids match."""
    counts: dict[Path, int] = {}
    for path, grid in grids.items():
        first = next((other for other in counts if grid.matches(grids[other])), path)
        counts[first] = counts.get(first, 0) + 1
    return max(counts, key=counts.__getitem__)


def _participants_in_two_splits(records: Sequence[ScanRecord]) -> Iterator[str]:
    splits: dict[str, set[str]] = defaultdict(set)
    for record in records:
        if record.split:
            splits[record.participant_id].add(record.split)
    for participant, found in splits.items():
        if len(found) > 1:
            yield (
                f"participant {participant} is in the splits {' and '.join(sorted(found))}, but splits must not share "
                "people. Put all of their rows in one."
            )


def _files_in_two_splits(records: Sequence[ScanRecord]) -> Iterator[str]:
    contents = _contents(records)
    uses: dict[str, dict[str, str]] = defaultdict(dict)
    for record in records:
        for path in record.channels.values():
            if record.split:
                uses[contents[path]].setdefault(record.split, f"{path} ({record.name}, {record.split})")
    for by_split in uses.values():
        if len(by_split) > 1:
            yield (
                f"{' and '.join(by_split.values())} are the same file or identical copies, but splits must not share "
                "scans. Correct the paths, or keep one row."
            )


def _contents(records: Sequence[ScanRecord]) -> dict[Path, str]:
    """The digest of each channel file. One that cannot be read goes by its path."""

    def identify(path: Path) -> str:
        try:
            return image_digest(path)
        except UserError:
            return str(path)

    paths = list(dict.fromkeys(path for record in records for path in record.channels.values()))
    digests = list(track(thread_map(identify, paths), "Comparing files", len(paths)))
    return dict(zip(paths, digests, strict=True))
