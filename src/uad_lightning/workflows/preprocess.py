"""`uad preprocess`."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from uad_lightning.cohort.prepared import MARKER, SCANS, is_only_scored
from uad_lightning.cohort.table import write_table
from uad_lightning.core.channels import anchor_channel
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord
from uad_lightning.core.wording import for_trained_run, using_trained_run, without_folders
from uad_lightning.io.images import write_volume
from uad_lightning.io.outputs import OutputFolder
from uad_lightning.io.progress import log, track
from uad_lightning.io.pseudonyms import without_identity
from uad_lightning.io.tsv import write_tsv
from uad_lightning.registration.batch import Done, Failed, prepare_all, record_failure, write_quality
from uad_lightning.registration.outputs import image_paths, without_raw_images
from uad_lightning.registration.plan import PreprocessPlan, plan_in_template, raw_records, with_window
from uad_lightning.registration.recipe import Method
from uad_lightning.registration.sampling import Image
from uad_lightning.registration.steps import Target

TABLE, QUALITY, FAILED, TEMPLATE = "subjects.tsv", "quality.tsv", "failed.tsv", "template.nii.gz"
OUTPUTS = (TABLE, QUALITY, FAILED, TEMPLATE, SCANS)
FAILED_COLUMNS = ("participant_id", "session_id", "reason")


def preprocess(
    table: str | Path,
    out: str | Path,
    registration: Method | None = None,
    voxel_size: float | None = None,
    template: str | Path | None = None,
    bias_correction: bool = True,
    suvr_region: str | Path | None = None,
    channels: Sequence[str] | None = None,
    jobs: int | None = None,
    like: str | Path | None = None,
    trust: bool = False,
    time_window: Sequence[float] | None = None,
) -> Path:
    """Bring raw scans to one grid in MNI space, and return their subjects table. Repeating the command resumes.

    Scans that fail are listed in `failed.tsv`. Such a row stays in the table if it is a patient's to be tested, or with
    `like`, so that evaluations count it as missed.

    Args:
        table: The subjects table of the raw scans.
        out: The folder to write to.
        registration: `affine`, which is the default, or `nonlinear` to add SyN.
        voxel_size: Of the results, in millimetres. The default is 2.
        template: A brain-only image to register to, in place of MNI's.
        bias_correction: Whether to run N4 on the weighted MRI channels.
        suvr_region: What PET is divided by: `cerebellum` (the default in MNI space), `brain`, `none`, or a mask in
            the template's space.
        channels: The columns to prepare. The default is every column of scans.
        jobs: How many scans to work on at once. The default is one for each core.
        like: A run, whose grid, channels and recipe are used in place of the six settings before `jobs`.
        trust: Allow class paths from outside this package in that run, whose code is then run.
        time_window: For dynamic PET, the start and end of the frames to average, in minutes after the injection.
            The default is all of them, unless they start at the injection.
    """
    if jobs is not None and jobs < 1:
        raise UserError(f"jobs is {jobs}. Choose 1 or more, or leave it out to use every core.")
    if like is None:
        columns = [channels] if isinstance(channels, str) else channels
        plan = plan_in_template(Path(table), columns, template, voxel_size, registration, bias_correction, suvr_region)
    else:
        chosen = {
            "--registration": registration,
            "--voxel-size": voxel_size,
            "--template": template,
            "--no-bias-correction": None if bias_correction else True,
            "--suvr-region": suvr_region,
            "--channels": channels,
        }
        if extra := [flag for flag, value in chosen.items() if value is not None]:
            raise UserError(f"--like takes the grid, channels and recipe from the run. Leave out {', '.join(extra)}.")
        plan = _like_run(Path(table), Path(like), trust)
    if time_window is not None:
        plan = replace(plan, recipe=with_window(plan.recipe, time_window))
    plan.recipe.require_packages()
    records, target, folder = plan.records, plan.target, Path(out).absolute()
    names = list(records[0].channels)
    given = [Path(path) for path in (table, template, suvr_region) if path is not None]
    _protect_inputs(folder, [*given, *(path for record in records for path in image_paths(record).values())])
    settings = {"version": version("uad_lightning"), "channels": names, **plan.space, "recipe": plan.recipe.to_json()}
    log.info("Registering %s to a grid of %s.", anchor_channel(names), target.image.grid)
    with OutputFolder(folder / MARKER, OUTPUTS).writing(settings):
        prepared = prepare_all(records, target, plan.recipe, folder, jobs, plan.one_mask)
        outcomes = list(track(prepared, "Preprocessing scans", len(records)))
        done = [outcome for outcome in outcomes if isinstance(outcome, Done)]
        if done:
            write_volume(folder / TEMPLATE, target.image.data, target.image.grid)
            remedy = (
                "`uad evaluate --register` measures them at their own size." if like else "Use a smaller voxel_size."
            )
            write_quality(folder / QUALITY, done, remedy)
            _write_tables(folder, records, outcomes, keep_all=like is not None)
        elif not (folder / SCANS).exists():
            (folder / MARKER).unlink()  # nothing was made, so other settings may be tried here
    failures = [f"{outcome.name}: {outcome.reason}" for outcome in outcomes if isinstance(outcome, Failed)]
    raise_faults(
        f"{table} ({len(done)} of {len(records)} scans are ready in {folder}, and a repeat skips them)"
        if done
        else table,
        map(for_trained_run, failures) if like else failures,
    )
    return folder / TABLE


def _write_tables(
    folder: Path, records: Sequence[ScanRecord], outcomes: Sequence[Done | Failed], keep_all: bool
) -> None:
    rows, failed = [], []
    for record, outcome in zip(records, outcomes, strict=True):
        if isinstance(outcome, Done):
            rows.append(outcome.record)
            continue
        reason = without_identity(outcome.reason, record)
        failed.append(
            dict(zip(FAILED_COLUMNS, (record.participant_id, record.session_id, without_folders(reason)), strict=True))
        )
        if keep_all or is_only_scored(record):
            rows.append(record_failure(record, reason, folder))
    write_tsv(folder / FAILED, failed, FAILED_COLUMNS)
    write_table(folder / TABLE, list(map(without_raw_images, rows)))


def _like_run(table: Path, path: Path, trust: bool) -> PreprocessPlan:
    """As `--register` does it: to the mean of the run's controls."""
    from uad_lightning.runs.folder import Run  # It loads torch and Lightning, which are not needed otherwise.

    run = Run.open_finished(path, None, trust)
    if run.grid.is_picture:
        raise UserError(f"{run.name} was trained on 2D pictures, which need no preprocessing. Give them as they are.")
    with using_trained_run():
        records = raw_records(table, run.channels)
    reference = run.reference
    mean = reference.mean(anchor_channel(run.channels))
    target = Target(Image(mean.data, mean.grid), reference.mask, own_contrast=True)
    space = {"grid": run.grid.to_json(), "template": hashlib.sha256(mean.data.tobytes()).hexdigest()}
    return PreprocessPlan(records, target, run.recipe, space, reference.shared_mask is not None)


def _protect_inputs(folder: Path, inputs: Sequence[Path]) -> None:
    outputs = [(folder / name).resolve() for name in OUTPUTS]
    for path in inputs:
        if any(map(path.resolve().is_relative_to, outputs)):
            raise UserError(f"{path} is an input, but lies where the results would be written. Choose another --out.")
