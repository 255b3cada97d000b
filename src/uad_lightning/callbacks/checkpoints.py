"""`best.ckpt` and `last.ckpt`."""

import math
import shutil
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from uad_lightning.core.files import atomic


class BestAndLast(Checkpoint):
    """After each epoch's validation, saves `last`, and `best` too if the validation loss fell.

    Unlike `ModelCheckpoint`, it stores no paths, so a run can move, and it replaces files atomically.
    """

    def __init__(self, best: Path, last: Path) -> None:
        self.best, self.last = best, last
        self.best_loss = math.inf

    def state_dict(self) -> dict[str, Any]:
        return {"best_loss": self.best_loss}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_loss = state_dict["best_loss"]

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        # At `max_steps`, Lightning would end mid-epoch without validating. Asking it to stop makes it validate.
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss = float(trainer.callback_metrics["val/loss"])
        improved, self.best_loss = loss < self.best_loss, min(loss, self.best_loss)
        for logger in trainer.loggers:
            logger.save()
        draft = self.last.with_name(".partial")
        trainer.save_checkpoint(draft, weights_only=False)
        if trainer.is_global_zero:
            if improved:
                with atomic(self.best) as copy:
                    shutil.copyfile(draft, copy)
            draft.replace(self.last)
        trainer.strategy.barrier()
