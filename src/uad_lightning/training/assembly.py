"""The `Trainer` of a run: ours, with what its config adds."""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from uad_lightning.config.trainer import TrainerSettings
from uad_lightning.core.errors import UserError
from uad_lightning.training.parallel import for_several_ranks


class StepLimit(Callback):
    """Asks the trainer to stop after so many steps. As in Lightning, -1 is no limit."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def on_train_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        trainer.should_stop |= 0 <= self.steps <= trainer.global_step

    on_train_batch_end = on_train_start


class RunTrainer(Trainer):
    """Takes `max_steps` as a request to stop.

    Under its own limit, Lightning would end mid-epoch without validating, and count an epoch twice when it resumes.
    """

    def __init__(self, max_steps: int, callbacks: list[Callback], **arguments: Any) -> None:
        self._limit = StepLimit(max_steps)
        super().__init__(callbacks=[self._limit, *callbacks], **arguments)
        self.fit_loop._iteration_based_training = lambda: False  # type: ignore[method-assign]

    @property
    def max_steps(self) -> int:
        """For callbacks and schedules. Lightning's loop keeps a limit of its own, which stays unset."""
        return self._limit.steps


def make_trainer(
    settings: TrainerSettings, folder: Path, callbacks: Sequence[Callback] = (), loggers: Sequence[Logger] = ()
) -> Trainer:
    """The config's own callbacks and loggers come first, as Lightning takes `trainer.logger` to be the first.

    Under SLURM, Lightning resumes from any hpc_ckpt file in `folder`, so that must be the run's own.
    """
    usual: dict[str, Any] = {"default_root_dir": folder, "num_sanity_val_steps": 0, "enable_model_summary": False}
    arguments = usual | settings.arguments()
    arguments |= {"callbacks": [*arguments["callbacks"], *callbacks], "logger": [*arguments["logger"], *loggers]}
    try:
        return RunTrainer(**for_several_ranks(arguments))
    except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
        raise UserError(f"Lightning refuses the trainer's settings: {error} Correct them in the config.") from error


def check_trainer(settings: TrainerSettings) -> None:
    """Refuse additions that cannot be built or do not go together, by a quiet trial."""
    if settings.callbacks or settings.logger or settings.others.settings:
        lightning = logging.getLogger("pytorch_lightning.utilities.rank_zero")
        was_disabled, lightning.disabled = lightning.disabled, True
        try:
            with TemporaryDirectory() as folder:
                make_trainer(settings, Path(folder))
        finally:
            lightning.disabled = was_disabled
