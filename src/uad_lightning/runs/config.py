"""The settings of a run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import yaml
from pydantic import AfterValidator, NonNegativeInt

from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import Count, Positive, Seed
from uad_lightning.data.module import CohortDataModule
from uad_lightning.detectors import Detector
from uad_lightning.models import Model
from uad_lightning.runs import sources
from uad_lightning.runs.schema import NULLS, Part, dump, resolve

Overrides = Mapping[str, Any]
"""Settings by dotted name, such as `{"trainer.max_steps": 100}`."""

RIVALS = ("blind",)
"""Detectors that every run has, so that every evaluation shows them."""


def _duration(text: str) -> str:
    if not re.fullmatch(r"\d{1,3}(:\d{1,6}){3}", text) or not text.strip("0:"):
        raise ValueError("it should be DAYS:HOURS:MINUTES:SECONDS and above zero, such as 00:00:05:00")
    return text


@dataclass(frozen=True)
class TrainerSettings:
    """Arguments of Lightning's `Trainer`, under the same names."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda"] = "auto"
    devices: Count | list[NonNegativeInt] | Literal["auto"] = 1
    num_nodes: Count = 1
    strategy: Literal["auto", "ddp"] = "auto"
    precision: Literal["32-true", "32", 32, "bf16-mixed", "16-mixed"] = "32-true"
    max_epochs: Count = 10
    max_steps: Count | None = None
    max_time: Annotated[str, AfterValidator(_duration)] | None = None
    limit_train_batches: Count | None = None
    limit_val_batches: Count | None = None
    gradient_clip_val: Positive | None = None
    deterministic: bool = False
    log_every_n_steps: Count = 50
    enable_progress_bar: bool = True

    def hardware(self) -> dict[str, Any]:
        """The arguments that choose devices. `auto` is CUDA or the CPU: Apple's MPS lacks the float64 we need."""
        found = torch.cuda.device_count()
        if self.accelerator == "cpu" or (self.accelerator == "auto" and not found):
            if isinstance(self.devices, list):
                raise UserError("trainer.devices lists GPUs, but this runs on the CPU. Give a number of processes.")
            accelerator = "cpu"
        else:
            wanted = max(self.devices, default=0) + 1 if isinstance(self.devices, list) else self.devices
            if found < (1 if wanted == "auto" else wanted):
                raise UserError(
                    f"trainer.accelerator and trainer.devices ask for GPUs ({self.devices}), but torch finds {found}."
                )
            accelerator = "cuda"
        return {
            "accelerator": accelerator,
            "devices": self.devices,
            "num_nodes": self.num_nodes,
            "strategy": self.strategy,
        }


@dataclass(frozen=True)
class TrackerSettings:
    """What goes to wandb. Only `online` uses the network, and only `subject_data` adds subjects' images and ids."""

    mode: Literal["offline", "online", "disabled"] = "offline"
    subject_data: bool = False
    project: str = "uad_lightning"
    entity: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class EvaluationSettings:
    """`after_training` is the split that training scores once its detectors are fitted."""

    after_training: Literal["val", "test", "none"] = "val"


@dataclass(frozen=True)
class Config:
    """Everything that decides a run."""

    model: Part[Model]
    data: Part[CohortDataModule]
    detectors: dict[str, Part[Detector]]
    seed: Seed = 0
    trainer: TrainerSettings = TrainerSettings()
    tracker: TrackerSettings = TrackerSettings()
    evaluation: EvaluationSettings = EvaluationSettings()

    def to_yaml(self) -> str:
        return yaml.safe_dump(dump(self), sort_keys=False, allow_unicode=True)


def load_config(source: str | Path, overrides: Overrides | None = None, trust: bool = False) -> Config:
    """The config of a preset or YAML file, with `overrides` on top."""
    return resolve_config(sources.load(source), overrides, trust)


def resolve_config(tree: sources.Tree, overrides: Overrides | None, trust: bool) -> Config:
    changes = sources.anchor_paths(sources.nest(overrides or {}), Path.cwd())
    tree = sources.merge(_expand_detectors(tree), _expand_detectors(changes))
    if isinstance(tree.get("detectors"), dict):
        chosen = {name: entry for name, entry in tree["detectors"].items() if entry not in NULLS}
        tree["detectors"] = chosen | {name: sources.load(name, sources.DETECTORS) for name in RIVALS}
        for name in chosen:
            check_detector_name(name, taken=set(tree["detectors"]) - {name})
    return resolve(Config, tree, trust=trust)


def load_detector(source: str | Path | Part[Detector], overrides: Overrides, trust: bool) -> Part[Detector]:
    """A detector from a preset, a YAML file or another one. `overrides` are relative to it, such as `estimator.nu`."""
    tree = dump(source) if isinstance(source, Part) else sources.load(source, sources.DETECTORS)
    return resolve(Part[Detector], sources.merge(tree, sources.nest(overrides)), "detector", trust)


def check_detector_name(name: str, taken: set[str]) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise UserError(f"The detector name {name!r} becomes a folder name. Use up to 64 letters, digits, - and _.")
    if name not in taken and name.lower() in map(str.lower, taken):
        raise UserError(f"The detector name {name!r} differs from another only in letter case. Choose another.")


def _expand_detectors(tree: sources.Tree) -> sources.Tree:
    """A detector may be given as the name of a detector preset."""
    detectors = tree.get("detectors")
    if not isinstance(detectors, dict):
        return tree
    named = {name: entry for name, entry in detectors.items() if isinstance(entry, str) and entry not in NULLS}
    return tree | {
        "detectors": detectors | {name: sources.load(entry, sources.DETECTORS) for name, entry in named.items()}
    }
