"""One run of `uad study`, in the process that the study or SLURM started for it."""

from datetime import datetime
from pathlib import Path

from uad_lightning.config.identity import LOCAL_DEFAULTS, flatten
from uad_lightning.config.schema import dump
from uad_lightning.experiments.study.folder import START, read_task
from uad_lightning.experiments.study.scoring import score_cohorts, timed_training
from uad_lightning.io.progress import log
from uad_lightning.runs.folder import Run
from uad_lightning.workflows.train import train_config


def study_run(study: str | Path, key: str, trust: bool = False) -> Path:
    """Train and test the run that the study folder has a task for, or resume it."""
    log.info("%s %s at %s.", START, key, datetime.now().isoformat(" ", "seconds"))
    config, grid, out, scorings = read_task(Path(study), key, trust)
    with timed_training(out, config.trainer):
        train_config(config, out, trust, grid)
    if scorings:
        machine = {name: value for name, value in flatten(dump(config)).items() if name in LOCAL_DEFAULTS}
        score_cohorts(Run.open_finished(out, machine, trust), scorings, trust)
    return out
