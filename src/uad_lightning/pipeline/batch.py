"""Scoring many scans into a results folder, each once, however many workers there are."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from uad_lightning.core.files import digest, read_json, write_json
from uad_lightning.core.findings import Finding, ScanResult
from uad_lightning.core.records import Labels, ScanRecord
from uad_lightning.core.threads import thread_map
from uad_lightning.data.images import image_digest, write_volume
from uad_lightning.metrics import Truth
from uad_lightning.pipeline.raw import examine_raw
from uad_lightning.pipeline.results import CLUSTER_COLUMNS, METRICS, ResultsFolder
from uad_lightning.pipeline.scoring import Scorer
from uad_lightning.runs.sharing import Job, Worker, share


class Batch:
    """`present` is given each scan's result, to write its page. With `register`, scans are raw and have no labels."""

    def __init__(
        self, scorer: Scorer, folder: ResultsFolder, present: Callable[[ScanResult], None], register: bool
    ) -> None:
        self.scorer, self.folder, self.present, self.register = scorer, folder, present, register

    def score(self, records: Sequence[ScanRecord], worker: Worker) -> None:
        """Scans that an earlier command finished, from the same inputs, are not scored again."""
        self.scorer.weights.model.to(worker.device)
        pairs = zip(records, thread_map(self._key, records), strict=True)
        jobs = [Job(partial(self._is_done, *pair), partial(self._score, *pair)) for pair in pairs]
        share(jobs, self.folder.path, worker, "Scoring scans")

    def _key(self, record: ScanRecord) -> str:
        """A digest of all that a scan's results depend on."""
        masks = [path and image_digest(path) for path in (record.lesion, record.tissue)]
        settings = [version("uad_lightning"), self.scorer.digest, asdict(self.scorer.run.reader), self.register]
        return digest([settings, _about(record), record.age, record.sex, self.folder.scans[record.name], masks])

    def _is_done(self, record: ScanRecord, key: str) -> bool:
        name, folder = record.name, self.folder
        files = [folder.entry(name), folder.page(name), folder.picture(name)]
        files += [folder.map(detector, name) for detector in self.scorer.names]
        return all(path.exists() for path in files) and read_json(folder.entry(name))["key"] == key

    def _score(self, record: ScanRecord, key: str) -> None:
        self.folder.entry(record.name).unlink(missing_ok=True)
        result, labels = (
            (examine_raw(self.scorer, record, self.folder), None) if self.register else self._examine(record)
        )
        scan = result.scan
        if labels is None and record.group == "control":
            labels = Labels(np.zeros_like(scan.mask), np.zeros_like(scan.mask))
        truth = labels and Truth(labels.lesion, scan.mask, labels.ignore)

        def finish(detector: str) -> dict[str, Any]:
            finding = result.findings[detector]
            write_volume(self.folder.map(detector, record.name), finding.scores, scan.grid, scan.file_grid)
            verdict = {
                name: getattr(finding.verdict, name) for name in ("flagged", "p_value", "threshold", "false_alarm_rate")
            }
            metrics = _metrics(truth, finding) if self.folder.kind == "evaluation" else {}
            return {**_about(record), "detector": detector, **verdict, "clusters": len(finding.clusters), **metrics}

        rows = list(thread_map(finish, result.findings))
        self.present(result)
        write_json(self.folder.entry(record.name), {"key": key, "rows": rows, "clusters": _cluster_rows(result)})

    def _examine(self, record: ScanRecord) -> tuple[ScanResult, Labels | None]:
        run = self.scorer.run
        record = run.reference.adopt(record)
        scan = run.reader.scan(record)
        findings = self.scorer.find(scan, run.reader.tissue(record, scan))
        labels = run.reader.labels(record, scan)
        notes = tuple(run.reference.faults(record, scan)) if run.config.evaluation.allow_unlike else ()
        return ScanResult(record, scan, findings, labels.lesion if labels else None, notes), labels


def _about(record: ScanRecord) -> dict[str, str | None]:
    return {name: getattr(record, name) for name in ("participant_id", "session_id", "group", "site")}


def _metrics(truth: Truth | None, finding: Finding) -> dict[str, float]:
    values = dict.fromkeys(METRICS, math.nan)
    if truth is not None:
        values |= truth.evaluate(finding.scores)
        values |= {"prevalence": truth.prevalence or math.nan, "lesion_outside_mask": truth.outside_mask}
        if finding.verdict.threshold is not None:
            values |= truth.detection(finding.labels)
    return values


def _cluster_rows(result: ScanResult) -> list[dict[str, Any]]:
    ids, rows = (result.record.participant_id, result.record.session_id), []
    for detector, finding in result.findings.items():
        for one in finding.clusters:
            scores = (one.peak_score, one.mean_score, finding.verdict.flagged)
            cells = (*ids, detector, one.rank, one.volume_ml, *one.peak_xyz_mm, one.region, *scores)
            rows.append(dict(zip(CLUSTER_COLUMNS, cells, strict=True)))
    return rows
