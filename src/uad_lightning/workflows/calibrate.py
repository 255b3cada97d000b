"""`uad calibrate`."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from uad_lightning.cohort.leaks import repeat_faults
from uad_lightning.cohort.splits import by_person
from uad_lightning.cohort.table import read_table
from uad_lightning.config.run import Overrides
from uad_lightning.config.schema import dump
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord, controls_in
from uad_lightning.core.wording import using_trained_run
from uad_lightning.io.files import DRAFT, digest
from uad_lightning.io.pretrained import refuse_writing
from uad_lightning.io.stored import SUBJECTS
from uad_lightning.postprocess.calibration import controls_needed
from uad_lightning.runs.copying import is_new, new_run, public_config, write_weights
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import launch
from uad_lightning.runs.starting import subject_entries, write_subjects
from uad_lightning.runs.store import detector_stores
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.recalibration import is_recentred, read_controls, recalibrate
from uad_lightning.scoring.refusals import all_faults, find_refusals


def calibrate(
    run: str | Path,
    subjects: str | Path,
    out: str | Path,
    register: bool = False,
    overrides: Overrides | None = None,
    trust: bool = False,
) -> Path:
    """Make a new run with the weights of `run`, centred and thresholded on other controls. Nothing is trained.

    Args:
        run: A finished run folder, or a pretrained model such as `pretrained:t1`, which always registers.
        subjects: A table of healthy scans. All its people are used, whatever their split, each with their first row.
        out: The new run's folder, which must be new or empty.
        register: The scans are raw: bring them to the run's controls, as `predict` does.
        overrides: Settings such as `evaluation.false_alarm_rate`.
        trust: Allow class paths from outside this package, whose code is then run.
    """
    source, table, out = Run.open_finished(Path(run), overrides, trust), Path(subjects), Path(out)
    if source.config.trainer.devices != 1 or source.config.trainer.num_nodes != 1:
        raise UserError("Calibrating uses one device. Leave out trainer.devices and trainer.num_nodes.")
    refuse_writing(out)
    register, weights = register or source.always_registers, Weights.load(source, source.best_checkpoint)
    detectors = {name: (store, store.method(trust)) for name, store in detector_stores(source, weights).items()}
    built = [method.detector.build() for _, method in detectors.values()]
    fewest = max((detector.min_controls for detector in built if is_recentred(detector)), default=1)
    controls = _checked_controls(source, table, register, fewest)

    config = public_config(source)
    entries = subject_entries(controls, source) | {"recalibrated": True, "raw_controls": register}
    methods = {name: dump(method) for name, (_, method) in detectors.items()}
    run_id = digest([source.manifest["id"], entries, dump(config), methods])[:12]
    if not is_new(out, run_id):
        return out
    with new_run(source, out, config, {"id": run_id, **entries}) as new:
        with tempfile.TemporaryDirectory(prefix=DRAFT, dir=new.path, ignore_cleanup_errors=True) as scratch:
            ready = read_controls(source, table, controls, register, Path(scratch).absolute())
            weights = write_weights(weights, new)
            weights.model.to(launch(source.config.trainer).device)
            recalibrate(new, weights, detectors, ready, Path(scratch))
            del ready  # Some systems cannot delete a file that is still mapped.
        write_subjects(new.path, controls)
    return out


def _checked_controls(run: Run, table: Path, register: bool, fewest: int) -> list[ScanRecord]:
    """One scan of each person, as their sessions are not independent."""
    with using_trained_run():
        records = read_table(table, run.channels, ("split", "healthy"))
    firsts = [rows[0] for rows in by_person(records).values()]
    controls = [replace(record, split="calibration", group="control", lesion=None) for record in firsts]
    raise_faults(table, _table_faults(run, records, len(controls), fewest))
    refusals = find_refusals(run, controls, register)
    # The run's own calibration controls taught it nothing, so they may serve again.
    own = controls_in(run.records(), "calibration") if (run.path / SUBJECTS).exists() else []
    others = [one for one in controls if one.channels not in [record.channels for record in own]]
    raise_faults(table, [*all_faults(refusals), *repeat_faults(controls), *run.reuse_faults(others, "calibrating")])
    return controls


def _table_faults(run: Run, records: Sequence[ScanRecord], people: int, fewest: int) -> Iterator[str]:
    if patients := [one.name for one in records if one.group == "patient" or (one.lesion and one.group is None)]:
        who = f"{len(patients)} rows, such as {patients[0]}, are patients" if patients[1:] else None
        yield (
            f"{who or f'{patients[0]} is a patient'}, but calibrating needs healthy people only. "
            "Give a table without patients."
        )
    rate = run.config.evaluation.false_alarm_rate
    if people < (needed := max(controls_needed(rate), fewest)):
        lowest = math.ceil(1000 / (people + 1)) / 1000
        higher = f", or accept a higher rate with --evaluation.false_alarm_rate {lowest:g}"
        yield (
            f"it has {people} {'person' if people == 1 else 'people'}, but a false-alarm rate of {100 * rate:g}% needs "
            f"at least {needed} controls. Add more{higher if people >= fewest else ''}."
        )
