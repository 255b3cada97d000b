"""What shows that training is alive: a progress bar, and pictures of reconstructions."""

from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from uad_lightning.callbacks.tracker import Tracker
from uad_lightning.core.files import atomic
from uad_lightning.core.progress import Bar
from uad_lightning.reports.pictures import patch_sheet

PICTURED_PATCHES = 16


class TrainingProgress(Callback):
    """One bar for the whole run, with the latest losses. In a log file it is a line now and then."""

    _bar: Bar | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = Bar("Training", int(trainer.estimated_stepping_batches))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        latest = trainer.callback_metrics
        note = "  ".join(f"{name} {latest[name]:.4g}" for name in ("train/loss", "val/loss") if name in latest)
        if self._bar:
            self._bar.update(trainer.global_step, note)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._bar:
            self._bar.close()

    on_exception = on_train_end


class ReconstructionPictures(Callback):
    """At each validation, draws the same few patches above their reconstructions."""

    def __init__(self, folder: Path, tracker: Tracker) -> None:
        self.folder, self.tracker = folder, tracker

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Tensor, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and trainer.is_global_zero:
            patches = batch[:PICTURED_PATCHES, 0]
            sheet = patch_sheet(patches.cpu().numpy(), pl_module(patches).float().cpu().numpy())
            with atomic(self.folder / f"reconstructions-{trainer.current_epoch:04d}.png") as draft:
                sheet.save(draft)
            self.tracker.log_subject_pictures("reconstructions", {f"step {trainer.global_step}": sheet})
