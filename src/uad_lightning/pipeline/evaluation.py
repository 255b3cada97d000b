"""Scoring labelled scans into an evaluation folder: maps, metrics, and what the report shows."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.files import atomic, digest, read_json, write_json
from uad_lightning.core.records import ScanRecord, file_stem
from uad_lightning.core.threads import thread_map
from uad_lightning.core.tsv import write_tsv
from uad_lightning.data.images import image_digest, write_volume
from uad_lightning.data.scans import ScanReader, scan_digest
from uad_lightning.metrics import VOXEL_METRICS, Truth, summarise
from uad_lightning.pipeline.scoring import Scorer
from uad_lightning.runs.folder import FORMAT, MANIFEST, check_format
from uad_lightning.runs.sharing import Job, Worker, lock, share
from uad_lightning.runs.weights import Weights

IDENTITY, WORK = "evaluation.json", ".work"
OWN_NAMES = ("metrics.tsv", "summary.tsv", "report.html", "maps", "detectors", MANIFEST)
COLUMNS = (*VOXEL_METRICS, "prevalence", "lesion_outside_mask")
SCALE_QUANTILES = (0.9, 0.9995)


def map_path(folder: Path, detector: str, name: str) -> Path:
    return folder / "maps" / detector / f"{file_stem(name)}_anomaly.nii.gz"


def claim(folder: Path, weights: Weights, records: Sequence[ScanRecord]) -> None:
    """Reserve `folder` for these weights and scans. An earlier evaluation there may be extended, but not replaced."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and an evaluation is a folder. Choose another --out.")
    scans = dict(zip((record.name for record in records), thread_map(scan_digest, records), strict=True))
    taken = [name for name in OWN_NAMES if (folder / name).exists()]
    if taken and not (folder / IDENTITY).exists():
        raise UserError(f"{folder} holds {taken[0]}, which is not from an evaluation. Choose another --out.")
    with lock(folder, "claim"):
        if (folder / IDENTITY).exists():
            earlier = read_json(folder / IDENTITY)
            check_format(earlier, folder)
            if earlier["weights"] != weights.digest:
                raise UserError(f"{folder} holds the evaluation of other weights. Choose another --out.")
            if lost := [name for name, scan in earlier["scans"].items() if scans.get(name) != scan]:
                raise UserError(
                    f"{folder} holds the evaluation of other scans, such as {lost[0]}. Choose another --out."
                )
        write_json(folder / IDENTITY, {"format": FORMAT, "weights": weights.digest, "scans": scans})


@dataclass(frozen=True)
class Preview:
    """One axial slice `[y, x]` of a scan, its lesions and its maps, with each map's `SCALE_QUANTILES` in the brain."""

    record: ScanRecord
    image: np.ndarray
    lesion: np.ndarray
    scores: dict[str, np.ndarray]
    quantiles: dict[str, np.ndarray]


@dataclass(frozen=True)
class Evaluation:
    """A finished evaluation. `rows` are those of `metrics.tsv`, and `summary` those of `summary.tsv`."""

    folder: Path
    rows: list[dict[str, Any]]
    summary: list[dict[str, Any]]


class Evaluator:
    """Scores each scan once, however many workers there are. Scans that are already done are not scored again."""

    def __init__(self, scorer: Scorer, records: Sequence[ScanRecord], folder: Path) -> None:
        self.scorer, self.records, self.folder = scorer, records, folder
        self._reader: ScanReader = scorer.run.config.data.build().reader
        self._results = list(thread_map(self._result_path, records))

    def score(self, worker: Worker) -> None:
        self.scorer.weights.model.to(worker.device)
        pairs = zip(self.records, self._results, strict=True)
        jobs = [Job(partial(self._is_done, *pair), partial(self._score, *pair)) for pair in pairs]
        share(jobs, self.folder, worker, "Scoring scans")

    def collect(self) -> Evaluation:
        rows = []
        for record, path in zip(self.records, self._results, strict=True):
            about = {name: getattr(record, name) for name in ("participant_id", "session_id", "group", "site")}
            with np.load(path) as result:
                measured = json.loads(result["metrics"].item())
            rows += [{**about, "detector": name, **measured[name]} for name in self.scorer.names]
        return Evaluation(self.folder, rows, summarise(rows, COLUMNS))

    def write_tables(self, evaluation: Evaluation) -> None:
        write_tsv(self.folder / "metrics.tsv", evaluation.rows)
        write_tsv(self.folder / "summary.tsv", evaluation.summary)
        for outdated in set((self.folder / WORK).glob("*.npz")) - set(self._results):
            outdated.unlink(missing_ok=True)

    def preview(self, index: int) -> Preview:
        with np.load(self._results[index]) as result:
            by_name = [dict(zip(self.scorer.names, result[key], strict=True)) for key in ("scores", "quantiles")]
            return Preview(self.records[index], result["image"], result["lesion"], *by_name)

    def _result_path(self, record: ScanRecord) -> Path:
        """Named after all that the result depends on, so that it cannot be stale."""
        scan = [record.name, scan_digest(record), record.lesion and image_digest(record.lesion)]
        key = digest(
            [version("uad_lightning"), self.scorer.digest, self.scorer.run.config.seed, asdict(self._reader), scan]
        )
        return self.folder / WORK / f"{key[:32]}.npz"

    def _is_done(self, record: ScanRecord, result: Path) -> bool:
        return result.exists() and all(map_path(self.folder, name, record.name).exists() for name in self.scorer.names)

    def _score(self, record: ScanRecord, result: Path) -> None:
        scan = self._reader.scan(record)
        maps = dict(self.scorer.score(scan))
        labels = self._reader.labels(record, scan)
        lesion = labels.lesion if labels else np.zeros_like(scan.mask)
        truth = Truth(lesion, scan.mask, labels.ignore) if labels else None

        def finish(name: str) -> tuple[dict[str, float], np.ndarray]:
            write_volume(map_path(self.folder, name, record.name), maps[name], scan.grid, scan.file_grid)
            values = dict.fromkeys(COLUMNS, np.nan)
            if truth is not None:
                values |= truth.evaluate(maps[name]) | {"lesion_outside_mask": truth.outside_mask}
                values["prevalence"] = truth.prevalence or np.nan
            return values, np.quantile(maps[name][scan.mask], SCALE_QUANTILES)

        metrics, quantiles = zip(*thread_map(finish, maps), strict=True)
        z = np.argmax(lesion.sum((1, 2)) if lesion.any() else scan.mask.sum((1, 2)))
        with atomic(result) as draft:
            np.savez_compressed(
                draft,
                metrics=json.dumps(dict(zip(maps, metrics, strict=True))),
                quantiles=quantiles,
                image=scan.image[0, z],
                lesion=lesion[z],
                scores=[volume[z] for volume in maps.values()],
            )
