"""Fitting detectors on a run's training controls."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from uad_lightning.core.records import Cohort, ScanRecord
from uad_lightning.data.cache import cached_cohort
from uad_lightning.detectors import Detector
from uad_lightning.models import Model
from uad_lightning.runs.folder import Run
from uad_lightning.runs.schema import Part
from uad_lightning.runs.sharing import Worker, is_first_process
from uad_lightning.runs.store import DetectorStore, fingerprints
from uad_lightning.runs.weights import Weights

CohortLoader = Callable[[Sequence[ScanRecord]], Cohort]


def pairing_faults(detectors: Mapping[str, Part[Detector]], model: Model, controls: int) -> list[str]:
    """Why any of `detectors` cannot work with `model` and this many training controls."""
    faults = []
    for name, part in detectors.items():
        detector = part.build()
        if not isinstance(model, detector.needs):
            faults.append(
                f"the detector {name} needs a {detector.needs.__name__}, and {type(model).__name__} is not one"
            )
        if controls < detector.min_controls:
            faults.append(
                f"the detector {name} needs at least {detector.min_controls} training controls, not {controls}"
            )
    return faults


@contextmanager
def cohort_loader(run: Run, scratch: Path) -> Iterator[CohortLoader]:
    """Loads scans through the user's cache, or through one in `scratch` that is removed when the work succeeds."""
    data = run.config.data.build()
    own = scratch / "cache"
    yield lambda records: cached_cohort(records, data.reader, run.grid, data.cache_dir or own)
    if is_first_process() and data.cache_dir is None:
        shutil.rmtree(own, ignore_errors=True)


def fit_detectors(
    run: Run,
    weights: Weights,
    detectors: Mapping[str, Part[Detector]],
    folder: Path,
    load: CohortLoader,
    worker: Worker,
) -> None:
    """Fit those of `detectors` that `folder` lacks. Every worker calls this, and takes its share."""
    controls = cache(lambda: load(run.training_controls()))
    model = weights.model.to(worker.device)
    for name, part in detectors.items():
        store = DetectorStore(folder / name, fingerprints(run, weights))
        if not store.complete:
            store.write(part, part.build().shards(model, controls(), run.config.seed), worker)
