"""Reading back what `uad evaluate` wrote. No class of its run is loaded."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from uad_lightning.cohort.reference import Reference
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.cohort.table import read_table
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.delimited import is_missing, read_delimited
from uad_lightning.io.files import read_json
from uad_lightning.io.stored import (
    BY_LABEL,
    BY_SCAN,
    IDENTITY,
    REFERENCE,
    SCANS,
    SUBJECTS,
    SUMMARY,
    entry_path,
    map_path,
    read_versioned,
)
from uad_lightning.scoring.origin import READER, Origin
from uad_lightning.scoring.strata import strata_of
from uad_lightning.scoring.unscored import UNSCORED, by_label, missed_rows

Cells = Mapping[str, str]
ROUNDING = 1e-5
"""A number that is read back from a table may differ by this much from the one that was written."""


def read_cells(path: Path, *columns: str) -> list[Cells]:
    """The rows of one of our tables, which must have `columns`. Missing cells of other columns are left out."""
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


def read_unscored(folder: Path) -> list[Cells]:
    """The rows of `unscored.tsv`, which format 1 did not have."""
    return read_cells(folder / UNSCORED, "participant_id", "reason") if (folder / UNSCORED).is_file() else []


def _as_cells(row: Mapping[str, Any]) -> Cells:
    return {
        name: value if isinstance(value, str) else str(value).lower()
        for name, value in row.items()
        if value is not None
    }


def is_evaluated(folder: Path) -> bool:
    return (folder / IDENTITY).is_file() and (folder / BY_SCAN).is_file()


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One results folder. `identity` is its `results.json`, and `rows` are those of `metrics.tsv`."""

    folder: Path
    identity: dict[str, Any]
    rows: list[Cells]

    @classmethod
    def open(cls, folder: Path) -> Self:
        identity = read_versioned(folder / IDENTITY)
        if identity.get("kind") != "evaluation":
            raise UserError(f"{folder} holds no evaluation, so nothing in it was measured. Use `uad evaluate`.")
        rows = read_cells(folder / BY_SCAN, "participant_id", "detector")
        if not rows:
            raise UserError(f"{folder / BY_SCAN} has no rows. Mend what {UNSCORED} lists, and evaluate the run again.")
        return cls(folder, identity, rows)

    @cached_property
    def origin(self) -> Origin:
        return Origin.of(self.folder, self.identity)

    @property
    def registered(self) -> bool:
        """Whether its scans were raw, so that each map lies on its own scan's grid."""
        return bool(self.identity.get("registered"))

    @property
    def keeps_truth(self) -> bool:
        """Whether it holds the voxels that counted, which its table alone would not tell."""
        return self.registered or "maps" in self.identity

    @cached_property
    def run(self) -> Path | None:
        return self.origin.find_run(self.folder)

    @cached_property
    def detectors(self) -> dict[str, dict[str, Cells]]:
        """Each detector's rows, by scan."""
        detectors: dict[str, dict[str, Cells]] = {}
        for row in self.rows:
            detectors.setdefault(row["detector"], {})[scan_name(row)] = row
        return detectors

    @cached_property
    def mapped(self) -> list[str]:
        """The detectors that gave maps. Only they count clusters."""
        return list(dict.fromkeys(row["detector"] for row in self.rows if "clusters" in row))

    @cached_property
    def unscored(self) -> dict[str, Cells]:
        """The scans that were submitted and have no result. They are in neither `rows` nor `scans`."""
        return {scan_name(row): row for row in read_unscored(self.folder)}

    @property
    def submitted(self) -> set[str]:
        return {*self.scans, *self.unscored}

    @cached_property
    def missed(self) -> list[Cells]:
        """Rows like `rows` for the `unscored` scans, in which each patient counts as missed."""
        mapped = {name: name in self.mapped for name in self.detectors}
        outlined, judged = (any(column in row for row in self.rows) for column in ("threshold", "flagged"))
        rows = map(_as_cells, missed_rows(self.unscored.values(), mapped, outlined, judged))
        return [{name: row[name] for name in row if name in self.columns or name == "missed_labels"} for row in rows]

    @cached_property
    def columns(self) -> Sequence[str]:
        """Those of `metrics.tsv`. An older evaluation lacks some metrics, for its unscored scans as for the others."""
        return read_delimited(self.folder / BY_SCAN).header

    @cached_property
    def stratified(self) -> list[Cells]:
        """The `rows` and the `missed` ones, each with the strata that its scan is in."""
        rows = [*self.rows, *self.missed]
        return [{**row, **strata_of(self.records.get(scan_name(row)), number(row, "lesion_ml"))} for row in rows]

    @cached_property
    def missed_by_label(self) -> list[Cells]:
        """The same in the form of `label_rows`."""
        return list(map(_as_cells, by_label(self.missed)))

    @cached_property
    def label_rows(self) -> list[Cells]:
        """A row for each scan, detector and lesion label, where several labels are lesions."""
        path = self.folder / BY_LABEL
        return read_cells(path, "participant_id", "detector", "label") if path.is_file() else []

    @cached_property
    def pooled_rows(self) -> list[Cells]:
        """The rows of the summary that pool the pixels of 2D pictures."""
        path = self.folder / SUMMARY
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
        return {name: entry["scan"] for name, entry in self._entries.items()}

    @cached_property
    def truths(self) -> dict[str, set[str]]:
        """The `truth_digests` that each lesion mask had when it was scored. Format 1 stored none."""
        return {name: set(entry["truth"]) for name, entry in self._entries.items() if entry.get("truth")}

    @cached_property
    def _entries(self) -> dict[str, Any]:
        paths = {name: entry_path(self.folder, name) for name in self.scans}
        return {name: read_json(path) for name, path in paths.items() if path.is_file()}

    @cached_property
    def records(self) -> dict[str, ScanRecord]:
        """The rows of the subjects table that were scored, or none if that table is lost."""
        for table in [self.folder / SCANS, *([self.run / SUBJECTS] if self.run else [])]:
            with suppress(UserError):
                return {one.name: one for one in read_table(table, self.origin.channels) if one.name in self.scans}
        return {}

    @cached_property
    def shared_mask(self) -> Path | None:
        """The brain mask that the run gave to scans without one."""
        if self.run and any(record.brain_mask is None for record in self.records.values()):
            with suppress(UserError):
                return Reference.load(self.run / REFERENCE).shared_mask
        return None

    @cached_property
    def reader(self) -> ScanReader:
        """A reader with the evaluation's labels and excluded regions, which leaves intensities as they are."""
        settings: dict[str, Any] = {name: tuple(one) for name in READER if (one := self.origin.reader.get(name))}
        return ScanReader("none", **settings)

    def map(self, detector: str, scan: str) -> Path:
        return map_path(self.folder, detector, scan)
