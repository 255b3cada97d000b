"""`uad train`."""

import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from pytorch_lightning.utilities.exceptions import SIGTERMException

from uad_lightning.config.run import Config, Overrides, load_config
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.data.module import CohortDataModule
from uad_lightning.io.progress import log
from uad_lightning.models import Model
from uad_lightning.models.fixed import FixedModel
from uad_lightning.processes.ranks import is_first_process
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import exclusive, launch
from uad_lightning.runs.starting import earlier_run, finish_run, start_run
from uad_lightning.runs.weights import build_model, read_checkpoint, store_fixed
from uad_lightning.scoring.fitting import cohort_loader
from uad_lightning.tracking.tracker import Tracker
from uad_lightning.training.assembly import make_trainer
from uad_lightning.training.callbacks.checkpoints import BestAndLast
from uad_lightning.training.callbacks.detection import Detection
from uad_lightning.training.callbacks.history import History
from uad_lightning.training.callbacks.monitoring import ReconstructionPictures, TrainingProgress
from uad_lightning.training.callbacks.outputs import CheckOutputs
from uad_lightning.training.callbacks.transfer import InitialWeights
from uad_lightning.training.checks import check_cohort, check_method
from uad_lightning.training.requeue import requeue_on_signal
from uad_lightning.training.transfer import Source

NEEDLESS_WARNINGS = (
    ".*does not have many workers",  # a batch is one indexed read, which worker processes would only slow
    ".*smaller than the logging interval",  # each validation logs the steps before it
    ".*resuming from a checkpoint that ended before the epoch ended",  # batches are numbered, so this is exact
    ".*(isinstance.treespec, LeafSpec|functional.all_gather is deprecated)",  # Lightning's own use of torch
)


def train(
    config: str | Path,
    out: str | Path,
    subjects: str | Path | None = None,
    overrides: Overrides | None = None,
    trust: bool = False,
    from_run: str | Path | None = None,
) -> Path:
    """Train on a table's healthy controls, fit the detectors, and return the run folder.

    Only a supervised classifier learns from patients too.
    Repeating the call resumes from the last checkpoint, and does nothing once the run is finished.

    Args:
        config: A preset's name, or a YAML file.
        out: The run folder.
        subjects: The subjects table: short for the setting `data.subjects`.
        overrides: Settings by dotted name, such as `{"trainer.devices": 4}`.
        trust: Allow class paths from outside this package, whose code is then run.
        from_run: A run whose weights to start from, such as `pretrained:t1`. The network takes its shape.
    """
    overrides = {**(overrides or {}), **({"data.subjects": subjects} if subjects else {})}
    source = Source.open(from_run, trust) if from_run else None
    settings = source.config_from(config, overrides, trust) if source else load_config(config, overrides, trust)
    with requeue_on_signal():
        return train_config(settings, Path(out), trust, source=source)


def train_config(
    config: Config, out: Path, trust: bool, checked_grid: Grid | None = None, source: Source | None = None
) -> Path:
    """`train`, for a loaded config. A caller that has made both checks gives the grid that they found."""
    if config.initial_weights and not source:
        raise UserError(
            "This config is of a run that started from another's weights. Name that run with `uad train --from`, or "
            "set initial_weights to null."
        )
    config.trainer.hardware()
    records = config.data.build().read_records(config.seed)
    config = config.for_table(records)

    if source:
        source.check_channels(list(records[0].channels))

    earlier = earlier_run(out, config, records, trust)
    if (grid := earlier.grid if earlier else checked_grid) is None:
        grid = check_cohort(config, records)
        check_method(config, records, grid)
    if source and not earlier:
        source.check_held_out(records)
    with exclusive(out):
        earlier = earlier_run(out, config, records, trust)  # Another command may have come during the checks.
        run = start_run(out, earlier.config if earlier else config, records, grid, source.run if source else None)
        if run.finished:
            log.info("%s is already finished.", out)
        else:
            _fit(run, records, source)
            if is_first_process():
                finish_run(run)
    return out


def _fit(run: Run, records: Sequence[ScanRecord], source: Source | None) -> None:
    config, run_id = run.config, run.manifest["id"]
    torch.manual_seed(config.seed)
    model, data = build_model(config, len(run.channels), run.grid), config.data.build()
    with cohort_loader(run, run.path) as load, Tracker(config, run.path, run_id, run_id) as tracker:
        cohort = load(data.learns_from(records, "train"))
        run.store_reference()  # Now, so that any checkpoint can be evaluated.
        detection = Detection(run, load, tracker)
        if isinstance(model, FixedModel):
            worker = launch(config.trainer)
            model.start_from(cohort)
            store_fixed(run, model)
            detection.detect(worker)
            return
        data.use(cohort, data.validation_cohort(records, load) or cohort, config.seed)
        _optimise(run, model, data, detection, tracker, source)


def _optimise(
    run: Run, model: Model, data: CohortDataModule, detection: Detection, tracker: Tracker, source: Source | None
) -> None:
    config, resume = run.config, run.last_checkpoint if run.last_checkpoint.exists() else None
    if resume:
        log.info("Resuming from step %d.", read_checkpoint(resume)["global_step"])
    trainer = make_trainer(
        config.trainer,
        run.last_checkpoint.parent,
        loggers=[History(run.path / "metrics.csv"), tracker],
        callbacks=[
            *([TrainingProgress()] if config.trainer.enable_progress_bar else []),
            *([InitialWeights(source.weights.model, model)] if source and not resume else []),
            *([ReconstructionPictures(run.path / "pictures", tracker)] if config.keeps_images else []),
            CheckOutputs(),
            detection,
            BestAndLast(run.best_checkpoint, run.last_checkpoint),
        ],
    )
    on_interrupt = signal.getsignal(signal.SIGINT)
    with warnings.catch_warnings():
        for message in NEEDLESS_WARNINGS:
            warnings.filterwarnings("ignore", message)
        try:
            trainer.fit(model, data, ckpt_path=resume, weights_only=True)
        except SIGTERMException:
            sys.exit(128 + signal.SIGTERM)  # Lightning's own exit would have status 0, as if finished.
        except SystemExit:
            if trainer.interrupted:
                signal.signal(signal.SIGINT, on_interrupt)  # Lightning may leave it ignored for good.
                raise KeyboardInterrupt from None
            raise
