"""The one path from a scan to its anomaly maps and what is found in them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.files import digest
from uad_lightning.core.findings import Finding
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.detectors import Arrays, Detector, ScanView
from uad_lightning.detectors.base import UNSCORED
from uad_lightning.postprocess import Atlas, Calibration, Postprocess, describe_clusters, too_few_note
from uad_lightning.runs.config import RIVALS
from uad_lightning.runs.folder import Run
from uad_lightning.runs.store import DetectorStore, fingerprints, stored_names
from uad_lightning.runs.weights import Weights

_NARROWEST_SCALE = 1e-4


def for_probabilities(calibration: Calibration) -> Calibration:
    """Colours that saturate at 1. The usual headroom lies beyond it, and would leave every map blank."""
    start, end = calibration.scale
    return replace(calibration, scale=(min(start, 1 - _NARROWEST_SCALE), min(end, 1.0)))


@dataclass(frozen=True)
class Mapper:
    """A fitted detector with its post-processing. Calibration and scoring both get their maps here."""

    detector: Detector
    postprocess: Postprocess
    shards: Callable[[], Iterable[Arrays]]

    def map(self, view: ScanView, channels: list[str], tissue: np.ndarray | None) -> np.ndarray:
        """A finite float32 map `[z, y, x]`. Voxels with no score get the map's lowest."""
        scan, scores = view.scan, self.detector.score(view, self.shards())
        scored = scores[scores != UNSCORED]
        if not scored.size:
            raise UserError(f"{scan.name}: its brain does not overlap the training controls'. Register it to them.")
        if not np.isfinite(scored).all():
            raise UserError(f"{scan.name}: a detector gave NaN or infinite scores. Check the scan's intensities.")
        lowest = scored.min()
        volume = np.full(scan.mask.shape, lowest, dtype=np.float32)
        volume.ravel()[view.voxels] = np.maximum(scores, lowest)
        return self.postprocess.filter(volume, scan, channels, tissue)


class Scorer:
    """A model with the detectors that `folder` holds for it. A scan's findings depend on nothing else."""

    def __init__(self, run: Run, weights: Weights, folder: Path, trust: bool) -> None:
        self.run, self.weights = run, weights
        self.title, self.channels = run.config.model.kind.__name__, run.channels
        self.names = sorted(stored_names(folder), key=lambda name: (name != "default", name in RIVALS))
        if missing := [name for name in run.config.detectors if name not in self.names]:
            raise UserError(
                f"The detector {missing[0]} is missing from {folder}. Fit it with `uad fit {run.path} --detector "
                f"{missing[0]}`."
            )
        self._rate = run.config.evaluation.false_alarm_rate
        self._atlas = Atlas.for_brain(run.reference.mask, run.grid)
        self._parts, self.manifests = {}, {}
        for name in self.names:
            store = DetectorStore(folder / name, fingerprints(run, weights))
            manifest, method = store.manifest(), store.method(trust)
            mapper = Mapper(method.detector.build(), method.postprocess, partial(store.shards, len(manifest["shards"])))
            calibration = Calibration.from_json(manifest["calibration"])
            self._parts[name] = mapper, for_probabilities(calibration) if mapper.detector.calibrated else calibration
            self.manifests[name] = manifest
        self.digest = digest([self.manifests, self._rate, run.config.seed])

    @property
    def note(self) -> str | None:
        """Why there is no threshold, if there is none. All detectors are calibrated on the same controls."""
        _, calibration = self._parts[self.names[0]]
        return too_few_note(len(calibration.statistics), self._rate)

    @property
    def calibrated(self) -> list[str]:
        """The detectors whose maps are probabilities."""
        return [name for name, (mapper, _) in self._parts.items() if mapper.detector.calibrated]

    def map(self, name: str, record: ScanRecord) -> tuple[np.ndarray, Scan]:
        """One detector's map of a record, and the scan that it was made from."""
        (mapper, _), record = self._parts[name], self.run.reference.adopt(record)
        scan = self.run.reader.scan(record)
        view = ScanView(scan, self.weights.model, self.run.config.seed)
        return mapper.map(view, self.run.channels, self.run.reader.tissue(record, scan)), scan

    def find(self, scan: Scan, tissue: np.ndarray | None) -> dict[str, Finding]:
        view, findings = ScanView(scan, self.weights.model, self.run.config.seed), {}
        for name, (mapper, calibration) in self._parts.items():
            scores = mapper.map(view, self.run.channels, tissue)
            finding = self._finding(scores, scan, mapper.postprocess, calibration)
            findings[name] = replace(finding, expected=mapper.detector.expected(view, mapper.shards()))
        return findings

    def _finding(self, scores: np.ndarray, scan: Scan, postprocess: Postprocess, calibration: Calibration) -> Finding:
        verdict = calibration.verdict(postprocess.statistic(scores, scan.mask, scan.grid), self._rate)
        labels = postprocess.label(scores, scan.mask, scan.grid, verdict.threshold)
        regions = self._atlas.regions(labels, scores) if self._atlas else None
        return Finding(
            scores, labels, describe_clusters(labels, scores, scan.grid, regions), verdict, calibration.scale
        )
