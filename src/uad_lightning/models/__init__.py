"""The LightningModules, and the parts of their losses. Each is also found here, by the short path that configs use."""

from uad_lightning.core.catalogue import finder
from uad_lightning.models.base import Losses, Model
from uad_lightning.models.vae.parts import Code, Pass, Terms

__all__ = ["Code", "Losses", "Model", "Pass", "Terms"]
__getattr__ = finder(__name__)
