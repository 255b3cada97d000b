"""Fitting detectors on a run's training controls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from uad_lightning.cohort.cache import cached_cohort
from uad_lightning.cohort.levelling import Leveller
from uad_lightning.cohort.splits import MIN_CALIBRATION, by_person
from uad_lightning.config import sources
from uad_lightning.config.run import load_detector
from uad_lightning.config.schema import Part
from uad_lightning.core.records import Cohort, ScanRecord, controls_in
from uad_lightning.detectors import Detector
from uad_lightning.detectors.blind import Blind
from uad_lightning.io.files import discard
from uad_lightning.models import Model
from uad_lightning.postprocess import Calibration, Measure
from uad_lightning.processes.ranks import is_first_process
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import Worker, meet
from uad_lightning.runs.store import DetectorStore, Method, fingerprints
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.scorer import Mapper, read_scan, view_of

SCALE_CONTROLS = 10


class CohortLoader(Protocol):
    def __call__(self, records: Sequence[ScanRecord], levelled: bool = True) -> Cohort: ...


def valid_detectors(model: Model) -> list[str]:
    """The names of the detector presets that work with `model`."""
    presets = sources.preset_files(sources.DETECTORS)
    return [name for name in presets if isinstance(model, load_detector(name, {}, trust=False).build().needs)]


def pairing_faults(detectors: Mapping[str, Part[Detector]], model: Model, records: Sequence[ScanRecord]) -> list[str]:
    """Why any of `detectors` cannot work with `model` and the controls in `records`."""
    faults = []
    for name, part in detectors.items():
        detector = part.build()
        if not isinstance(model, detector.needs):
            faults.append(
                f"the detector {name} needs a {detector.needs.__name__}, and {type(model).__name__} is not one. "
                f"These detectors work with it: {', '.join(valid_detectors(model))}"
            )
        split = _fitting_split(detector, records)
        if (found := len(controls_in(records, split))) < detector.min_controls:
            faults.append(
                f"the detector {name} needs at least {detector.min_controls} controls in the {split} split, "
                f"and there are {found}{f'. {detector.remedy}' if detector.remedy else ''}"
            )
    return faults


def _fitting_split(detector: Detector, records: Sequence[ScanRecord]) -> str:
    too_few = len(controls_in(records, detector.fits_on)) < detector.min_controls
    return "train" if too_few and detector.or_train else detector.fits_on


@contextmanager
def cohort_loader(run: Run, scratch: Path) -> Iterator[CohortLoader]:
    """Loads scans through the user's cache, or through one in `scratch` that is removed when the work succeeds."""
    data = run.config.data.build()
    own = scratch / ".cache"

    def read(records: Sequence[ScanRecord], leveller: Leveller | None = None) -> Cohort:
        """One reading of the training controls serves the run's reference too."""
        names = [[record.name for record in each] for each in (records, controls_in(run.records(), "train"))]
        on_read = run.store_reference if names[0] == names[1] and data.reader == data.reader.whole else None
        return cached_cohort(records, data.reader, run.grid, data.cache_dir or own, on_read, leveller)

    def load(records: Sequence[ScanRecord], levelled: bool = True) -> Cohort:
        run.store_leveller(read)
        return read(records, run.leveller if levelled else None)

    yield load
    meet()  # A slower rank may still be opening the cache.
    if is_first_process():
        with suppress(OSError):  # Windows cannot move files that are still mapped.
            discard(own)


def fit_detectors(
    run: Run, weights: Weights, methods: Mapping[str, Method], folder: Path, load: CohortLoader, worker: Worker
) -> None:
    """Fit and calibrate those of `methods` that `folder` lacks. Every worker calls this, and takes its share."""
    stores = {name: DetectorStore(folder / name, fingerprints(run, weights)) for name in methods}
    for store in stores.values():
        store.tidy()
    stores = {name: store for name, store in stores.items() if not store.complete}
    if not stores:
        return
    records = cache(run.controls)
    controls = cache(lambda split, levelled: load(records(split), levelled))
    model, rate = weights.model.to(worker.device), run.config.evaluation.false_alarm_rate

    def measure(mapper: Mapper, record: ScanRecord) -> object:
        scan, tissue = read_scan(run, record)
        val = (
            record.split == _fitting_split(mapper.detector, run.records()) == "val" and mapper.detector.val_is_held_out
        )
        return mapper.measure(view_of(run, model, scan), run.channels, tissue, val).to_json()

    def combine(method: Method, held_out: bool, stored: list[Any]) -> Calibration:
        return Calibration.of(list(map(Measure.from_json, stored)), method.postprocess.extent_weight, held_out)

    for name, store in stores.items():
        detector = methods[name].detector.build()
        # Runs on one table share their blind row, whether they level scans or not.
        cohort = controls(_fitting_split(detector, run.records()), not isinstance(detector, Blind))
        fits = detector.shards(model, cohort, run.config.seed)
        store.fit(methods[name], fits, worker)
        mapper = Mapper(detector, methods[name].postprocess, partial(store.shards, len(fits)))
        held_out = _held_out_controls(records, mapper)
        measured = held_out or (records("val") or records("train"))[:SCALE_CONTROLS]
        jobs = [partial(measure, mapper, record) for record in measured]
        store.calibrate(jobs, partial(combine, methods[name], bool(held_out)), rate, worker)


def _held_out_controls(records: Callable[[str], list[ScanRecord]], mapper: Mapper) -> list[ScanRecord]:
    """The controls that set a threshold, one scan each, as a person's sessions are not independent.

    With 19 to 38 of them, the highest alone would set it at 5%. So the `val` controls join those of `calibration`.
    They chose the best epoch, though, which matters to a classifier, and never make up for too few of the others.
    """
    controls = [rows[-1] for rows in by_person(records("calibration")[::-1]).values()]
    if len(controls) >= MIN_CALIBRATION and mapper.has_map and mapper.detector.val_is_held_out:
        controls += [rows[0] for rows in by_person(records("val")).values() if len(rows) == 1]
    return controls
