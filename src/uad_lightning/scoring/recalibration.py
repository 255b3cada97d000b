"""Centring a run's detectors on other controls, and setting their thresholds there."""

import hashlib
import math
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from uad_lightning.cohort.checks import as_fault_of
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.geometry import Region
from uad_lightning.core.records import Cohort, Scan, ScanRecord
from uad_lightning.detectors import Detector, ScanView
from uad_lightning.io.disk import require_room, write_array
from uad_lightning.io.progress import track
from uad_lightning.postprocess import Calibration, Measure
from uad_lightning.processes.threads import MAX_RAW_SCANS_IN_FLIGHT, thread_map
from uad_lightning.runs.copying import copy_shards
from uad_lightning.runs.folder import Run
from uad_lightning.runs.store import DetectorStore, Method, fingerprints
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.raw import naming_originals, register_to
from uad_lightning.scoring.scorer import Mapper, read_scan


def is_recentred(detector: Detector) -> bool:
    """Whether it is fitted on held-out controls, and can score each of them as if it had been left out."""
    return detector.fits_on == "val" and detector.val_is_held_out


@dataclass(frozen=True)
class Controls:
    """Scans as a run scores them, and their tissue maps. Their images are those of `cohort`."""

    cohort: Cohort
    scans: list[tuple[Scan, np.ndarray | None]]


def read_controls(run: Run, table: Path, records: Sequence[ScanRecord], register: bool, scratch: Path) -> Controls:
    """Each is read once, as `predict` reads it, into a file in `scratch`. The faults of all come together."""
    shape = (len(records), run.grid.colours or len(run.channels), *run.grid.shape)
    require_room(scratch, 8 * math.prod(shape), f"Calibrating on {len(records)} scans", "Make room there.")
    images = np.asarray(np.lib.format.open_memmap(scratch / "images.npy", "w+", np.float32, shape))
    scans, faults = [], []
    title = "Registering controls" if register else "Reading controls"

    def read(record: ScanRecord) -> tuple[Scan, np.ndarray | None] | UserError:
        try:
            with as_fault_of(record.name):
                return _registered(run, record, scratch) if register else read_scan(run, record)
        except UserError as error:
            return error

    # The threads must have ended before an interrupted caller deletes `scratch`.
    with closing(thread_map(read, records, MAX_RAW_SCANS_IN_FLIGHT)) as outcomes:
        for outcome, image in track(zip(outcomes, images, strict=True), title, len(records)):
            if isinstance(outcome, UserError):
                faults.append(str(outcome))
            else:
                scan, tissue = outcome
                image[:] = run.leveller.level(scan.image)
                scans.append((replace(scan, image=image), tissue))
    raise_faults(table, faults)
    coverage = sum((scan.mask for scan, _ in scans), np.zeros(run.grid.shape, np.int32))
    return Controls(Cohort(images, coverage, run.grid, tuple(run.channels)), scans)


def _registered(run: Run, record: ScanRecord, scratch: Path) -> tuple[Scan, np.ndarray | None]:
    with tempfile.TemporaryDirectory(dir=scratch) as copies, naming_originals(record, Path(copies)):
        _, scan, tissue, _ = register_to(run, record, Path(copies))
    return scan, tissue


def recalibrate(
    run: Run,
    weights: Weights,
    sources: dict[str, tuple[DetectorStore, Method]],
    controls: Controls,
    scratch: Path,
) -> None:
    """Give `run` the detectors of `sources`, with thresholds from `controls`."""
    model: Any = _Remembering(weights.model, scratch)
    mappers, plans = {}, {}
    for name, (source, method) in sources.items():
        store, detector = DetectorStore(run.detectors / name, fingerprints(run, weights)), method.detector.build()
        if is_recentred(detector):
            count = len(fits := detector.shards(model, controls.cohort, run.config.seed))
            for index, fit in enumerate(fits):
                store.write_shard(index, fit)
        else:
            count = copy_shards(source, store)
        mappers[name] = Mapper(detector, method.postprocess, partial(store.shards, count))
        plans[name] = store, store.plan(method, count)

    measures: dict[str, list[Measure]] = {name: [] for name in mappers}
    for scan, tissue in track(controls.scans, "Scoring controls", len(controls.scans)):
        view, again = (ScanView(scan, one, run.config.seed) for one in (weights.model, model))
        for name, mapper in mappers.items():
            left_out = is_recentred(mapper.detector)
            measures[name].append(mapper.measure(again if left_out else view, run.channels, tissue, left_out))
    for name, (store, plan) in plans.items():
        calibration = Calibration.of(measures[name], mappers[name].postprocess.extent_weight)
        store.finish(plan, calibration, run.config.evaluation.false_alarm_rate)


class _Remembering:
    """A model that keeps its scores in `folder`, as centring and calibrating both ask for those of each control."""

    def __init__(self, model: Any, folder: Path) -> None:
        self._model, self._folder = model, folder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def score(self, image: np.ndarray, region: Region) -> torch.Tensor:
        key = hashlib.sha256(image.tobytes() + region.mask.tobytes() + repr(region.box).encode())
        if not (path := self._folder / f"{key.hexdigest()}.npy").exists():
            write_array(path, self._model.score(image, region).cpu().numpy())
        return torch.from_numpy(np.load(path))
