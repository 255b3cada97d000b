"""Reading back what `uad evaluate` wrote. Runs are read as plain JSON and YAML, so no class of theirs is loaded."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Self

import yaml

from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.files import digest, read_json
from uad_lightning.core.records import ScanRecord, file_stem
from uad_lightning.data.delimited import is_missing, read_delimited
from uad_lightning.data.reference import Reference
from uad_lightning.data.scans import ScanReader, scan_digest
from uad_lightning.data.table import read_table

# As in `runs` and `pipeline.results`, which take seconds to import.
FORMAT, RIVALS, RUN, IDENTITY = 1, ("blind", "mean-image"), "run.json", "results.json"
MAX_GUESSED_LABEL = 6
Cells = Mapping[str, str]


def read_cells(path: Path, *columns: str) -> list[Cells]:
    """The rows of one of our tables, which must have `columns`, each without its other missing cells."""
    sheet = read_delimited(path, columns[0])
    lacking = [name for name in columns if name not in sheet.header]
    raise_faults(path, (f"there is no {name} column. Restore the file, or write it again." for name in lacking))
    return [
        {name: cell for name, cell in row.cells.items() if name in columns or not is_missing(cell)}
        for row in sheet.rows
    ]


def number(row: Cells, column: str) -> float:
    """A cell's value, with 1 and 0 for a verdict. It is NaN if the cell is missing or infinite."""
    cell = row.get(column, "nan")
    try:
        value = float({"true": "1", "false": "0"}.get(cell, cell))
    except ValueError:
        raise UserError(f"{column} is {cell!r}, but a number was expected. Evaluate the run again.") from None
    return value if math.isfinite(value) else math.nan


def scan_name(row: Cells) -> str:
    return ScanRecord(row["participant_id"], {}, row.get("session_id")).name


