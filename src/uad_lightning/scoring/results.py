"""The folder that `evaluate` and `predict` write: who may write to it, and its tables."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from uad_lightning.cohort.columns import CARRIED, without_unused_columns
from uad_lightning.cohort.scans import ScanReader, scan_digest
from uad_lightning.cohort.table import write_table
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord, file_stem
from uad_lightning.io.delimited import column_key
from uad_lightning.io.files import DRAFT, digest, read_json, write_json
from uad_lightning.io.locks import lock
from uad_lightning.io.outputs import OutputFolder
from uad_lightning.io.progress import log
from uad_lightning.io.stored import (
    BY_LABEL,
    BY_SCAN,
    DETECTOR_FOLDER,
    FORMAT,
    IDENTITY,
    MANIFEST,
    SCANS,
    SUMMARY,
    WORK,
    entry_path,
    map_path,
    mask_path,
    read_versioned,
)
from uad_lightning.io.tsv import write_tsv
from uad_lightning.processes.threads import thread_map
from uad_lightning.runs.folder import Run
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.evaluations import read_unscored, scan_name
from uad_lightning.scoring.forms import VolumeForm, form_of
from uad_lightning.scoring.native_truth import TRUTH_FOLDER
from uad_lightning.scoring.origin import Origin, other_writer, writer
from uad_lightning.scoring.refusals import Refusals, all_faults
from uad_lightning.scoring.scorer import Scorer
from uad_lightning.scoring.summaries import SUMMARY_KEYS, rows_of, summary_of
from uad_lightning.scoring.unscored import COLUMNS, UNSCORED, by_label, missed_lesions, missed_rows, unscored_row

Kind = Literal["evaluation", "prediction"]

OWN_NAMES = (
    BY_SCAN,
    SUMMARY,
    "clusters.tsv",
    SCANS,
    BY_LABEL,
    UNSCORED,
    "report.html",
    "reports",
    "maps",
    "masks",
    TRUTH_FOLDER,
    "reconstructions",
    DETECTOR_FOLDER,
    MANIFEST,
)


def read_entry(path: Path) -> dict[str, Any] | None:
    """None if it is missing or cut short. A scan's files are not synced to the disk, which would slow scoring."""
    try:
        return dict(read_json(path))
    except (FileNotFoundError, UserError):
        return None


def about(record: ScanRecord) -> dict[str, str | None]:
    """The first cells of a scan's rows."""
    carried = {column_key(name): text for name, text in record.others.items() if column_key(name) in CARRIED}
    return {name: getattr(record, name) for name in ("participant_id", "session_id", "group", "site")} | carried


def fingerprints(records: Sequence[ScanRecord], refused: Collection[str] = ()) -> dict[str, str]:
    """Each scan's digest by its name, or "" if it is `refused` or cannot be read."""

    def fingerprint(record: ScanRecord) -> str:
        with suppress(UserError):
            return "" if record.name in refused else scan_digest(record)
        return ""

    return {record.name: scan for record, scan in zip(records, thread_map(fingerprint, records), strict=True)}


@dataclass(frozen=True)
class Results:
    """The rows of `folder`'s `metrics.tsv`, `summary.tsv`, `clusters.tsv`, `label_metrics.tsv` and `unscored.tsv`.

    `warnings` are the doubts on each scan's page, by its name. `refusals` are the faults of this command's own scans.
    """

    folder: Path
    rows: list[dict[str, Any]]
    summary: list[dict[str, Any]]
    clusters: list[dict[str, Any]]
    label_rows: list[dict[str, Any]] = field(default_factory=list)
    unscored: list[dict[str, Any]] = field(default_factory=list)
    warnings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    refusals: Refusals = field(default_factory=dict)

    def complete(self, submitted: int) -> Self:
        """These results, if all the `submitted` scans were scored. Otherwise an `UnscoredError` that holds them."""
        scored = f"{submitted - len(self.refusals)} of {submitted} scans are scored in {self.folder}"
        try:
            raise_faults(f"The input ({scored})", all_faults(self.refusals))
        except UserError as faults:
            error = UnscoredError(str(faults))
            error.results = self
            raise error from None
        return self


