"""What shows that training is alive: a progress bar, and pictures of reconstructions."""

import math
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor

from uad_lightning.core.protocols import Reconstructor
from uad_lightning.io.files import atomic
from uad_lightning.io.progress import Bar
from uad_lightning.reports.pictures import patch_sheet
from uad_lightning.reports.volume_sheet import volume_sheet
from uad_lightning.tracking.tracker import Tracker

PICTURED_PATCHES, PICTURED_VOLUMES = 16, 2


class TrainingProgress(Callback):
    """One bar for the whole run, with the latest losses. In a log file it is a line now and then."""

    _bar: Bar | None = None
    _note = ""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        self._bar = Bar("Training", int(steps) if 0 < steps < math.inf else None)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        every = max(trainer.log_every_n_steps, 1)  # type: ignore[attr-defined]
        if batch_idx == 0 or (trainer.global_step - 1) % every == 0:  # Reading them may wait for the device.
            latest, names = trainer.callback_metrics, ("train/loss", "val/loss")
            self._note = "  ".join(f"{name} {latest[name]:.4g}" for name in names if name in latest)
        if self._bar:
            self._bar.update(getattr(pl_module, "steps_done", trainer.global_step), self._note)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._bar:
            self._bar.close()

    on_exception = on_train_end


class ReconstructionPictures(Callback):
    """At each validation, draws the same few patches or volumes above their reconstructions."""

    def __init__(self, folder: Path, tracker: Tracker) -> None:
        self.folder, self.tracker = folder, tracker

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Tensor, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # A model of the user's own may reconstruct scans, and yet have no `forward` for samples.
        draws = isinstance(pl_module, Reconstructor) and is_overridden("forward", pl_module)
        if batch_idx == 0 and trainer.is_global_zero and draws:
            draw, count = (volume_sheet, PICTURED_VOLUMES) if batch.ndim == 6 else (patch_sheet, PICTURED_PATCHES)
            samples = batch[:count, 0]
            sheet = draw(samples.cpu().numpy(), pl_module(samples).float().cpu().numpy())
            path = self.folder / f"reconstructions-{trainer.current_epoch:04d}.png"
            with atomic(path, durable=True) as draft:
                sheet.save(draft)
            self.tracker.log_subject_pictures("reconstructions", {f"step {trainer.global_step}": path})
