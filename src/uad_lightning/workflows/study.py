"""`uad study`."""

from collections.abc import Sequence
from pathlib import Path

from uad_lightning.config.run import Overrides
from uad_lightning.core.errors import UserError
from uad_lightning.experiments.study.folder import COMPARISON, TABLE, StudyFolder
from uad_lightning.experiments.study.plan import load_plan
from uad_lightning.experiments.study.results import write_results
from uad_lightning.experiments.study.running import refuse_slurm_settings, run_study
from uad_lightning.io.progress import log
from uad_lightning.workflows.compare import compare


class RunsFailedError(UserError):
    """Some of a study's runs failed. The others were not stopped."""

    exit_status = 1


def study(
    source: str | Path,
    out: str | Path,
    subjects: str | Path | None = None,
    overrides: Overrides | None = None,
    seeds: Sequence[int] | None = None,
    jobs: int | None = None,
    slurm: bool = False,
    wait: bool = True,
    start: bool = True,
    trust: bool = False,
    methods: Sequence[str] = (),
    threads: int | None = None,
) -> Path:
    """Train and test each method with each seed and fold on one split, compare them, and return the study folder.

    Repeating the call skips the runs that are finished or queued, and resumes or retries the others.

    Args:
        source: A shipped study's name, or a YAML file.
        out: The study folder.
        subjects: The subjects table: short for the setting `data.subjects`.
        overrides: Settings for every run, by dotted name, such as `{"trainer.devices": 4, "slurm.partition": "gpu"}`.
        seeds: In place of the file's.
        jobs: How many runs go at once. By default, one on this machine, and all that SLURM will take.
        slurm: Submit the runs to SLURM.
        wait: Stay until the submitted runs end.
        start: Without it, the study is checked and `runs.tsv` brought up to date, but no run is started.
        trust: Allow class paths from outside this package, whose code is then run.
        methods: Run and compare only these, in this order. The others' runs stay in the folder.
        threads: For each run on this machine. By default, the runs that go at once share the cores.

    Raises:
        RunsFailedError: Once the other runs are done and compared.
    """
    given = {"data.subjects": subjects, "seeds": seeds}
    plan = load_plan(source, {**(overrides or {}), **{k: v for k, v in given.items() if v is not None}}, trust, methods)
    if start and not slurm:
        refuse_slurm_settings(plan, overrides or {})
    folder = StudyFolder(Path(out), plan)
    with run_study(folder, trust, jobs, slurm, wait, start, threads) as has_ended:
        if has_ended:
            _compare(folder)
    return Path(out)


def _compare(folder: StudyFolder) -> None:
    """Compare the finished runs, and raise for the others."""
    counts, design = folder.counts(), folder.plan.design
    failures = (
        f"{counts['failed']} of {counts.total()} runs failed. {folder.path / TABLE} gives each one's cause and log. "
        "Repeat the command to try them again."
    )
    try:
        if counts["finished"]:
            if design.benchmark:
                log.info("The results are in %s", write_results(folder, design.benchmark))
            for name in (None, *design.tables):
                out = folder.path / (f"{COMPARISON}-{name}" if name else COMPARISON)
                log.info("The comparison is in %s", compare([folder.path], out, cohort=name))
    except UserError as error:
        if not counts["failed"]:
            raise
        log.warning("%s", error)
    if counts["failed"]:
        raise RunsFailedError(failures)
