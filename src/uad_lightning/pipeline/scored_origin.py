"""The origin of an evaluation that has just been scored, with what only the open run knows."""

from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path

from uad_lightning.core.files import read_json
from uad_lightning.core.layout import FUSION, WORK
from uad_lightning.pipeline.fusion import FUSED
from uad_lightning.pipeline.origin import Origin
from uad_lightning.pipeline.scoring import for_probabilities
from uad_lightning.postprocess import Calibration
from uad_lightning.runs.folder import Run
from uad_lightning.runs.store import DetectorStore


def scored_origin(folder: Path, run: Run, scored: Collection[str]) -> Origin:
    """It has this command's label settings, and the colour scales of the `scored` detectors as on their pages."""
    origin = Origin.in_files(folder, run.path)
    scales = {name: _drawn(run, name, scale) for name, scale in origin.scales.items() if name in scored}
    if (folder / FUSION).is_file():
        measures = list(map(read_json, (folder / WORK / "calibration").glob("[0-9]*.json")))
        calibration = Calibration.of((one[0] for one in measures), (one[1] for one in measures))
        scales[FUSED] = for_probabilities(calibration).scale
    detectors = {name: method for name, method in origin.detectors.items() if name in scored}
    return replace(origin, reader=asdict(run.reader), detectors=detectors, scales=scales)


def _drawn(run: Run, name: str, scale: tuple[float, float]) -> tuple[float, float]:
    store = DetectorStore(run.detectors / name, {})
    # The scorer has loaded this class already, with the user's consent if it needed any.
    part = store.method(trust=True).detector if store.complete else run.config.detectors.get(name)
    return for_probabilities(Calibration((), scale)).scale if part and part.build().calibrated else scale
