"""Plain `nn.Module`s, and fast ways to run them. Layouts are also found here, by the short path that configs use."""

from uad_lightning.core.catalogue import finder

__getattr__ = finder(__name__)
