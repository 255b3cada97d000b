"""`uad evaluate`."""

from pathlib import Path
from typing import Literal

from uad_lightning.config.run import Overrides
from uad_lightning.core.errors import UserError
from uad_lightning.experiments.maps.evaluation import evaluate_maps
from uad_lightning.io.pretrained import locate_run
from uad_lightning.io.progress import log
from uad_lightning.io.stored import EVALUATION_FOLDERS, SUBJECTS, WORK
from uad_lightning.reports.cohort import score_and_report
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import Worker, exclusive, launch
from uad_lightning.runs.store import DetectorStore, Method, stored_names
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.fitting import cohort_loader, fit_detectors
from uad_lightning.scoring.results import Results, ResultsFolder
from uad_lightning.scoring.scorer import Scorer
from uad_lightning.scoring.selection import records_to_evaluate
from uad_lightning.tracking.results import evaluation_tracker, log_results


def evaluate(
    run: str | Path | None = None,
    subjects: str | Path | None = None,
    out: str | Path | None = None,
    split: Literal["test", "val"] = "test",
    overrides: Overrides | None = None,
    trust: bool = False,
    register: bool = False,
    maps: str | None = None,
) -> Results:
    """Score scans with every detector of a run, and write their maps, metrics and report.

    Args:
        run: A run folder or `pretrained:NAME`, for its best weights, or a checkpoint in a run. For other weights
            than the best, the detectors are fitted anew into `out`.
        subjects: A subjects table. By default, the run's own.
        out: The folder to write to. By default, `evaluation` in the run (`validation` for the `val` split).
        split: The rows to score, if the table has splits. `val` is for choosing settings, and is no fair test.
        overrides: Settings of this machine or these masks, such as `trainer.devices` or `data.lesion_labels`.
        trust: Allow class paths from outside this package, whose code is then run.
        register: The scans are raw: bring them to the run's controls, and measure the maps in each scan's own space.
        maps: In place of a run, the column of `subjects` that holds another tool's maps, in which higher is more
            anomalous. They become the detector `default`. The maps of the calibration controls set its threshold.

    Raises:
        UserError: If a scan cannot be scored, once all the others are. Its `results` are then what would be returned.
    """
    if maps is not None:
        if run is not None or not (subjects and out):
            raise UserError("--maps takes the place of a run. Give it with --subjects and --out, and with no RUN.")
        return evaluate_maps(maps, Path(subjects), Path(out), split, overrides or {}, register)
    if run is None:
        raise UserError("There is nothing to evaluate. Give a RUN, or another tool's maps with --maps COLUMN.")
    given = locate_run(run)
    opened = (Run.open if given.is_file() else Run.open_finished)(given, overrides, trust)
    opened.config.trainer.hardware()
    if opened.exported and not (subjects and out):
        raise UserError(f"{run} was exported, so it holds no subjects and no results. Give both --subjects and --out.")
    register = register or opened.always_registers
    weights = Weights.load(opened, opened.best_checkpoint if given.is_dir() else given)
    is_best = given.is_dir() or (
        opened.finished and weights.digest == Weights.load(opened, opened.best_checkpoint).digest
    )
    scorer = Scorer(opened, weights, opened.detectors, trust) if is_best else None
    records, refusals = records_to_evaluate(opened, Path(subjects or opened.path / SUBJECTS), split, register)

    if opened.exported:
        log.warning("%s does not know whom it learnt from, so it cannot check that these people are new to it.", run)

    section = EVALUATION_FOLDERS[split]
    # Training will write to the folder of its own split, so other weights must not take that.
    reserved = not is_best and split == opened.config.evaluation.after_training
    default = opened.path / (f"{section}-{weights.digest[:8]}" if reserved else section)
    folder = ResultsFolder.claim(Path(out or default), "evaluation", opened, weights, records, refusals)
    with exclusive(folder.path), evaluation_tracker(opened, folder.path, section) as tracker:
        worker = launch(opened.config.trainer)
        scorer = scorer or _refit(opened, weights, folder.path, worker, trust)
        results = score_and_report(scorer, records, folder, worker, register, refusals)
        log_results(tracker, section, results, folder)
    return results.complete(len(records))


def _refit(run: Run, weights: Weights, folder: Path, worker: Worker, trust: bool) -> Scorer:
    """All the run's detectors, those added later included, fitted for other weights."""
    stored = {name: DetectorStore(run.detectors / name, {}).method(trust) for name in stored_names(run.detectors)}
    with cohort_loader(run, folder / WORK) as load:
        fit_detectors(run, weights, Method.all_in(run.config) | stored, folder / "detectors", load, worker)
    return Scorer(run, weights, folder / "detectors", trust)
