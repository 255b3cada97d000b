"""Encoder and decoder layouts for 2D patches."""

from abc import ABC, abstractmethod

from torch import nn

from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import Component, Count


class PatchArchitecture(Component, ABC):
    """Builds the two halves of a patch auto-encoder, once the data has given the channel count and patch size."""

    @abstractmethod
    def build(self, channels: int, size: int) -> tuple[nn.Sequential, nn.Sequential]:
        """An encoder from `[n, channels, size, size]` to `[n, filters, side, side]`, and a decoder back into [0, 1]."""


class ConvSiamNew1(PatchArchitecture):
    """Unpadded convolutions, each with GELU and batch norm, and their mirror image (Pinon 2024, III.1.2).

    The defaults take a 15×15 patch to 16 latents.

    Args:
        kernels: Each layer's kernel size.
        strides: Each layer's stride.
        filters: Each layer's output channels.
    """

    def __init__(
        self,
        kernels: tuple[Count, ...] = (5, 3, 3, 3),
        strides: tuple[Count, ...] = (1, 1, 3, 1),
        filters: tuple[Count, ...] = (3, 4, 12, 16),
    ) -> None:
        if not 0 < len(kernels) == len(strides) == len(filters):
            raise UserError(
                f"kernels, strides and filters need one value per layer, but have {len(kernels)}, {len(strides)} "
                f"and {len(filters)}."
            )
        self.kernels, self.strides, self.filters = kernels, strides, filters

    def build(self, channels: int, size: int) -> tuple[nn.Sequential, nn.Sequential]:
        self._check_fit(size)
        layers = list(zip((channels, *self.filters[:-1]), self.filters, self.kernels, self.strides, strict=True))
        encoder, decoder = nn.Sequential(), nn.Sequential()
        for outer, inner, kernel, stride in layers:
            encoder.extend([nn.Conv2d(outer, inner, kernel, stride), nn.GELU(), nn.BatchNorm2d(inner)])
        for outer, inner, kernel, stride in reversed(layers):
            decoder.extend([nn.ConvTranspose2d(inner, outer, kernel, stride), nn.GELU(), nn.BatchNorm2d(outer)])
        del decoder[-2:]
        return encoder, decoder.append(nn.Sigmoid())

    def _check_fit(self, size: int) -> None:
        """A stride that leaves a remainder would silently drop the patch's last rows and columns."""
        field, step = 1, 1
        for kernel, stride in zip(self.kernels, self.strides, strict=True):
            field, step = field + (kernel - 1) * step, step * stride
        if size < field or (size - field) % step:
            raise UserError(
                f"data.patch_size is {size}, but kernels {list(self.kernels)} with strides {list(self.strides)} fit "
                f"patches of {field} plus a multiple of {step}. Change the patch size or model.network."
            )
