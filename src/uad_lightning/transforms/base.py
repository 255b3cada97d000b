"""What `data.transforms` takes of this package."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from uad_lightning.core.settings import Component


class Transform(Component, ABC):
    """A random change that leaves a healthy scan healthy: a `ScannerTransform` or an `AnatomyTransform`."""

    @abstractmethod
    def __call__(self, images: Tensor, context: Any, /) -> Tensor:
        """The changed `images` `[n, channels, z, y, x]`. Each kind says what else it must know of them."""
