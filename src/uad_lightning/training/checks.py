"""Refusing a table or a method that cannot train, before a run folder is made."""

from collections.abc import Sequence
from functools import partial

from uad_lightning.cohort.checks import check_scans, own_reference
from uad_lightning.cohort.leaks import misplaced_patients
from uad_lightning.cohort.splits import SUPERVISED_SHARES, by_person
from uad_lightning.config.run import Config
from uad_lightning.core.errors import raise_faults
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord, controls_in
from uad_lightning.data.module import CohortDataModule
from uad_lightning.io.progress import log
from uad_lightning.models import Model
from uad_lightning.postprocess import too_few_note
from uad_lightning.runs.weights import build_model
from uad_lightning.scoring.fitting import pairing_faults
from uad_lightning.training.assembly import check_trainer

MAX_BRAIN_MM3 = 3e6
LABELLED = "uad_lightning.data.LabelledDataModule"


def check_cohort(config: Config, records: Sequence[ScanRecord], checked_grid: Grid | None = None) -> Grid:
    """Refuse a table that no method could train on, before the run folder is made. Returns the scans' grid.

    With `checked_grid`, the same scans have passed under another split, and are not read again.
    """
    data = config.for_table(records).data.build()
    faults = partial(data.table_faults, records)
    if checked_grid is not None:
        raise_faults(data.subjects, faults())
        return checked_grid
    reference = None if config.evaluation.allow_unlike else own_reference(records, data.reader)
    grid = check_scans(data.subjects, records, data.reader, table_faults=faults, reference=reference)
    if reference and not records[0].brain_mask and reference.mask.sum() * grid.voxel_size.prod() > MAX_BRAIN_MM3:
        log.warning(
            "The scans have no brain_mask and are not zero outside the brain, so skull and air count as brain in maps "
            "and metrics. `uad preprocess` and `uad resample --mask` add masks."
        )
    calibrating = by_person(controls_in(records, "calibration"))
    if note := too_few_note(len(calibrating), config.evaluation.false_alarm_rate):
        log.warning("%s", note)
    return grid


def check_method(config: Config, records: Sequence[ScanRecord], grid: Grid) -> None:
    """Refuse a model, detector, transform or callback that cannot work here, and fetch what the model needs."""
    channels = len(records[0].channels)
    model, data = build_model(config, channels, grid), config.data.build()
    faults = [*_supervision_faults(model, data, records), *pairing_faults(config.detectors, model, records)]
    raise_faults("This config cannot train on this table", faults)
    model.check_group_size(data.samples_per_group(len(controls_in(records, "train"))))
    if data.transforms:
        data.check_transforms(grid.colours or channels, grid)
    check_trainer(config.trainer)
    model.prepare_data()


def _supervision_faults(model: Model, data: CohortDataModule, records: Sequence[ScanRecord]) -> list[str]:
    """A study checks its table for one of its methods, but whether patients may be in `train` depends on each."""
    if model.supervised != data.supervised:
        learns, remedy = ("patients too", "Set") if model.supervised else ("controls only", "Do not set")
        return [f"{type(model).__name__} learns from {learns}. {remedy} data.class_path to {LABELLED}."]
    if model.supervised and not any(record.group == "patient" for record in data.learns_from(records, "train")):
        return [
            "it is supervised, but there is no patient in the train split. Put some there, such as with "
            f"`uad split TABLE --patient-shares {' '.join(map(str, SUPERVISED_SHARES))} --out NEW_TABLE`."
        ]
    return misplaced_patients(records, data.allow_patients)
