"""A learning rate that falls as training runs out of steps or time."""

from typing import Any, Literal

from pytorch_lightning.callbacks import Timer

from uad_lightning.core.settings import Share
from uad_lightning.models.base import Model
from uad_lightning.training.muon import Muon

LOWEST = 0.01
WARM_UP_STEPS = 30


def agreed_progress(model: Model) -> float:
    """`model.progress`, the same on all ranks. Where their timers differ, all take the first one's."""
    timers = [one for one in model.trainer.callbacks if isinstance(one, Timer)]  # type: ignore[attr-defined]
    agreed = all(getattr(timer, "same_on_all_ranks", False) for timer in timers)
    return model.progress if agreed else model.trainer.strategy.broadcast(model.progress)


def cool_down(model: Model, rate: float, left: float, cooldown: float) -> None:
    """Set the next step's size: `rate`, falling linearly once the share that is `left` is below `cooldown`."""
    for group in model.trainer.optimizers[0].param_groups:
        group["lr"] = rate * (min(max(left / cooldown, LOWEST), 1) if cooldown else 1)


class ScheduledModel(Model):
    """A model whose learning rate rises over the first steps, and falls as the steps or the time run out.

    Args:
        optimizer: `muon` learns more than `adam` from a few thousand steps.
        cooldown: The last share of training, over which the learning rate falls a hundredfold.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        optimizer: Literal["adam", "muon"] = "adam",
        cooldown: Share = 0.6,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.uses_muon, self.cooldown = optimizer == "muon", cooldown

    def configure_optimizers(self) -> Any:
        if self.uses_muon:
            return Muon(self.parameter_groups(), self.learning_rate, weight_decay=0.02)
        return super().configure_optimizers()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        rate = self.learning_rate * min(1, (self.global_step + 1) / WARM_UP_STEPS)
        cool_down(self, rate, 1 - agreed_progress(self), self.cooldown)
