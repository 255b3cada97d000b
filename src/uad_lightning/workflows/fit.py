"""`uad fit`."""

from pathlib import Path
from typing import Any

from uad_lightning.config.run import Overrides, check_detector_name, load_detector
from uad_lightning.config.schema import dump, resolve
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.io.stored import TRIVIAL_BASELINES
from uad_lightning.postprocess import Postprocess
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import exclusive, launch
from uad_lightning.runs.store import DetectorStore, Method, fingerprints, stored_names
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.fitting import cohort_loader, fit_detectors, pairing_faults


def fit(
    run: str | Path,
    detector: str | Path,
    name: str | None = None,
    overrides: Overrides | None = None,
    trust: bool = False,
) -> Path:
    """Fit one more detector on a run's best weights, and return its folder. Later evaluations include it.

    Args:
        run: A finished run folder.
        detector: A detector of the run's config, a detector preset, or a YAML file.
        name: What to call it. By default, the name of the preset or file.
        overrides: Settings such as `detector.estimator.nu`, `postprocess.smoothing_mm` or `trainer.devices`.
        trust: Allow class paths from outside this package, whose code is then run.
    """
    rest = dict(overrides or {})
    own, filters = (_take(rest, section) for section in ("detector.", "postprocess."))
    opened = Run.open_finished(Path(run), rest, trust)
    if opened.derived:
        raise UserError(
            f"A detector is fitted on the training scans, and {run} has none, as it was exported or calibrated from "
            "another run. Add the detector to that run, or train one of your own with `uad train --from`."
        )
    configured = Method.all_in(opened.config)
    part = load_detector(opened.config.detectors.get(str(detector), detector), own, trust)
    postprocess = Postprocess() if detector in TRIVIAL_BASELINES else opened.config.postprocess
    method = Method(part, resolve(Postprocess, dump(postprocess) | filters, "postprocess"))
    name = name or Path(detector).stem
    check_detector_name(name, taken={*stored_names(opened.detectors), *TRIVIAL_BASELINES})
    weights = Weights.load(opened, opened.best_checkpoint)
    valid_for = fingerprints(opened, weights)
    for other in stored_names(opened.detectors):
        DetectorStore(opened.detectors / other, valid_for).check_fingerprints()
    store = DetectorStore(opened.detectors / name, valid_for)

    with exclusive(opened.path), cohort_loader(opened, opened.path) as load:
        earlier = store.method(trust) if store.complete else configured.get(name, method)
        if dump(earlier) != dump(method):
            raise UserError(f"{run} already has a detector called {name}, with other settings. Choose another --name.")
        raise_faults(run, pairing_faults({name: part}, weights.model, opened.records()))
        fit_detectors(opened, weights, {name: method}, opened.detectors, load, launch(opened.config.trainer))
    return store.folder


def _take(overrides: dict[str, Any], section: str) -> dict[str, Any]:
    return {key.removeprefix(section): overrides.pop(key) for key in list(overrides) if key.startswith(section)}
