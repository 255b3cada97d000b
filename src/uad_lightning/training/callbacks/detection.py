"""What follows training: detectors on the best weights, then scoring through the real predictor."""

from dataclasses import replace

from pytorch_lightning import Callback, LightningModule, Trainer

from uad_lightning.io.stored import EVALUATION_FOLDERS
from uad_lightning.reports.cohort import score_and_report
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import Worker
from uad_lightning.runs.store import Method
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.fitting import CohortLoader, fit_detectors
from uad_lightning.scoring.results import ResultsFolder
from uad_lightning.scoring.scorer import Scorer
from uad_lightning.tracking.results import log_results
from uad_lightning.tracking.sweeps import check_trial
from uad_lightning.tracking.tracker import Tracker


def worker_of(trainer: Trainer) -> Worker:
    return Worker(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


class Detection(Callback):
    """Fits the run's detectors and scores one split. The ranks share both jobs.

    It reads `best.ckpt`, since the weights in memory when training ends are the last ones.
    """

    def __init__(self, run: Run, load: CohortLoader, tracker: Tracker) -> None:
        self.run, self.load, self.tracker = run, load, tracker
        check_trial(run.records())

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.detect(worker_of(trainer))

    def detect(self, worker: Worker, weights: Weights | None = None) -> None:
        run = self.run
        weights = weights or Weights.load(run, run.best_checkpoint)
        fit_detectors(run, weights, Method.all_in(run.config), run.detectors, self.load, worker)
        split = run.config.evaluation.after_training
        if records := [record for record in run.records() if record.split == split]:
            folder = ResultsFolder.claim(run.path / EVALUATION_FOLDERS[split], "evaluation", run, weights, records)
            folder = replace(folder, images=split == "test" or run.config.keeps_images)
            # The classes are those that this command was started with.
            scorer = Scorer(run, weights, run.detectors, trust=True)
            results = score_and_report(scorer, records, folder, worker)
            log_results(self.tracker, EVALUATION_FOLDERS[split], results, folder)
            results.complete(len(records))
