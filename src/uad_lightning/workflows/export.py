"""`uad export`."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from uad_lightning.config.identity import flatten
from uad_lightning.config.schema import dump
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import controls_in
from uad_lightning.io.files import digest
from uad_lightning.io.pretrained import PREFIX
from uad_lightning.io.progress import log
from uad_lightning.io.stored import SUBJECTS
from uad_lightning.runs.copying import copy_detector, is_new, new_run, public_config, write_weights
from uad_lightning.runs.folder import Run
from uad_lightning.runs.store import DetectorStore, detector_stores, fingerprints
from uad_lightning.runs.weights import Weights

MIN_AVERAGED = 5
"""The mean and deviation of fewer people come too close to their own images."""
SUPPORT_VECTORS = "vectors"
"""The array in which an SVM, SVDD or PatchCore keeps some of the latents that it was fitted on."""


def export(
    run: str | Path, out: str | Path, controls: str | None = None, claim_rate: bool = True, trust: bool = False
) -> Path:
    """Write a copy of a run that predicts the same and holds no id, path, table or individual's image.

    Args:
        run: A finished run folder.
        out: The folder of the copy, which must be new or empty.
        controls: Who the calibration controls were, such as `38 adults from two 3 T scanners`. Pages say that the
            false-alarm rate refers to them.
        claim_rate: If false, the copy gives maps and masks, but no verdict, p-value or false-alarm rate until it is
            calibrated. That is for a run whose controls are not real healthy scans.
        trust: Allow class paths from outside this package, whose code is then run.
    """
    source, out = Run.open_finished(Path(run), None, trust), Path(out)
    if str(out).startswith(PREFIX):
        raise UserError(f"Names that start with {PREFIX} are those of the package's models. Choose another --out.")
    weights, config = Weights.load(source, source.best_checkpoint), public_config(source)
    stores = detector_stores(source, weights)
    manifests = {name: store.check_fingerprints() for name, store in stores.items()}
    settings = dump(config) | {"detectors": {name: one["method"] for name, one in manifests.items()}}
    raise_faults(f"{run} cannot be exported safely", _disclosures(source, settings))

    entries: dict[str, Any] = {
        "exported": True,
        "recalibrated": source.manifest.get("recalibrated", False),
        "holds_out": source.holds_out,
        "controls_description": controls or source.manifest.get("controls_description"),
        "claims_rate": claim_rate and source.claims_rate,
        "individual_values": source.manifest.get("individual_values", {})
        | _means_of_few(source, stores, trust)
        | {name: kept for name, one in manifests.items() if (kept := _individual_values(one))},
    }
    run_id = digest([source.manifest["id"], entries, settings])[:12]
    if is_new(out, run_id):
        with new_run(source, out, config, {"id": run_id, **entries}) as copy:
            valid_for = fingerprints(copy, write_weights(weights, copy))
            for name, store in stores.items():
                copy_detector(store, DetectorStore(copy.detectors / name, valid_for))
    for name, kept in entries["individual_values"].items():
        log.warning("The detector %s %s. Share the copy only if your data's terms allow that.", name, kept)
    return out


def _disclosures(run: Run, settings: dict[str, Any]) -> Iterator[str]:
    if (count := run.training_controls) < MIN_AVERAGED:
        yield (
            f"it has {count} training control{'s' * (count != 1)}, and their mean would show them. "
            f"Train on at least {MIN_AVERAGED}."
        )
    for name, value in flatten(settings).items():
        if any(isinstance(one, str) and PureWindowsPath(one).root for one in _items(value)):
            yield f"its setting {name} is a path on this machine. Train with a relative path there."


def _items(value: Any) -> list[Any]:
    """All the values in it, however deep."""
    if not isinstance(value, list | dict):
        return [value]
    return [one for item in (value.values() if isinstance(value, dict) else value) for one in _items(item)]


def _means_of_few(run: Run, stores: dict[str, DetectorStore], trust: bool) -> dict[str, str]:
    """The detectors that were fitted on few `val` controls, each with words as from `_individual_values`."""
    records = run.records() if (run.path / SUBJECTS).exists() else []
    count = len({record.participant_id for record in controls_in(records, "val")})
    detectors = {name: store.method(trust).detector.build() for name, store in stores.items()}
    return {
        name: f"stores voxel-wise statistics of only {count} val controls, which come close to their own maps"
        for name, detector in detectors.items()
        if detector.fits_on == "val" and detector.min_controls <= count < MIN_AVERAGED
    }


def _individual_values(manifest: dict[str, Any]) -> str | None:
    """What a detector's arrays hold of single controls, to follow its name in a sentence."""
    if any(SUPPORT_VECTORS in shard for shard in manifest["shards"]):
        return "stores support vectors or a coreset, which are the latents of individual controls, without their ids"
    classes = [value for name, value in flatten(manifest["method"]).items() if name.endswith("class_path")]
    if manifest["shards"] and not all(path.startswith("uad_lightning.") for path in classes):
        return "comes from another package, and its arrays may hold values of individual controls"
    return None
