"""The tables that a study's runs score once they are trained, and the record of what each run has done."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from uad_lightning.cohort.checks import file_faults
from uad_lightning.cohort.leaks import repeat_faults, reuse_faults
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.files import digest, read_json, write_json
from uad_lightning.io.images import image_digest
from uad_lightning.io.progress import log
from uad_lightning.processes.threads import thread_map
from uad_lightning.registration.outputs import image_paths
from uad_lightning.scoring.refusals import all_faults, lacks_label_settings

TIMINGS = "timings.json"


@dataclass(frozen=True)
class Scoring:
    """The test rows of `table`, to be scored into `folder` of each run. `key` changes when their files do.

    Raw scans are registered into `registrations`, once for all the runs.
    """

    table: str
    folder: str
    key: str = ""
    registrations: str | None = None
    pages: bool = True


def files_key(records: Sequence[ScanRecord]) -> str:
    def fingerprint(path: Path) -> str | None:
        with suppress(UserError, OSError):
            return image_digest(path)
        return None

    paths = [path for record in records for path in image_paths(record).values()]
    return digest([[[one.name, one.group, one.site] for one in records], list(thread_map(fingerprint, paths))])


def check_cohort_table(
    table: Path, records: Sequence[ScanRecord], used: Sequence[ScanRecord], reader: ScanReader
) -> None:
    """Raise, before any training, what would stop every run at this table. The runs learn from the `used` rows."""
    refusals = {one.name: faults for one, faults in zip(records, file_faults(records, reader), strict=True) if faults}
    files = thread_map(image_digest, {path for one in used for path in one.channels.values()})
    faults = [*reuse_faults(records, [one.participant_id for one in used], list(files)), *repeat_faults(records)]
    if faults or len(refusals) == len(records) or lacks_label_settings(records, refusals):
        raise_faults(table, [*faults, *all_faults(refusals)])
    for fault in all_faults(refusals):
        log.warning("A scan of %s will count as missed by every method: %s", table, fault)


@dataclass
class Timings:
    """What a run of a study took, in seconds.

    Attributes:
        training: By the timer of `trainer.max_time`. It is None without one, and for a method that has no optimiser.
        preparing: That, with reading the controls, fitting the detectors and calibrating them.
        scans: For each scored folder, what each scan took from its prepared image to its clusters.
        scored: The `key` of each `Scoring` that is done, by its folder.
    """

    hardware: str | None = None
    steps: int | None = None
    training: float | None = None
    preparing: float | None = None
    scans: dict[str, list[float]] = field(default_factory=dict)
    scored: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, run: Path) -> Self:
        return cls(**read_json(run / TIMINGS)) if (run / TIMINGS).is_file() else cls()

    def write(self, run: Path) -> None:
        write_json(run / TIMINGS, asdict(self))


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*:(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return " ".join(found[1].split())
    return platform.processor() or platform.machine()
