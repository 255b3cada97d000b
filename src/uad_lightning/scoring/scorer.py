"""The one path from a scan to its anomaly maps and what is found in them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Lock

import numpy as np

from uad_lightning.config.run import TRIVIAL_BASELINES
from uad_lightning.core.errors import UserError
from uad_lightning.core.findings import Cluster, Finding, Place
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.detectors import Arrays, Detector, ScanView
from uad_lightning.detectors.base import UNSCORED
from uad_lightning.detectors.blind import Blind
from uad_lightning.detectors.whole_scan import ScanScore
from uad_lightning.io.files import digest
from uad_lightning.models import FixedModel, Model
from uad_lightning.postprocess import Atlas, Calibration, Measure, Postprocess, Profile, describe_clusters, too_few_note
from uad_lightning.processes.threads import MAX_RAW_SCANS_IN_FLIGHT, stop_if_abandoned, thread_count, torch_threads
from uad_lightning.runs.folder import Run
from uad_lightning.runs.manifests import read_detector_manifest
from uad_lightning.runs.store import DetectorStore, fingerprints, stored_names
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.gaps import as_acquired, find_beside, for_calibration, mark_gaps, missing_score, read_filled

_NARROWEST_SCALE = 1e-4


def for_probabilities(calibration: Calibration) -> Calibration:
    """Colours that saturate at 1. The usual headroom lies beyond it, and would leave every map blank."""
    start, end = calibration.scale
    return replace(calibration, scale=(min(start, 1 - _NARROWEST_SCALE), min(end, 1.0)))


def read_scan(run: Run, record: ScanRecord) -> tuple[Scan, np.ndarray | None]:
    """A record's scan with its gaps filled in, and its tissue map if it has one."""
    record = run.reference.adopt(record)
    scan = read_filled(run.reader, run.reference, record)
    return scan, run.reader.tissue(record, scan)


def view_of(run: Run, model: Model, scan: Scan) -> ScanView:
    """A filled `scan` as `model` and the run's detectors see it."""
    return ScanView(run.leveller.level_scan(scan), model, run.config.seed)


@dataclass(frozen=True)
class Mapper:
    """A fitted detector with its post-processing. Calibration and scoring both get their maps here.

    Missing tissue scores far above the rest of its map, and above the calibration controls' `highest`, once known.
    """

    detector: Detector
    postprocess: Postprocess
    shards: Callable[[], Iterable[Arrays]]
    highest: float = -np.inf

    @property
    def outlining(self) -> Postprocess:
        """A run's `outline_at` is a score of its model's, which means nothing on another detector's scale."""
        return self.postprocess if self.detector.has_model_scale else replace(self.postprocess, outline_at=None)

    @property
    def has_map(self) -> bool:
        return not isinstance(self.detector, ScanScore)

    @property
    def looks(self) -> bool:
        """Whether the detector looks at the scan, and so notices its gaps."""
        return not isinstance(self.detector, Blind)

    def missing(self, scan: Scan) -> np.ndarray | None:
        """The missing tissue that the detector reports, if there is any."""
        return scan.gaps.missing if self.looks and scan.gaps and scan.gaps.missing.any() else None

    def map(self, view: ScanView, channels: list[str], tissue: np.ndarray | None, val: bool = False) -> np.ndarray:
        """A finite float32 map `[z, y, x]`. Voxels with no score get the map's lowest. `val` marks a `val` control."""
        scan, (scores, lowest) = view.scan, self._scores(view, val)
        volume = np.full(scan.mask.shape, lowest, dtype=np.float32)
        volume.ravel()[view.voxels] = np.maximum(scores, lowest)
        volume = self.postprocess.filter(volume, scan, channels, tissue)
        return mark_gaps(volume, scan, self.highest, self.detector.calibrated) if self.looks else volume

    def whole_score(self, view: ScanView) -> float:
        """All that a detector with no map gives."""
        score = float(self._scores(view)[0])
        return score if self.missing(view.scan) is None else missing_score(score, max(score, self.highest), False)

    def measure(self, view: ScanView, channels: list[str], tissue: np.ndarray | None, val: bool = False) -> Measure:
        """What calibration takes from a control."""
        if not self.has_map:
            return Measure(Profile(float(self._scores(view)[0])))
        scores, scan = self.map(view, channels, tissue, val), as_acquired(view.scan)
        return self.postprocess.measure(for_calibration(scores, scan) if self.looks else scores, scan.mask, scan.grid)

    def _scores(self, view: ScanView, val: bool = False) -> tuple[np.ndarray, np.floating]:
        """The detector's scores, and the lowest that it gave."""
        score = self.detector.score_val if val else self.detector.score
        name, scores = view.scan.name, score(view, self.shards())
        scored = scores[scores != UNSCORED]
        if not scored.size:
            raise UserError(f"{name}: its brain does not overlap the training controls'. Register it to them.")
        if not np.isfinite(scored).all():
            raise UserError(f"{name}: a detector gave NaN or infinite scores. Check the scan's intensities.")
        return scores, scored.min()


