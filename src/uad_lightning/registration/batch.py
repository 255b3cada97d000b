"""Preparing many scans in worker processes, each at most once."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import joblib  # type: ignore[import-untyped, unused-ignore]
import numpy as np

from uad_lightning.cohort.prepared import ACQUIRED, OWN_MASK, RECEIPT, SCANS
from uad_lightning.core.channels import anchor_channel
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.disk import lack_of_room
from uad_lightning.io.files import digest, flush, read_json, write_json
from uad_lightning.io.images import image_digest, read_timing, write_volume
from uad_lightning.io.progress import log
from uad_lightning.io.tsv import write_tsv
from uad_lightning.processes.orphans import end_with
from uad_lightning.registration.inputs import RawScan
from uad_lightning.registration.new_scan import field_of_view
from uad_lightning.registration.outputs import image_paths, placed_in, write_images
from uad_lightning.registration.quality import Quality
from uad_lightning.registration.recipe import Recipe
from uad_lightning.registration.steps import Target, prepare

BYTES_PER_JOB = 2 * 2**30


@dataclass(frozen=True)
class Done:
    """A prepared scan. `lost_lesion` says that its lesions were too small to fill a voxel of the new grid."""

    record: ScanRecord
    quality: Quality
    mask_source: str
    lost_lesion: bool


@dataclass(frozen=True)
class Failed:
    name: str
    reason: str


def prepare_all(
    records: Sequence[ScanRecord], target: Target, recipe: Recipe, out: Path, jobs: int | None, one_mask: bool = False
) -> Iterator[Done | Failed]:
    """Each record's outcome, in order. joblib's workers, unlike multiprocessing's, do not rerun the caller's script.

    With `one_mask`, each scan is given the target's brain mask in place of its own. A target with the scans'
    own contrast is a run's, so what the run needs to find their gaps is kept too.
    """
    jobs, command = min(jobs or _affordable_jobs(), len(records)), os.getpid()
    pool = joblib.Parallel(jobs, backend="loky", return_as="generator", batch_size=1, max_nbytes=None)
    try:
        yield from pool(joblib.delayed(_attempt)(record, target, recipe, out, one_mask, command) for record in records)
    except BrokenExecutor as error:
        raise UserError(
            "A worker was killed, most likely for lack of memory. Repeat the command with fewer --jobs: "
            "the scans that are done will be kept."
        ) from error


def _affordable_jobs() -> int:
    """One for each core, as far as the memory goes."""
    cores = int(joblib.cpu_count())
    if not hasattr(os, "sysconf"):
        return cores
    return max(1, min(cores, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // BYTES_PER_JOB))


@cache
def _serve(command: int) -> None:
    """joblib's workers would outlive a killed command, and go on with the scans that they were sent."""
    end_with(command)


def _attempt(
    record: ScanRecord, target: Target, recipe: Recipe, out: Path, one_mask: bool, command: int
) -> Done | Failed:
    _serve(command)
    try:
        return _prepare_once(record, target, recipe, _folder_of(record, out), one_mask)
    except UserError as error:
        return Failed(record.name, str(error))
    except Exception as error:  # one odd scan must not stop hours of work on the others
        if lack_of_room(error):
            raise
        return Failed(record.name, f"preprocessing stopped with {type(error).__name__}: {error}")


def _folder_of(record: ScanRecord, out: Path) -> Path:
    """The prefix keeps an id such as ".." inside `out`."""
    return out / SCANS / f"scan-{record.file_stem}"


def record_failure(record: ScanRecord, reason: str, out: Path) -> ScanRecord:
    """Leave the `reason` where the scan's images belong, and return a row that leads there.

    The row keeps its raw lesion mask, which tells an evaluation what was missed.
    """
    folder = _folder_of(record, out)
    write_json(folder / RECEIPT, {"inputs": None, "failure": reason})
    return replace(placed_in(folder, record), lesion=record.lesion)


def _prepare_once(record: ScanRecord, target: Target, recipe: Recipe, folder: Path, one_mask: bool) -> Done:
    key = digest({column: image_digest(path) for column, path in image_paths(record).items()})
    placed, receipt = placed_in(folder, record), folder / RECEIPT
    whole = all(path.is_file() for path in (receipt, *image_paths(placed).values()))
    if not whole or read_json(receipt)["inputs"] != key:
        receipt.unlink(missing_ok=True)
        scan = RawScan.read(record, recipe.time_window)
        prepared = prepare(scan, anchor_channel(record.channels), target, recipe)
        images, grid = prepared.images, target.image.grid
        write_images(folder, record, {**images, "brain_mask": target.mask} if one_mask else images, grid)
        if target.own_contrast:
            write_volume(folder / OWN_MASK, images["brain_mask"], grid, dtype=np.uint8)
            write_volume(folder / ACQUIRED, field_of_view(scan, prepared.transforms, grid), grid, dtype=np.uint8)
        prepared.transforms.save(folder)
        lesion = scan.companions.get("lesion")
        lost = bool(lesion and lesion.image.data.any() and not prepared.images["lesion"].any())
        facts = {"quality": asdict(prepared.quality), "mask_source": prepared.mask_source, "lost_lesion": lost}
        timing = next(filter(None, map(read_timing, record.channels.values())), None)
        facts |= {"minutes": timing.minutes} if timing else {}
        flush(folder)
        write_json(receipt, {"inputs": key, "poor": prepared.quality.poor, **facts})
    stored = read_json(receipt)
    return Done(placed, Quality(**stored["quality"]), stored["mask_source"], stored["lost_lesion"])


def write_quality(path: Path, done: Sequence[Done], keep_lesions: str) -> None:
    """Write the table of registration quality, and warn of poor scans. `keep_lesions` is advice for lost lesions."""
    rows = [
        {
            "participant_id": scan.record.participant_id,
            "session_id": scan.record.session_id,
            **vars(scan.quality),
            "mask_source": scan.mask_source,
            "poor": scan.quality.poor,
        }
        for scan in done
    ]
    write_tsv(path, rows)
    if poor := [scan.record.name for scan in done if scan.quality.poor]:
        log.warning("Poorly registered: %s. Look at these scans before using them; see %s.", ", ".join(poor), path)
    if lost := [scan.record.name for scan in done if scan.lost_lesion]:
        log.warning("No lesion fills a voxel of the new grid in: %s. %s", ", ".join(lost), keep_lesions)
