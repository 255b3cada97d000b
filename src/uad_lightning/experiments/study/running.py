"""Checking a study's runs, and starting those that are left to do, here or on SLURM."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from uad_lightning.config.run import Overrides
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.geometry import Grid
from uad_lightning.experiments.study.cluster import in_queue, read_queue, submit_runs, wait_for_queue
from uad_lightning.experiments.study.folder import IDENTITY, Attempt, StudyFolder
from uad_lightning.experiments.study.local import run_here, slot_environments
from uad_lightning.experiments.study.plan import Plan, PlannedRun, raise_method_faults
from uad_lightning.experiments.study.slurm import SlurmSettings, require_slurm
from uad_lightning.io.progress import log
from uad_lightning.runs.sharing import exclusive
from uad_lightning.training.checks import check_cohort, check_method


@contextmanager
def run_study(
    folder: StudyFolder,
    trust: bool,
    jobs: int | None,
    slurm: bool,
    wait: bool = True,
    start: bool = True,
    threads: int | None = None,
) -> Iterator[bool]:
    """Do the runs, and yield whether all have ended, while the folder is still locked. The options are `study`'s."""
    for flag, count in {"--jobs": jobs, "--threads": threads}.items():
        if count is not None and count < 1:
            raise UserError(f"{flag} is {count}, but it must be 1 or more.")
    if slurm and threads:
        raise UserError("--threads is for runs on this machine. With --slurm, give --slurm.cpus_per_task instead.")
    if slurm:
        require_slurm()
    with ExitStack() as held:
        # A new folder is made only once all is checked.
        if existed := (folder.path / IDENTITY).exists():
            held.enter_context(exclusive(folder.path))
            folder.load()
            read_queue(folder)
        folder.refuse_changes(trust)
        runs = _left_to_do(folder)
        if slurm:
            for run in runs:
                run.slurm.request(run.config.trainer)
        slots = (
            slot_environments([run.config.trainer for run in runs], jobs or 1, threads) if start and not slurm else []
        )
        grids = _check(folder, runs)
        folder.check_cohorts(runs)
        folder.freeze()
        if not existed:
            held.enter_context(exclusive(folder.path))
            folder.load()
            runs = _left_to_do(folder)  # Another command may have come while the scans were checked.
        folder.save()
        log.info("Runs: %s.", ", ".join(f"{count} {status}" for status, count in folder.counts().items()))
        if start:
            for run in runs:
                folder.write_task(run, grids.get(run.key))
            words = ["--trust"] if trust else []
            tasks = {run.key: ([str(folder.path), run.key, *words], folder.log(run.key)) for run in runs}
            if slurm:
                submit_runs(folder, runs, tasks, jobs)
            else:
                _run_here(folder, tasks, slots)
            if wait:
                wait_for_queue(folder)
        yield start and _has_ended(folder)


def refuse_slurm_settings(plan: Plan, overrides: Overrides) -> None:
    """For runs that go on this machine. SLURM settings in a file only get a warning, as it may serve both uses."""
    if flags := [name for name in overrides if name.startswith("slurm")]:
        raise UserError(f"--{flags[0]} is given, but the runs would go on this machine. Add --slurm.")
    if any(run.slurm != SlurmSettings() for run in plan.runs):
        log.warning("The study has slurm settings, but without --slurm its runs go on this machine.")


def _left_to_do(folder: StudyFolder) -> list[PlannedRun]:
    unfinished, queued = [run for run in folder.plan.runs if folder.status(run.key) != "finished"], in_queue(folder)
    raise_faults(
        f"The study in {folder.path}",
        (
            f"{run.key} is in SLURM's queue with other settings. Undo the change, wait for it, or cancel it with "
            f"`scancel {folder.attempts[run.key].job}`."
            for run in unfinished
            if run.key in queued and folder.task_differs(run)
        ),
    )
    return [run for run in unfinished if run.key not in queued]


def _check(folder: StudyFolder, runs: Sequence[PlannedRun]) -> dict[str, Grid]:
    """Make `train`'s checks for the runs that have not begun, reading the scans once. Returns each run's grid."""
    scans: dict[Any, Grid] = {}
    grids, passed, faulty = {}, set(), defaultdict(list)
    for run in runs:
        if folder.has_begun(run.key):
            continue
        config, records, data = run.config, folder.records(run), run.config.data.build()
        reading = (data.channels, data.reader, config.evaluation.allow_unlike)
        if (reading, run.fold) not in passed:
            if not any(record.split == "test" for record in records):
                raise UserError(f"{data.subjects} has no row in the test split, so there is nothing to compare on.")
            scans[reading] = check_cohort(config, records, scans.get(reading))
        if (run.method, run.fold) not in passed:
            try:
                check_method(config, records, scans[reading])
            except UserError as error:
                faulty[str(error)].append(run.method)
        passed |= {(reading, run.fold), (run.method, run.fold)}
        grids[run.key] = scans[reading]
    raise_method_faults("The study", faulty)
    return grids


def _run_here(folder: StudyFolder, tasks: dict[str, tuple[list[str], Path]], slots: Sequence[dict[str, str]]) -> None:
    def started(key: str) -> None:
        log.info("%s is running. Its log is %s", key, folder.log(key))
        folder.attempts[key] = Attempt("running")
        folder.save()

    def ended(key: str, cause: str) -> None:
        folder.note_end(key, cause)
        folder.save()

    try:
        run_here(tasks, slots, started, ended)
    finally:
        folder.note_interruptions()
        folder.save()


def _has_ended(folder: StudyFolder) -> bool:
    counts = folder.counts()
    if counts["queued"] or counts["running"]:
        log.info("Repeat the command to compare the runs once they are done.")
        return False
    if not in_queue(folder):
        folder.drop_cache()
    return True
