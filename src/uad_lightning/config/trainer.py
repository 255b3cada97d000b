"""The settings that go to Lightning, and the devices and processes that they stand for."""

import re
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import Logger

from uad_lightning.config.devices import choose_devices, native_precision
from uad_lightning.config.schema import NULLS, OTHERS
from uad_lightning.core.errors import UserError
from uad_lightning.core.foreign import AnyClass, Foreign, typed_arguments
from uad_lightning.core.settings import Count, Positive
from uad_lightning.processes.launchers import in_notebook


def _duration(text: str) -> str:
    if not re.fullmatch(r"\d{1,3}(:\d{1,6}){3}", text, re.ASCII) or not text.strip("0:"):
        raise ValueError("it should be DAYS:HOURS:MINUTES:SECONDS and above zero, such as 00:00:05:00")
    return text


def _distinct(devices: list[int]) -> list[int]:
    if not devices or len(set(devices)) < len(devices):
        raise ValueError("it should list distinct GPUs")
    return devices


BatchLimit = Annotated[
    Count | Annotated[float, Field(gt=0, lt=1)] | None,
    BeforeValidator(lambda value: None if str(value) in ("1.0", *NULLS) else value),
]
"""As in Lightning, 1 is one batch and 1.0 is all of them."""


@dataclass(frozen=True)
class TrainerSettings:
    """Arguments of Lightning's `Trainer`, under the same names. The `callbacks` and each `logger` are added to ours.

    `others` holds the arguments that are not listed here, and that go to Lightning as they were given.
    """

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: Count | Annotated[list[NonNegativeInt], AfterValidator(_distinct)] | Literal["auto"] = 1
    num_nodes: Count = 1
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] = "auto"
    precision: Literal["auto", "32-true", "32", 32, "bf16-mixed", "16-mixed"] = "32-true"
    max_epochs: Count | None = 10
    max_steps: Count | None = None
    max_time: Annotated[str, AfterValidator(_duration)] | None = None
    limit_train_batches: BatchLimit = None
    limit_val_batches: BatchLimit | Annotated[int, Field(ge=0, le=0)] = None
    gradient_clip_val: Positive | None = None
    accumulate_grad_batches: Count = 1
    deterministic: bool | Literal["warn"] = False
    log_every_n_steps: Count = 50
    enable_progress_bar: bool = True
    callbacks: Annotated[tuple[Foreign, ...], AnyClass(Callback, many=True, training_only=True)] = ()
    logger: Annotated[tuple[Foreign, ...], AnyClass(Logger, many=True, training_only=True)] = ()
    others: Foreign = Foreign("pytorch_lightning.Trainer", {}, "trainer", trusted=False, base=Trainer)  # noqa: RUF009

    def __post_init__(self) -> None:
        for name, refused in {"enable_checkpointing": False, "barebones": True}.items():
            if self.others.settings.get(name) == refused:
                raise UserError(f"trainer.{name} would turn checkpoints off, but a run is made of them. Leave it out.")

    def arguments(self) -> dict[str, Any]:
        """For a `Trainer`. The progress bar is our own callback, unless the config adds one of Lightning's."""
        limits: dict[str, Any] = {"max_epochs": self.max_epochs or -1, "max_steps": self.max_steps or -1}
        if self.max_time:  # As text, Lightning takes only two digits in each part.
            parts = map(int, self.max_time.split(":"))
            limits["max_time"] = dict(zip(("days", "hours", "minutes", "seconds"), parts, strict=True))
        hardware = self.hardware()
        precision = native_precision(hardware["accelerator"]) if self.precision == "auto" else self.precision
        listed = {field.name: getattr(self, field.name) for field in fields(self) if field.name != OTHERS}
        added = {name: [one.build() for one in listed[name]] for name in ("callbacks", "logger")}
        others = typed_arguments(Trainer, self.others.settings, "trainer", self.others.trusted, strict=True)
        if plugins := others.pop("plugins", None):
            hardware["plugins"] = [*hardware["plugins"], *(plugins if isinstance(plugins, list) else [plugins])]
        shows_bar = any(isinstance(one, ProgressBar) for one in added["callbacks"])
        return listed | added | others | hardware | limits | {"precision": precision, "enable_progress_bar": shows_bar}

    def hardware(self, try_gpu: bool = True) -> dict[str, Any]:
        """The arguments that choose devices: see `choose_devices`."""
        strategy = "auto" if in_notebook() else self.strategy
        return choose_devices(self.accelerator, self.devices, self.num_nodes, try_gpu) | {"strategy": strategy}