def is_evaluated(folder: Path) -> bool:
    return (folder / IDENTITY).is_file() and (folder / "metrics.tsv").is_file()


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One results folder. `identity` is its `results.json`, and `rows` are those of `metrics.tsv`."""

    folder: Path
    identity: dict[str, Any]
    rows: list[Cells]

    @classmethod
    def open(cls, folder: Path) -> Self:
        identity = _stored(folder / IDENTITY)
        if identity.get("kind") != "evaluation":
            raise UserError(f"{folder} holds no evaluation, so nothing in it was measured. Use `uad evaluate`.")
        rows = read_cells(folder / "metrics.tsv", "participant_id", "detector")
        if not rows:
            raise UserError(f"{folder / 'metrics.tsv'} has no rows. Evaluate the run again.")
        return cls(folder, identity, rows)

    @cached_property
    def run(self) -> Path | None:
        """The run around the folder. A folder that was written elsewhere does not say where its run is."""
        for parent in self.folder.resolve().parents:
            if (parent / RUN).is_file():
                weights = {_stored(path).get("weights") for path in parent.glob("detectors/*/manifest.json")}
                own = self.identity.get("weights") in weights or (self.folder / "detectors").is_dir()
                return parent if own or not weights else None
        return None

    @cached_property
    def run_manifest(self) -> dict[str, Any]:
        return _stored(self.run / RUN) if self.run else {}

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's settings, or none if they cannot be read."""
        if self.run:
            with suppress(OSError, yaml.YAMLError):
                config = yaml.safe_load((self.run / "config.yaml").read_bytes())
                return config if isinstance(config, dict) else {}
        return {}

    @cached_property
    def detectors(self) -> dict[str, dict[str, Cells]]:
        """Each detector's rows, by scan."""
        detectors: dict[str, dict[str, Cells]] = {}
        for row in self.rows:
            detectors.setdefault(row["detector"], {})[scan_name(row)] = row
        return detectors

    @cached_property
    def label_rows(self) -> list[Cells]:
        """A row for each scan, detector and lesion label, where several labels are lesions."""
        path = self.folder / "label_metrics.tsv"
        return read_cells(path, "participant_id", "detector", "label") if path.is_file() else []

    @cached_property
    def pooled_rows(self) -> list[Cells]:
        """The rows of the summary that pool the pixels of 2D pictures."""
        path = self.folder / "summary.tsv"
        rows = read_cells(path, "detector", "scope") if path.is_file() else []
        return [row for row in rows if row["scope"].startswith("pooled")]

    @cached_property
    def scans(self) -> dict[str, Cells]:
        """Each scan's defined cells, whichever detector's row has them: for facts that belong to the scan."""
        scans: dict[str, dict[str, str]] = {}
        for row in self.rows:
            scans.setdefault(scan_name(row), {}).update(row)
        return dict(scans)

    @cached_property
    def digests(self) -> dict[str, str]:
        """The fingerprint that each scan had when it was scored, where its entry is still there."""
        entries = {name: self.folder / "reports" / f"{file_stem(name)}.json" for name in self.scans}
        return {name: read_json(path)["scan"] for name, path in entries.items() if path.is_file()}

    @cached_property
    def records(self) -> dict[str, ScanRecord]:
        """The rows of the subjects table that were scored, or none if that table is lost."""
        tables = [self.folder / "scans.tsv", *([self.run / "subjects.tsv"] if self.run else [])]
        channels = self.run_manifest.get("channels")
        for table in tables:
            with suppress(UserError):
                records = [record for record in read_table(table, channels) if record.name in self.scans]
                if records and not channels:
                    records = read_table(table, self._scored_channels(records[0]))
                return {record.name: record for record in records if record.name in self.scans}
        return {}

    def _scored_channels(self, record: ScanRecord) -> list[str]:
        """The table lists the run's channels first, then other images. The scan's fingerprint tells how many."""
        files = list(record.channels.items())
        with suppress(UserError):
            for count in range(1, len(files)):
                if scan_digest(replace(record, channels=dict(files[:count]))) == self.digests.get(record.name):
                    return list(dict(files[:count]))
        return list(record.channels)

    @cached_property
    def shared_mask(self) -> Path | None:
        """The brain mask that the run gave to scans without one."""
        if self.run and any(record.brain_mask is None for record in self.records.values()):
            with suppress(UserError):
                return Reference.load(self.run / "reference").shared_mask
        return None

    @cached_property
    def reader(self) -> ScanReader:
        """It leaves intensities as they are, and has the label settings that were evaluated.

        Only the digest of those is stored, and they may not be the run's.
        """
        data = self.config.get("data", {})
        reader = ScanReader("none", exclude_regions=tuple(data.get("exclude_regions", ())))
        for lesion, ignore in [(data.get("lesion_labels"), data.get("ignore_labels", [])), *_small_labels()]:
            if digest([lesion, ignore]) == self.identity.get("labels"):
                return replace(reader, lesion_labels=lesion and tuple(lesion), ignore_labels=tuple(ignore))
        return reader

    def manifest(self, detector: str) -> dict[str, Any]:
        """The fitted detector's manifest, or nothing if it is not at hand."""
        paths = [root / "detectors" / detector / "manifest.json" for root in (self.folder, self.run) if root]
        return next((_stored(path) for path in paths if path.is_file()), {})

    def map(self, detector: str, scan: str) -> Path:
        return self.folder / "maps" / detector / f"{file_stem(scan)}_anomaly.nii.gz"


def _stored(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict) or stored.get("format") not in range(1, FORMAT + 1):
        raise UserError(f"{path} is not ours, or is from a newer uad_lightning. Give another folder, or upgrade.")
    return stored


def _small_labels() -> Iterator[tuple[list[int] | None, list[int]]]:
    """Every way to make the first few labels lesions, ignored or unused."""
    for roles in product(range(3), repeat=MAX_GUESSED_LABEL):
        lesion, ignore = ([label for label, role in enumerate(roles, start=1) if role == kind] for kind in (1, 2))
        yield lesion or None, ignore