class Scorer:
    """A model with the detectors that `folder` holds for it. A scan's findings depend on nothing else."""

    registrations: Path | None = None
    """A folder in which it shares the registrations of raw scans with other runs."""
    raw_at_once = MAX_RAW_SCANS_IN_FLIGHT
    """How many raw scans may be on their way through it."""

    def __init__(self, run: Run, weights: Weights, folder: Path, trust: bool) -> None:
        self.run, self.weights = run, weights
        self.channels = run.channels
        self._turn, self._threads = Lock(), thread_count()
        self.names = sorted(stored_names(folder), key=lambda name: (name != "default", name in TRIVIAL_BASELINES))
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
            mapper = replace(mapper, highest=max([calibration.scale[1], *calibration.statistics]))
            self._parts[name] = mapper, for_probabilities(calibration) if mapper.detector.calibrated else calibration
            self.manifests[name] = read_detector_manifest(store.folder)  # As stored, so that digests of it last.
        self.digest = digest([self.manifests, self._rate, run.config.seed])
        # Where there is no network, the method is its detector.
        main = self._parts[self.names[0]][0].detector
        self.title = type(main if type(weights.model) is FixedModel else weights.model).__name__

    @property
    def note(self) -> str | None:
        """Why there is no threshold, if there is none."""
        _, calibration = self._parts[self.names[0]]
        return too_few_note(len(calibration.statistics), self._rate)

    @property
    def calibrated(self) -> list[str]:
        """The detectors whose maps are probabilities."""
        return [name for name, (mapper, _) in self._parts.items() if mapper.detector.calibrated]

    @property
    def scales(self) -> dict[str, tuple[float, float]]:
        """The scores at which each detector's colours start and saturate."""
        return {name: calibration.scale for name, (_, calibration) in self._parts.items()}

    @property
    def mapped(self) -> list[str]:
        """The detectors that give maps. The others judge a scan as a whole."""
        whole = [name for name, (mapper, _) in self._parts.items() if not mapper.has_map]
        return [name for name in self.names if name not in whole]

    def maps(self, names: Sequence[str], record: ScanRecord) -> tuple[list[np.ndarray], Scan]:
        """Those detectors' maps of a record, and the scan that they were made from."""
        scan, tissue = read_scan(self.run, record)
        view = view_of(self.run, self.weights.model, scan)
        return [self._parts[name][0].map(view, self.run.channels, tissue) for name in names], as_acquired(scan)

    def map(self, name: str, record: ScanRecord) -> tuple[np.ndarray, Scan]:
        (scores,), scan = self.maps([name], record)
        return scores, scan

    def find(self, scan: Scan, tissue: np.ndarray | None) -> dict[str, Finding]:
        """Each detector's finding in a scan from `read_filled`.

        Callers take turns, as a model need not be safe to share. Each gets all of torch's threads, as one scan would.
        """
        with self._turn, torch_threads(self._threads):
            stop_if_abandoned()
            return self._findings(scan, tissue)

    def _findings(self, scan: Scan, tissue: np.ndarray | None) -> dict[str, Finding]:
        view, findings = view_of(self.run, self.weights.model, scan), {}
        for name, (mapper, calibration) in self._parts.items():
            if not mapper.has_map:
                verdict = calibration.verdict(mapper.whole_score(view), self._rate)
                findings[name] = Finding.blank(scan.mask.shape, verdict)
                continue
            scores = mapper.map(view, self.run.channels, tissue)
            findings[name] = self._finding(scores, scan, mapper, calibration)
            if (expected := mapper.detector.expected(view, mapper.shards())) is not None:
                findings[name] = replace(findings[name], expected=self.run.leveller.undo(expected, scan.image))
        return findings

    def _finding(self, scores: np.ndarray, scan: Scan, mapper: Mapper, calibration: Calibration) -> Finding:
        seen, missing = as_acquired(scan).mask, mapper.missing(scan)
        find = partial(mapper.outlining.find, mask=seen, grid=scan.grid, calibration=calibration, rate=self._rate)
        verdict, labels, basis = (
            find(scores) if missing is None else find_beside(missing, scores, find, calibration.statistics)
        )

        def described(labels: np.ndarray) -> list[Cluster]:
            regions = self._atlas.regions(labels, scores) if self._atlas else None
            return describe_clusters(labels, scores, scan.grid, regions)

        clusters = described(labels)
        foci = [] if clusters else described(mapper.postprocess.strongest(scores, seen, scan.grid, basis))
        strongest = Place(foci[0].peak_xyz_mm, foci[0].region) if foci else None
        return Finding(scores, labels, clusters, verdict, calibration.scale, basis=basis, strongest=strongest)
