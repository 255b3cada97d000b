"""The folder that `evaluate` and `predict` write: who may write to it, and its tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from uad_lightning.core.errors import UserError
from uad_lightning.core.files import DRAFT, digest, read_json, write_json
from uad_lightning.core.records import ScanRecord, file_stem
from uad_lightning.core.threads import thread_map
from uad_lightning.core.tsv import write_tsv
from uad_lightning.data.scans import scan_digest
from uad_lightning.data.table import write_table
from uad_lightning.metrics import DETECTION_METRICS, VOXEL_METRICS, summarise
from uad_lightning.metrics.fidelity import FIDELITY_METRICS
from uad_lightning.runs.folder import FORMAT, MANIFEST, Run, read_versioned
from uad_lightning.runs.sharing import lock
from uad_lightning.runs.weights import Weights

Kind = Literal["evaluation", "prediction"]

IDENTITY, SCANS, WORK = "results.json", "scans.tsv", ".work"
OWN_NAMES = (
    "metrics.tsv",
    "summary.tsv",
    "clusters.tsv",
    SCANS,
    "report.html",
    "reports",
    "maps",
    "reconstructions",
    "detectors",
    MANIFEST,
)
METRICS = (*VOXEL_METRICS, "prevalence", "lesion_outside_mask", *DETECTION_METRICS)
SHARES = ("controls_flagged", "patients_flagged")
CLUSTER_COLUMNS = (
    *("participant_id", "session_id", "detector", "rank", "volume_ml"),
    *("x_mm", "y_mm", "z_mm", "region", "peak_score", "mean_score", "above_threshold"),
)


@dataclass(frozen=True)
class Results:
    """What is in `folder`: the rows of `metrics.tsv`, `summary.tsv` and `clusters.tsv`."""

    folder: Path
    rows: list[dict[str, Any]]
    summary: list[dict[str, Any]]
    clusters: list[dict[str, Any]]


@dataclass(frozen=True)
class ResultsFolder:
    """An evaluation is of one cohort, which may grow. Predictions add up, scan by scan.

    `scans` holds the digest of each scan that this command scores.
    """

    path: Path
    kind: Kind
    scans: dict[str, str]

    @classmethod
    def claim(cls, path: Path, kind: Kind, run: Run, weights: Weights, records: Sequence[ScanRecord]) -> Self:
        """Refuses a folder in which these results would replace others."""
        digests = thread_map(scan_digest, records)
        folder = cls(path, kind, {record.name: scan for record, scan in zip(records, digests, strict=True)})
        rate = run.config.evaluation.false_alarm_rate
        labels = [run.reader.lesion_labels, run.reader.ignore_labels]
        folder._claim({"weights": weights.digest, "labels": digest(labels), "false-alarm rates": rate})
        if kind == "evaluation":
            write_table(path / SCANS, records)
        return folder

    def map(self, detector: str, name: str) -> Path:
        return self.path / "maps" / detector / f"{file_stem(name)}_anomaly.nii.gz"

    def reconstruction(self, name: str, channel: str) -> Path:
        return self.path / "reconstructions" / f"{file_stem(name)}_{file_stem(channel)}.nii.gz"

    def page(self, name: str) -> Path:
        return self.path / "reports" / f"{file_stem(name)}.html"

    def picture(self, name: str) -> Path:
        return self.path / WORK / f"{file_stem(name)}.png"

    def entry(self, name: str) -> Path:
        """One scan's digest and rows. It is written last, so it marks the scan as done."""
        return self.page(name).with_suffix(".json")

    def collect(self) -> Results:
        """The results of this command's scans, and for predictions of the earlier ones too."""
        stored = self._entries()
        entries = [stored[name] for name in dict.fromkeys([*self.scans, *stored]) if name in stored]
        rows, clusters = ([row for entry in entries for row in entry[key]] for key in ("rows", "clusters"))
        by_group = [row | {f"{row['group']}s_flagged": row["flagged"]} for row in rows]
        columns = [*METRICS, *SHARES, *(name for name in FIDELITY_METRICS if any(name in row for row in rows))]
        return Results(self.path, rows, summarise(by_group, columns), clusters)

    def write(self, results: Results) -> None:
        write_tsv(self.path / "metrics.tsv", results.rows)
        write_tsv(self.path / "clusters.tsv", results.clusters, CLUSTER_COLUMNS)
        if self.kind == "evaluation":
            write_tsv(self.path / "summary.tsv", results.summary)

    def _entries(self) -> dict[str, Any]:
        entries = map(read_json, sorted(path for path in self.path.glob("reports/*.json") if DRAFT not in path.name))
        return {entry["name"]: entry for entry in entries}

    def _claim(self, basis: dict[str, Any]) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, not a folder. Choose another --out.")
        taken = [name for name in OWN_NAMES if (self.path / name).exists()]
        if taken and not (self.path / IDENTITY).exists():
            raise UserError(f"{self.path} holds {taken[0]}, which would be overwritten. Choose another --out.")
        with lock(self.path, "claim"):
            if not (self.path / IDENTITY).exists():
                write_json(self.path / IDENTITY, {"format": FORMAT, "kind": self.kind, **basis})
        earlier = read_versioned(self.path / IDENTITY)
        if earlier["kind"] != self.kind:
            raise UserError(f"{self.path} holds the results of another command. Choose another --out.")
        if other := [name for name, value in basis.items() if earlier[name] != value]:
            raise UserError(f"{self.path} holds the {self.kind} of other {other[0]}. Choose another --out.")
        # File names may ignore case.
        present = {name.lower(): scan for name, scan in self.scans.items()}
        for name, entry in self._entries().items():
            if present.get(name.lower(), entry["scan"] if self.kind == "prediction" else None) != entry["scan"]:
                raise UserError(
                    f"{self.path} holds the {self.kind} of other scans, such as {name}. Choose another --out."
                )
