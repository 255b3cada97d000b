"""Training on several devices, with no step that waits for more than its gradients."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.states import RunningStage
from torch import Tensor, distributed
from torch.optim import Optimizer

CLOCK_READINGS, MAX_STEPS_UNREAD = 200, 100


def for_several_ranks(arguments: dict[str, Any]) -> dict[str, Any]:
    """A trainer's arguments, with the strategy and the timer of this module if they ask for several ranks."""
    devices = arguments["devices"]
    if (len(devices) if isinstance(devices, list) else devices) == arguments["num_nodes"] == 1:
        return arguments
    strategy = SharedSteps(find_unused_parameters=arguments["strategy"] == "ddp_find_unused_parameters_true")
    timers = [SharedTimer(arguments["max_time"])] if arguments["max_time"] else []
    return arguments | {"strategy": strategy, "max_time": None, "callbacks": [*arguments["callbacks"], *timers]}


class SharedSteps(DDPStrategy):
    """DDP for a fixed budget of samples, which is used up in 1/N as many steps if a step takes N batches.

    The learning rate is then √N times as large, which is the usual rule for Adam. The optimiser keeps its own rate
    between steps, so schedules and checkpoints do not depend on N.

    A `replayable` model is not wrapped in `DistributedDataParallel`, whose hooks a CUDA graph would bypass. Such a
    network is small, so its gradients are averaged in one piece after the backward pass.
    """

    def __init__(self, find_unused_parameters: bool = False) -> None:
        super().__init__(find_unused_parameters=find_unused_parameters)
        self._must_wrap = find_unused_parameters

    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        if self._must_wrap or not getattr(self.lightning_module, "replayable", False):
            super().configure_ddp()
        else:
            _take_from_first([*self.lightning_module.parameters(), *self.lightning_module.buffers()])

    def post_backward(self, closure_loss: Tensor) -> None:
        if (model := self.lightning_module) is not None and model is self.model:
            gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
            mean = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(self.world_size)
            distributed.all_reduce(mean)
            parts = mean.split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_(gradients, [part.view_as(one) for part, one in zip(parts, gradients, strict=True)])

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], *others: Any, **options: Any) -> Any:
        rates = [(group, group["lr"]) for group in optimizer.param_groups]
        assert self.lightning_module is not None
        batches = self.lightning_module.trainer.datamodule.batches_per_step  # type: ignore[attr-defined]
        for group, rate in rates:
            group["lr"] = rate * math.sqrt(batches)
        try:
            return super().optimizer_step(optimizer, closure, *others, **options)
        finally:
            for group, rate in rates:
                group["lr"] = rate

    def on_validation_start(self) -> None:
        """Validate what a checkpoint will hold, which has rank zero's statistics for batch norm."""
        if (model := self.lightning_module) is not None and model is self.model:
            _take_from_first(list(model.buffers()))


def _take_from_first(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        distributed.broadcast(shared := tensor.detach().clone(memory_format=torch.contiguous_format), 0)
        tensor.detach().copy_(shared)


class SharedTimer(Timer):
    """A time limit by rank zero's clock, which all ranks read together now and then.

    Lightning's own asks at every step whether to stop, and leaves each rank with its own time.
    """

    same_on_all_ranks = True

    def __init__(self, duration: dict[str, int]) -> None:
        super().__init__(duration)
        self._seconds, self._read_at, self._next_reading = 0.0, 0, 0

    @property
    def state_key(self) -> str:
        """That of Lightning's, so that a run can resume on another number of devices."""
        return Timer.__qualname__

    def time_elapsed(self, stage: str = RunningStage.TRAINING) -> float:
        return self._seconds if stage == RunningStage.TRAINING else super().time_elapsed(stage)

    def state_dict(self) -> dict[str, Any]:
        return {"time_elapsed": {stage.value: Timer.time_elapsed(self, stage) for stage in RunningStage}}

    def on_fit_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._read(trainer, steps=0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._read_at = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step >= self._next_reading:
            self._read(trainer, trainer.global_step - self._read_at)

    def _read(self, trainer: Trainer, steps: int) -> None:
        """The pace of the last `steps` sets the next reading, so that the limit has about `CLOCK_READINGS`."""
        before, self._seconds = self._seconds, trainer.strategy.broadcast(super().time_elapsed())
        limit = self._duration or 0.0
        ahead = steps * limit / CLOCK_READINGS / max(self._seconds - before, 1e-9)
        self._read_at = trainer.global_step
        self._next_reading = self._read_at + min(max(int(ahead), 1), MAX_STEPS_UNREAD)
        trainer.should_stop = trainer.should_stop or self._seconds >= limit
