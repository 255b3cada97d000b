"""A learning rate that falls as training runs out of steps or time."""

from pytorch_lightning.callbacks import Timer

from uad_lightning.models.base import Model

LOWEST = 0.01


def agreed_progress(model: Model) -> float:
    """`model.progress`, the same on all ranks. Their clocks differ, so under a time limit all take the first one's."""
    timed = any(isinstance(callback, Timer) for callback in model.trainer.callbacks)  # type: ignore[attr-defined]
    return model.trainer.strategy.broadcast(model.progress) if timed else model.progress


def cool_down(model: Model, rate: float, left: float, cooldown: float) -> None:
    """Set the next step's size: `rate`, falling linearly once the share that is `left` is below `cooldown`."""
    for group in model.trainer.optimizers[0].param_groups:
        group["lr"] = rate * (min(max(left / cooldown, LOWEST), 1) if cooldown else 1)
