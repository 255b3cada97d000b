"""Tables, image files and data modules.

The data modules are imported on first use, so that reading tables and images does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from uad_lightning.data.module import CohortDataModule
    from uad_lightning.data.patches import PatchDataModule
    from uad_lightning.data.volumes import VolumeDataModule

__all__ = ["CohortDataModule", "PatchDataModule", "VolumeDataModule"]
_HOMES = {"CohortDataModule": "module", "PatchDataModule": "patches", "VolumeDataModule": "volumes"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
