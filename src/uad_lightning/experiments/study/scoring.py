"""What one run of a study does: train, score the study's cohorts, and note how long each part took."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

from uad_lightning.config.trainer import TrainerSettings
from uad_lightning.core.findings import Finding
from uad_lightning.core.records import Scan
from uad_lightning.experiments.study.cohorts import Scoring, Timings, processor_name
from uad_lightning.processes.ranks import is_first_process
from uad_lightning.processes.threads import thread_count
from uad_lightning.reports.cohort import score_and_report
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import exclusive, launch
from uad_lightning.runs.weights import Weights, read_checkpoint
from uad_lightning.scoring.results import ResultsFolder
from uad_lightning.scoring.scorer import Scorer
from uad_lightning.scoring.selection import records_to_evaluate
from uad_lightning.tracking.results import evaluation_tracker, log_results


@contextmanager
def timed_training(run: Path, trainer: TrainerSettings) -> Iterator[None]:
    """Note what the block takes to finish the run. What an interrupted command had trained counts too."""
    timings, last = Timings.read(run), run / "checkpoints" / "last.ckpt"
    start = perf_counter() - (_trained(last)[1] or 0)
    yield
    if timings.preparing is None and is_first_process():
        timings.preparing, timings.hardware = perf_counter() - start, _hardware(trainer)
        timings.steps, timings.training = _trained(last)
        timings.write(run)


def _trained(checkpoint: Path) -> tuple[int | None, float | None]:
    """The steps in a checkpoint, and the seconds on its timer."""
    stored = read_checkpoint(checkpoint) if checkpoint.is_file() else {}
    timers = (
        state["time_elapsed"]["train"] for state in stored.get("callbacks", {}).values() if "time_elapsed" in state
    )
    return stored.get("global_step") or None, next(timers, None)


def _hardware(trainer: TrainerSettings) -> str:
    threads, chosen = thread_count(), trainer.hardware()
    cpu = f"{threads} thread{'s' * (threads > 1)} of {processor_name()}"
    each = cpu if chosen["accelerator"] == "cpu" else f"{torch.cuda.get_device_name()} with {cpu}"
    ranks = chosen["num_nodes"] * (len(chosen["devices"]) if isinstance(chosen["devices"], list) else chosen["devices"])
    return each if ranks == 1 else f"{ranks} × {each}"


class _TimedScorer(Scorer):
    seconds: list[float]
    raw_at_once = 1  # Other scans would slow the one that is timed.

    def find(self, scan: Scan, tissue: np.ndarray | None) -> dict[str, Finding]:
        start = perf_counter()
        findings = super().find(scan, tissue)
        self.seconds.append(round(perf_counter() - start, 4))
        return findings


def score_cohorts(run: Run, scorings: Sequence[Scoring], trust: bool) -> None:
    """Evaluate a finished run on each table. A scan that cannot be scored is raised once all the others are done."""
    scorer = _TimedScorer(run, Weights.load(run, run.best_checkpoint), run.detectors, trust)
    worker, timings, done = launch(run.config.trainer), Timings.read(run.path), []
    for one in scorings:
        raw = one.registrations is not None
        scorer.registrations, scorer.seconds = Path(one.registrations) if one.registrations else None, []
        records, refusals = records_to_evaluate(run, Path(one.table), "test", raw)
        folder = ResultsFolder.claim(run.path / one.folder, "evaluation", run, scorer.weights, records, refusals)
        folder = replace(folder, images=one.pages)
        with exclusive(folder.path), evaluation_tracker(run, folder.path, one.folder) as tracker:
            results = score_and_report(scorer, records, folder, worker, raw, refusals)
            log_results(tracker, one.folder, results, folder)
        timings.scans.setdefault(one.folder, []).extend(scorer.seconds)
        timings.scored[one.folder] = one.key
        if is_first_process():
            timings.write(run.path)
        done.append((results, len(records)))
    for results, submitted in done:
        results.complete(submitted)
