"""The LightningModules. Stored configs name them by these short paths."""

from uad_lightning.models.base import Losses, Model
from uad_lightning.models.jeanzad import JeanZAD
from uad_lightning.models.patch import PatchAutoEncoder
from uad_lightning.models.siamese import SiameseAutoEncoder

__all__ = ["JeanZAD", "Losses", "Model", "PatchAutoEncoder", "SiameseAutoEncoder"]
