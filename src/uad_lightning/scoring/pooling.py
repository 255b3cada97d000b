"""The rows of a summary that pool the pixels of all pictures. They come from the written maps, whoever wrote those."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uad_lightning.cohort.scans import ScanReader
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.files import digest, file_digest, read_json, write_json
from uad_lightning.io.images import read_volume
from uad_lightning.io.stored import WORK
from uad_lightning.metrics import Truth
from uad_lightning.metrics.pooled import pooled_metrics
from uad_lightning.metrics.scans import scan_auroc
from uad_lightning.runs.sharing import Job, Worker, share
from uad_lightning.scoring.results import Results, ResultsFolder

STAGE = "pooled"


@dataclass(frozen=True)
class _Picture:
    """One detector's map of a picture, and its row of `metrics.tsv`."""

    record: ScanRecord
    map: Path
    row: dict[str, Any]

    @property
    def faulty(self) -> bool | None:
        """By its group, or else by its mask. `None` if it has neither."""
        if self.record.group is not None:
            return self.record.group == "patient"
        return None if self.record.lesion is None else self.row["prevalence"] > 0

    def load(self, reader: ScanReader) -> tuple[Truth, np.ndarray]:
        if self.record.lesion is None:
            scores = read_volume(self.map).data[0]
            return Truth(np.zeros(scores.shape, bool)), scores
        labels, _ = reader.read_lesion_mask(self.record.lesion)
        return Truth(labels.lesion[0], None, labels.ignore[0]), read_volume(self.map).data[0]


@dataclass(frozen=True)
class _Missed(_Picture):
    """A picture that was not scored, and so has no map. Its defect counts, as far as its mask can be read."""

    @property
    def faulty(self) -> bool | None:
        return True if self.record.group == "patient" or self.row["missed_labels"] else None

    def load(self, reader: ScanReader) -> tuple[Truth, np.ndarray]:
        lesion = np.zeros((1, 1), bool)
        with suppress(UserError):
            lesion = reader.read_lesion_mask(self.record.lesion)[0].lesion[0] if self.record.lesion else lesion
        return Truth(lesion, np.zeros_like(lesion)), np.zeros(lesion.shape, np.float32)


def pooled_rows(
    folder: ResultsFolder, records: Sequence[ScanRecord], results: Results, reader: ScanReader, worker: Worker
) -> list[dict[str, Any]]:
    """For each detector, a row for all the pictures and one for each `defect`. Every worker calls this."""
    entries = [(one, read_json(folder.entry(one.name))) for one in records if one.name not in results.refusals]
    refused = list(zip((one for one in records if one.name in results.refusals), results.unscored, strict=True))
    masks = [
        [row, one.lesion and os.access(one.lesion, os.R_OK) and one.lesion.is_file() and file_digest(one.lesion)]
        for one, row in refused
    ]
    key, by_detector = digest([*(entry["key"] for _, entry in entries), *masks]), dict[str, list[_Picture]]()
    for record, entry in entries:
        for row in entry["rows"]:
            picture = _Picture(record, folder.map(row["detector"], record.name), row)
            by_detector.setdefault(row["detector"], []).append(picture)
    for detector, pictures in by_detector.items():
        pictures += [
            _Missed(one, folder.map(detector, one.name), row | {"scan_score": -np.inf}) for one, row in refused
        ]
    paths = {detector: folder.path / WORK / STAGE / f"{detector}.json" for detector in by_detector}

    def job(detector: str) -> Job:
        path = paths[detector]
        return Job(
            lambda: path.exists() and read_json(path)["key"] == key,
            lambda: write_json(path, {"key": key, "rows": _rows(detector, by_detector[detector], reader)}),
        )

    share(list(map(job, paths)), folder.path, worker, "Pooling pixels", STAGE)
    return [row for path in paths.values() for row in read_json(path)["rows"]]


def _rows(detector: str, pictures: Sequence[_Picture], reader: ScanReader) -> list[dict[str, Any]]:
    """A defect's pictures are pooled with all the good ones."""
    good, faulty = ([one for one in pictures if one.faulty is wanted] for wanted in (False, True))
    groups: dict[str | None, list[_Picture]] = {None: faulty} if faulty else {}
    for defect in sorted({one.row["defect"] for one in faulty if one.row.get("defect")}):
        groups[defect] = [one for one in faulty if one.row.get("defect") == defect]
    rows = []
    for defect, own in groups.items():
        marked = [partial(one.load, reader) for one in (*own, *good) if one.record.lesion]
        healthy = [partial(one.load, reader) for one in good if not one.record.lesion]
        values = pooled_metrics(marked, healthy) | {"scan_auroc": scan_auroc(_scores(own), _scores(good))}
        about = {"detector": detector, "scope": "pooled" if defect is None else "pooled_defect", "site": None}
        counts = {"defect": defect, "scans": len(marked) + len(healthy)}
        rows.append(about | counts | {f"{name}_mean": value for name, value in values.items()})
    return rows


def _scores(pictures: Sequence[_Picture]) -> np.ndarray:
    return np.array([one.row["scan_score"] for one in pictures])
