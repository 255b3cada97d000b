"""Normalised scans, stacked in one memory-mapped file.

An entry is named after the bytes of its source files, the settings and the package version. So a changed file or
setting gives another entry, and none can go stale.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from uad_lightning.cohort.levelling import Leveller
from uad_lightning.cohort.scans import ScanReader, scan_digest
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan, ScanRecord
from uad_lightning.io.disk import require_room, write_array
from uad_lightning.io.files import atomic, digest, discard_drafts
from uad_lightning.io.locks import file_lock
from uad_lightning.io.progress import track
from uad_lightning.processes.threads import thread_map

ScanConsumer = Callable[[Iterator[Scan]], object]


def cached_cohort(
    records: Sequence[ScanRecord],
    reader: ScanReader,
    grid: Grid,
    folder: Path,
    on_read: ScanConsumer | None = None,
    leveller: Leveller | None = None,
) -> Cohort:
    """The scans of `records`, which all lie on `grid`. Of several processes, one builds the entry and the rest wait.

    If the scans must be read, they are also passed to `on_read`, which saves reading them twice.
    Levelled scans are a second entry, which is made from the first.
    """
    reader = reader.on(grid)
    key = digest([version("uad_lightning"), asdict(reader), list(thread_map(scan_digest, records))])
    entry = _made_once(folder, key, partial(_build, records, reader, grid, on_read))
    images = _images(entry)
    if leveller and leveller.channels:
        images = _images(_made_once(folder, digest([key, leveller.digest]), partial(_level, images, leveller)))
    patients = tuple(index for index, record in enumerate(records) if record.group == "patient")
    return Cohort(images, np.load(entry / "coverage.npy"), grid, tuple(records[0].channels), patients)


def _made_once(folder: Path, key: str, build: Callable[[Path], None]) -> Path:
    entry = folder / key[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with file_lock(entry.with_suffix(".lock")):
        if not entry.exists():
            discard_drafts(entry)
            try:
                with atomic(entry) as draft:
                    build(draft)
            except OSError:
                if not entry.exists():  # Where locks hold only within a node, another may have finished first.
                    raise
    return entry


def _images(entry: Path) -> np.ndarray:
    """Copy-on-write, because torch cannot wrap a read-only array."""
    return np.asarray(np.load(entry / "images.npy", mmap_mode="c"))


def _build(
    records: Sequence[ScanRecord], reader: ScanReader, grid: Grid, on_read: ScanConsumer | None, entry: Path
) -> None:
    coverage = np.zeros(grid.shape, dtype=np.int32)
    with _image_writer(entry, (len(records), grid.colours or len(records[0].channels), *grid.shape)) as write:

        def add(scan: Scan) -> Scan:
            write(scan.image)
            np.add(coverage, scan.mask, out=coverage)
            return scan

        scans = map(add, track(thread_map(reader.scan, records), "Caching scans", len(records)))
        if on_read:
            on_read(scans)
        deque(scans, maxlen=0)
    write_array(entry / "coverage.npy", coverage)


def _level(images: np.ndarray, leveller: Leveller, entry: Path) -> None:
    with _image_writer(entry, images.shape) as write:
        for image in track(images, "Levelling scans", len(images)):
            write(leveller.level(image))


@contextmanager
def _image_writer(entry: Path, shape: tuple[int, ...]) -> Iterator[Callable[[np.ndarray], object]]:
    """Written as a stream: through a memory map, a full disk would kill the process instead of raising."""
    remedy = "Make room, or set data.cache_dir to a folder on another disk."
    size = 4 * (math.prod(shape) + math.prod(shape[2:]))
    require_room(entry.parent, size, f"The cache of {shape[0]} scans", remedy)
    entry.mkdir()
    with (entry / "images.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        yield lambda image: file.write(np.ascontiguousarray(image, dtype="<f4").data)