class UnscoredError(UserError):
    """Some scans could not be scored. All is written, and `results` holds what the command would have returned."""

    results: Results


@dataclass(frozen=True)
class ResultsFolder:
    """An evaluation is of one cohort, which may grow. Predictions add up, scan by scan.

    `scans` holds the digest of each scan that this command was given, or "" if that cannot stand for a result.
    Without `images`, nothing is written that shows a scan: no page of its own, no preview and no reconstruction.
    """

    path: Path
    kind: Kind
    scans: dict[str, str]
    form: VolumeForm = field(default_factory=VolumeForm)
    images: bool = True

    @classmethod
    def claim(
        cls,
        path: Path,
        kind: Kind,
        run: Run,
        weights: Weights,
        records: Sequence[ScanRecord],
        refused: Collection[str] = (),
    ) -> Self:
        """Refuses a folder in which these results would replace others. The `refused` scans will replace nothing."""
        folder = cls(path, kind, fingerprints(records, refused), form_of(run.grid))
        folder.take({"weights": weights.digest}, run.reader, run.config.evaluation.false_alarm_rate, run)
        return folder

    def list_scans(self, records: Sequence[ScanRecord]) -> None:
        """Write an evaluation's `scans.tsv`. Call this with the folder locked, which `claim` does not do."""
        if self.kind == "evaluation":
            write_table(self.path / SCANS, list(map(without_unused_columns, records)))

    @property
    def cluster_columns(self) -> tuple[str, ...]:
        place = self.form.place_columns
        return "participant_id", "session_id", "detector", "rank", *place, "peak_score", "mean_score", "above_threshold"

    def map(self, detector: str, name: str) -> Path:
        return map_path(self.path, detector, name)

    def mask(self, detector: str, name: str) -> Path:
        return mask_path(self.path, detector, name)

    def reconstruction(self, name: str, channel: str) -> Path:
        return self.path / "reconstructions" / f"{file_stem(name)}_{file_stem(channel)}.{self.form.suffix}"

    def page(self, name: str) -> Path:
        return self.path / "reports" / f"{file_stem(name)}.html"

    def picture(self, name: str) -> Path:
        return self.path / WORK / f"{file_stem(name)}.png"

    def entry(self, name: str) -> Path:
        return entry_path(self.path, name)

    def collect(self, scorer: Scorer, records: Sequence[ScanRecord], refusals: Refusals) -> Results:
        """`gather`, for what a run's detectors found."""
        mapped, outlined = {name: name in scorer.mapped for name in scorer.names}, scorer.note is None
        return self.gather(records, refusals, scorer.run.reader, mapped, outlined, outlined and scorer.run.claims_rate)

    def gather(
        self,
        records: Sequence[ScanRecord],
        refusals: Refusals,
        reader: ScanReader,
        mapped: Mapping[str, bool],
        outlined: bool,
        judged: bool,
    ) -> Results:
        """The results of this command's scans, and for predictions of the earlier ones too.

        An evaluation is of its table as it is now, so a refusal sets aside what an earlier command found in that scan.
        The last three arguments are those of `missed_rows`.
        """
        stored = self._entries()
        if self.kind == "evaluation":
            stored = {name: entry for name, entry in stored.items() if name not in refusals}
        entries = [stored[name] for name in dict.fromkeys([*self.scans, *stored]) if name in stored]
        rows = rows_of(entries)
        clusters, label_rows = ([row for one in entries for row in one.get(key, ())] for key in ("clusters", "labels"))
        unscored = [row for row in self._unscored(reader, records, refusals) if scan_name(row) not in stored]
        missed = list(missed_rows(unscored, mapped, outlined, judged)) if self.kind == "evaluation" else []
        summary = summary_of([*rows, *missed], [*label_rows, *by_label(missed)], records)
        warnings = {entry["name"]: entry["warnings"] for entry in entries if entry.get("warnings")}
        return Results(self.path, rows, summary, clusters, label_rows, unscored, warnings, refusals)

    def _unscored(self, reader: ScanReader, records: Sequence[ScanRecord], refusals: Refusals) -> list[dict[str, Any]]:
        refused = [
            (record, unscored_row(record, about(record), refusals[record.name]))
            for record in records
            if record.name in refusals
        ]
        if self.kind == "evaluation":
            return [row | missed_lesions(record, reader) for record, row in refused]
        earlier = [row for row in read_unscored(self.path) if scan_name(row) not in self.scans]
        return [{name: row.get(name) for name in COLUMNS} for row in (*(row for _, row in refused), *earlier)]

    def write(self, results: Results, scorer: Scorer, registered: bool) -> None:
        identity = writer(scorer.run.path)
        if self.kind == "evaluation":
            origin = Origin.in_files(self.path, scorer.run.path)
            detectors = {name: method for name, method in origin.detectors.items() if name in scorer.names}
            origin = replace(origin, reader=asdict(scorer.run.reader), detectors=detectors, scales=scorer.scales)
            identity |= asdict(origin) | {"registered": registered}
        self.write_tables(results, identity)

    def write_tables(self, results: Results, identity: dict[str, Any]) -> None:
        """`identity` is added to what `results.json` holds."""
        write_json(self.path / IDENTITY, read_versioned(self.path / IDENTITY) | {"format": FORMAT} | identity)
        write_tsv(self.path / UNSCORED, results.unscored, _header(COLUMNS, results.unscored))
        write_tsv(self.path / BY_SCAN, results.rows, () if results.rows else ("participant_id", "detector"))
        write_tsv(self.path / "clusters.tsv", results.clusters, self.cluster_columns)
        if self.kind == "evaluation":
            columns = dict.fromkeys(column for row in results.summary for column in row)
            keys = dict.fromkeys(key for key in SUMMARY_KEYS if key in columns)
            write_tsv(self.path / SUMMARY, results.summary, list(keys | columns) or SUMMARY_KEYS[:2])
        if results.label_rows:
            write_tsv(self.path / BY_LABEL, results.label_rows)
        else:
            (self.path / BY_LABEL).unlink(missing_ok=True)

    def _entries(self) -> dict[str, Any]:
        entries = {}
        for path in sorted(path for path in self.path.glob("reports/*.json") if DRAFT not in path.name):
            if entry := read_entry(path):
                entries[entry["name"]] = entry
            else:
                log.warning("%s is damaged, as after a power cut, so its scan counts as not scored.", path)
        return entries

    def _holds_only_refusals(self) -> bool:
        """Whether no scan was scored here. Another run or other settings may then take the folder."""
        return (self.path / UNSCORED).exists() and not (self.path / DETECTOR_FOLDER).exists() and not self._entries()

    def take(self, source: dict[str, Any], reader: ScanReader, rate: float, run: Run | None = None) -> None:
        """Mark the folder as that of the `source` of its maps, unless it holds results that these would replace."""
        basis = source | {"labels": digest([reader.lesion_labels, reader.ignore_labels]), "false-alarm rates": rate}
        OutputFolder(self.path / IDENTITY, OWN_NAMES).is_marked()
        with lock(self.path, "claim"):
            if not (self.path / IDENTITY).exists() or self._holds_only_refusals():
                written_by = writer(run.path) if run else {}
                write_json(self.path / IDENTITY, {"format": FORMAT, "kind": self.kind, **basis, **written_by})
        earlier = read_versioned(self.path / IDENTITY)
        if earlier["kind"] != self.kind:
            raise UserError(f"{self.path} holds the results of another command. Choose another --out.")
        if other := [name for name, value in basis.items() if earlier.get(name) != value]:
            raise UserError(f"{self.path} holds the {self.kind} of other {other[0]}. Choose another --out.")
        entries = self._entries()
        rows = (row for entry in entries.values() for row in entry["rows"])
        if run and (author := other_writer(earlier, rows, run.path)):
            raise UserError(f"{self.path} holds the {self.kind} of {author}. Choose another --out.")
        # File names may ignore case.
        present = {name.lower(): scan for name, scan in self.scans.items()}
        for name, entry in entries.items():
            if present.get(name.lower(), "" if self.kind == "prediction" else None) not in ("", entry["scan"]):
                raise UserError(
                    f"{self.path} holds the {self.kind} of other scans, such as {name}. Choose another --out."
                )


def _header(first: Sequence[str], rows: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys([*first, *(name for row in rows for name in row)]))
