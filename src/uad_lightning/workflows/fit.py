"""`uad fit`."""

from pathlib import Path

from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.progress import log
from uad_lightning.pipeline.fitting import cohort_loader, fit_detectors, pairing_faults
from uad_lightning.runs.config import RIVALS, Overrides, check_detector_name, load_detector
from uad_lightning.runs.folder import Run
from uad_lightning.runs.schema import dump
from uad_lightning.runs.sharing import exclusive, launch
from uad_lightning.runs.store import DetectorStore, fingerprints, stored_names
from uad_lightning.runs.weights import Weights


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
        overrides: The detector's settings, such as `{"detector.estimator.nu": 0.1}`, and `trainer.devices`.
        trust: Allow class paths from outside this package, whose code is then run.
    """
    overrides = overrides or {}
    own = {key.removeprefix("detector."): value for key, value in overrides.items() if key.startswith("detector.")}
    opened = Run.open(Path(run), {k: v for k, v in overrides.items() if not k.startswith("detector.")}, trust)
    opened.require_finished()
    if Path(run).is_file():
        raise UserError(f"{run} is a file. Detectors are added to a run's best weights, so give its folder.")
    part = load_detector(opened.config.detectors.get(str(detector), detector), own, trust)
    name = name or Path(detector).stem
    check_detector_name(name, taken={*stored_names(opened.detectors), *RIVALS})
    weights = Weights.load(opened, opened.best_checkpoint)
    store = DetectorStore(opened.detectors / name, fingerprints(opened, weights))

    with exclusive(opened.path), cohort_loader(opened, opened.path) as load:
        earlier = store.part(trust) if store.complete else opened.config.detectors.get(name, part)
        if dump(earlier) != dump(part):
            raise UserError(f"{run} already has a detector called {name}, with other settings. Choose another --name.")
        controls = sum(record.split == "train" for record in opened.records())
        raise_faults(run, pairing_faults({name: part}, weights.model, controls))
        fit_detectors(opened, weights, {name: part}, opened.detectors, load, launch(opened.config.trainer))
    log.info("The detector is in %s.", store.folder)
    return store.folder
