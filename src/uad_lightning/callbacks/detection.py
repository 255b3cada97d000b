"""What follows training: detectors on the best weights, then scoring through the real predictor."""

import math
from collections.abc import Sequence
from pathlib import Path

from pytorch_lightning import Callback, LightningModule, Trainer

from uad_lightning.callbacks.tracker import Tracker
from uad_lightning.core.records import ScanRecord
from uad_lightning.pipeline.evaluation import COLUMNS, Evaluation, Evaluator, claim
from uad_lightning.pipeline.fitting import CohortLoader, fit_detectors
from uad_lightning.pipeline.scoring import Scorer
from uad_lightning.reports.cohort import draw_cards, write_report
from uad_lightning.runs.folder import EVALUATION_FOLDERS, Run
from uad_lightning.runs.sharing import Worker
from uad_lightning.runs.weights import Weights

MAX_UPLOADED_SCANS = 12


class Detection(Callback):
    """Fits the run's detectors and scores one split. The ranks share both jobs.

    It reads `best.ckpt`, since the weights in memory when training ends are the last ones.
    """

    def __init__(self, run: Run, load: CohortLoader, tracker: Tracker) -> None:
        self.run, self.load, self.tracker = run, load, tracker

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, worker = self.run, Worker(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        weights = Weights.load(run, run.best_checkpoint)
        fit_detectors(run, weights, run.config.detectors, run.detectors, self.load, worker)
        split = run.config.evaluation.after_training
        if records := [record for record in run.records() if record.split == split]:
            folder = run.path / EVALUATION_FOLDERS[split]
            claim(folder, weights, records)
            # The classes are those that this command was started with.
            scorer = Scorer(run, weights, run.detectors, trust=True)
            evaluate_and_publish(scorer, records, folder, worker, self.tracker, EVALUATION_FOLDERS[split])


def evaluate_and_publish(
    scorer: Scorer, records: Sequence[ScanRecord], folder: Path, worker: Worker, tracker: Tracker, section: str
) -> Evaluation:
    """Score `records`. Rank zero then writes the tables and the report, and logs them under `section`."""
    evaluator = Evaluator(scorer, records, folder)
    evaluator.score(worker)
    evaluation = evaluator.collect()
    if worker.rank:
        return evaluation
    evaluator.write_tables(evaluation)
    cards = draw_cards(evaluator)
    write_report(evaluator, evaluation, cards)

    overall = [row for row in evaluation.summary if row["scope"] == "overall"]
    means = {f"{section}/{row['detector']}/{name}": row[f"{name}_mean"] for row in overall for name in COLUMNS}
    tracker.log_metrics({f"{section}/scans": len(records)} | {k: v for k, v in means.items() if not math.isnan(v)})
    tracker.log_table(f"{section}/summary", evaluation.summary, about_subjects=False)
    tracker.log_table(f"{section}/scans_table", evaluation.rows, about_subjects=True)
    for name in scorer.names:
        pictures = {card.record.name: card.pictures[name] for card in cards[:MAX_UPLOADED_SCANS]}
        tracker.log_subject_pictures(f"{section}/{name}/maps", pictures)
    return evaluation
