"""Auto-encoder layouts for patches: the six of Pinon 2024, III.1.2.i, whose sizes are assumed, and one of ours."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import ClassVar

from torch import nn

from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import Component, Count
from uad_lightning.networks.patch_layers import LAYERS, Residual

SMALLEST_SIZE, USUAL_SIZE = 9, 15

Counts = tuple[Count, ...]
Halves = tuple[nn.Sequential, nn.Sequential]


class PatchArchitecture(Component, ABC):
    """Builds the two halves of a patch auto-encoder, once the data has given the channel count and patch size."""

    @abstractmethod
    def build(self, channels: int, size: int, dims: int = 2) -> Halves:
        """An encoder from `[n, channels, size, size]` to `[n, filters, side, side]`, and a decoder back into [0, 1].

        With `dims` 3, patches and codes are cubes.
        """

    def settled(self, size: int) -> dict[str, Counts]:
        """The settings that may follow the patch size, as they are for `size`."""
        return {}


class ConvSiamNew1(PatchArchitecture):
    """Four unpadded convolutions, each with GELU and batch norm, and their mirror image.

    The defaults take a 15×15 patch to 16 latents, and a larger one to more. If kernels and strides are both null, as
    in the presets, they follow the patch size instead. Below 15, strides are 1 and kernels 3. Above 9, the last kernel
    covers what is left, so that the latents, and with them a per-voxel bank, do not grow.

    Args:
        kernels: Each layer's kernel size.
        strides: Each layer's stride.
        filters: Each layer's output channels.

    Example:
        >>> import torch
        >>> encoder, decoder = ConvSiamNew1().build(channels=2, size=15)
        >>> codes = encoder(torch.rand(4, 2, 15, 15))
        >>> codes.flatten(1).shape, decoder(codes).shape
        (torch.Size([4, 16]), torch.Size([4, 2, 15, 15]))
    """

    usual_kernels: ClassVar[Counts] = (5, 3, 3, 3)
    usual_strides: ClassVar[Counts] = (1, 1, 3, 1)
    activation: ClassVar[type[nn.Module]] = nn.GELU

    def __init__(
        self,
        kernels: Counts | None = usual_kernels,
        strides: Counts | None = usual_strides,
        filters: Counts = (3, 4, 12, 16),
    ) -> None:
        self.follows_size = kernels is None and strides is None
        self.kernels = self.usual_kernels if kernels is None else kernels
        self.strides = self.usual_strides if strides is None else strides
        self.filters = filters
        if not 0 < len(self.kernels) == len(self.strides) == len(filters):
            raise UserError(
                f"kernels, strides and filters need one value per layer, but have {len(self.kernels)}, "
                f"{len(self.strides)} and {len(filters)}."
            )

    def build(self, channels: int, size: int, dims: int = 2) -> Halves:
        kind, (kernels, strides), groups = LAYERS[dims], self._layout(size), self._groups(channels)
        widths = [channels, *(filters * paths for filters, paths in zip(self.filters, groups, strict=True))]
        layers = list(zip(widths[:-1], widths[1:], kernels, strides, groups, strict=True))
        encoder, decoder = nn.Sequential(), nn.Sequential()
        for outer, inner, kernel, stride, paths in layers:
            convolution = kind.convolution(outer, inner, kernel, stride, groups=paths)
            encoder.extend([convolution, self.activation(), kind.norm(inner)])
        for outer, inner, kernel, stride, paths in reversed(layers):
            transposed = kind.transposed(inner, outer, kernel, stride, groups=paths)
            decoder.extend([transposed, self.activation(), kind.norm(outer)])
        del decoder[-2:]
        return encoder, decoder.append(nn.Sigmoid())

    def settled(self, size: int) -> dict[str, Counts]:
        return dict(zip(("kernels", "strides"), self._layout(size), strict=True))

    def _groups(self, channels: int) -> list[int]:
        """The number of independent paths through each layer."""
        return [1] * len(self.filters)

    def _layout(self, size: int) -> tuple[Counts, Counts]:
        """Kernels and strides. A stride that left a remainder would silently drop the last rows and columns."""
        if not self.follows_size:
            field, step = 1, 1
            for kernel, stride in zip(self.kernels, self.strides, strict=True):
                field, step = field + (kernel - 1) * step, step * stride
            if size < field or (size - field) % step:
                raise UserError(
                    f"data.patch_size is {size}, but kernels {list(self.kernels)} with strides {list(self.strides)} "
                    f"fit patches of {field} plus a multiple of {step}. Change the patch size, or set "
                    "model.network.kernels and strides to null, so that they follow it."
                )
            return self.kernels, self.strides
        _check_size(size)
        layers = len(self.filters)
        usual, strides = (self.kernels, self.strides) if size >= USUAL_SIZE else ((3,) * layers, (1,) * layers)
        kernels, side = [], size
        for kernel, stride in zip(usual[:-1], strides, strict=False):
            kernels.append(kernel + (side - kernel) % stride)
            side = (side - kernel) // stride + 1
        return (*kernels, side if size > SMALLEST_SIZE else usual[-1]), strides


class SingleLayer(ConvSiamNew1):
    """One convolution as large as the patch, with GELU and batch norm, and its mirror image.

    It is nearly linear, so an intensity that no control has stays far from theirs. A deeper encoder may fold it back
    among them, or not, as its seed has it.

    Args:
        latents: How many a patch has.

    Example:
        >>> import torch
        >>> encoder, decoder = SingleLayer().build(channels=2, size=3)
        >>> codes = encoder(torch.rand(5, 2, 3, 3))
        >>> codes.flatten(1).shape, decoder(codes).shape
        (torch.Size([5, 4]), torch.Size([5, 2, 3, 3]))
    """

    def __init__(self, latents: Count = 4) -> None:
        super().__init__((1,), (1,), (latents,))

    def settled(self, size: int) -> dict[str, Counts]:
        return {}

    def _layout(self, size: int) -> tuple[Counts, Counts]:
        return (size,), (1,)


class ConvSiamNew2(ConvSiamNew1):
    """Three convolutions, each with ReLU and batch norm: kernels 5, 5, 3 and strides 1, 3, 1 for a 15×15 patch.

    Example:
        >>> import torch
        >>> encoder, decoder = ConvSiamNew2().build(channels=2, size=15)
        >>> codes = encoder(torch.rand(4, 2, 15, 15))
        >>> codes.flatten(1).shape, decoder(codes).shape
        (torch.Size([4, 16]), torch.Size([4, 2, 15, 15]))
    """

    usual_kernels, usual_strides, activation = (5, 5, 3), (1, 3, 1), nn.ReLU

    def __init__(
        self, kernels: Counts | None = None, strides: Counts | None = None, filters: Counts = (4, 12, 16)
    ) -> None:
        super().__init__(kernels, strides, filters)


class ConvSiamChannel(ConvSiamNew1):
    """Each channel has three convolutions of its own. The last layer, a dense one, joins them.

    Args:
        filters: The output channels of each layer of one path, and then the number of latents.

    Example:
        >>> import torch
        >>> encoder, decoder = ConvSiamChannel().build(channels=2, size=15)
        >>> codes = encoder(torch.rand(4, 2, 15, 15))
        >>> codes.flatten(1).shape, decoder(codes).shape
        (torch.Size([4, 16]), torch.Size([4, 2, 15, 15]))
    """

    def __init__(
        self, kernels: Counts | None = None, strides: Counts | None = None, filters: Counts = (4, 8, 8, 16)
    ) -> None:
        super().__init__(kernels, strides, filters)

    def _groups(self, channels: int) -> list[int]:
        return [channels] * (len(self.filters) - 1) + [1]


class ConvSiamAlaverdyan(PatchArchitecture):
    """Three convolutions with ReLU and no norm, and a max-pooling after the first (Alaverdyan et al. 2020).

    A 15×15 patch has kernels of 3 and gives 2×2×16 latents. The pooling drops the last row and column, as the
    original does, and the decoder's last kernel is larger by one to make them up. Below 15 there is no pooling.

    Args:
        filters: Each layer's output channels.
        last_kernel: The third kernel's size. By default it is 3 for a patch of 9, and otherwise leaves 2×2 positions.

    Example:
        >>> import torch
        >>> encoder, decoder = ConvSiamAlaverdyan().build(channels=2, size=15)
        >>> codes = encoder(torch.rand(4, 2, 15, 15))
        >>> codes.flatten(1).shape, decoder(codes).shape
        (torch.Size([4, 64]), torch.Size([4, 2, 15, 15]))
    """

    def __init__(self, filters: Count = 16, last_kernel: Count | None = None) -> None:
        self.filters, self.last_kernel = filters, last_kernel

    def build(self, channels: int, size: int, dims: int = 2) -> Halves:
        _check_size(size)
        kind, width, pool = LAYERS[dims], self.filters, 2 if size >= USUAL_SIZE else 1
        pooled, dropped = divmod(size - 2, pool)
        last = self.last_kernel or (pooled - 3 if size > SMALLEST_SIZE else 3)
        if last > pooled - 2:
            raise UserError(f"last_kernel is {last}, but a patch of {size} leaves it only {pooled - 2}. Lower it.")
        encoder = nn.Sequential(kind.convolution(channels, width, 3), nn.ReLU())
        decoder = nn.Sequential(
            kind.transposed(width, width, last), nn.ReLU(), kind.transposed(width, width, 3), nn.ReLU()
        )
        if pool > 1:
            encoder.append(kind.pool(pool))
            decoder.append(nn.Upsample(scale_factor=pool))
        encoder.extend([kind.convolution(width, width, 3), nn.ReLU(), kind.convolution(width, width, last), nn.ReLU()])
        return encoder, decoder.extend([kind.transposed(width, channels, 3 + dropped), nn.Sigmoid()])


class ConvSiamResidual(PatchArchitecture):
    """Seven convolutions, each with ELU and batch norm. The last six form three residual blocks.

    Seven unpadded kernels of 3 take a 15×15 patch to one position. For larger patches the first kernel and its stride
    grow. Below 15, each block's second kernel is 1.

    Args:
        filters: Each layer's output channels, and so the number of latents.

    Example:
        >>> import torch
        >>> encoder, decoder = ConvSiamResidual().build(channels=2, size=15)
        >>> codes = encoder(torch.rand(4, 2, 15, 15))
        >>> codes.flatten(1).shape, decoder(codes).shape
        (torch.Size([4, 16]), torch.Size([4, 2, 15, 15]))
    """

    blocks: ClassVar[int] = 3

    def __init__(self, filters: Count = 16) -> None:
        self.filters = filters

    def build(self, channels: int, size: int, dims: int = 2) -> Halves:
        _check_size(size)
        kind, width = LAYERS[dims], self.filters
        kernels = (3, 3 if size >= USUAL_SIZE else 1)
        side = 1 + self.blocks * sum(kernel - 1 for kernel in kernels)
        stride = size // side
        first = size - (side - 1) * stride

        def finished(layer: nn.Module) -> nn.Sequential:
            return nn.Sequential(layer, nn.ELU(), kind.norm(width))

        encoder, decoder = finished(kind.convolution(channels, width, first, stride)), nn.Sequential()
        for _ in range(self.blocks):
            down = [finished(kind.convolution(width, width, kernel)) for kernel in kernels]
            up = [finished(kind.transposed(width, width, kernel)) for kernel in kernels]
            encoder.append(Residual(down[0] + down[1]))
            decoder.append(Residual(up[1] + up[0]))
        return encoder, decoder.extend([kind.transposed(width, channels, first, stride), nn.Sigmoid()])


class SiamFullyConnected(PatchArchitecture):
    """Four fully connected layers, each with GELU and batch norm. It shares no work between patches.

    Args:
        widths: Each layer's outputs. The last is the number of latents.

    Example:
        >>> import torch
        >>> encoder, decoder = SiamFullyConnected().build(channels=2, size=15)
        >>> codes = encoder(torch.rand(4, 2, 15, 15))
        >>> codes.flatten(1).shape, decoder(codes).shape
        (torch.Size([4, 16]), torch.Size([4, 2, 15, 15]))
    """

    def __init__(self, widths: Counts = (128, 64, 32, 16)) -> None:
        if not widths:
            raise UserError("widths is empty, but needs one value per layer.")
        self.widths = widths

    def build(self, channels: int, size: int, dims: int = 2) -> Halves:
        def stack(widths: list[int]) -> list[nn.Module]:
            blocks = [
                (nn.Linear(before, after), nn.GELU(), nn.BatchNorm1d(after)) for before, after in pairwise(widths)
            ]
            return [nn.Flatten(), *(layer for block in blocks for layer in block)]

        widths = [channels * size**dims, *self.widths]
        return (
            nn.Sequential(*stack(widths), nn.Unflatten(1, (widths[-1], *[1] * dims))),
            nn.Sequential(*stack(widths[::-1])[:-2], nn.Sigmoid(), nn.Unflatten(1, (channels, *[size] * dims))),
        )


def _check_size(size: int) -> None:
    if size < SMALLEST_SIZE:
        raise UserError(
            f"data.patch_size is {size}, but this network's own layers need at least {SMALLEST_SIZE}. Raise it, or "
            "use ConvSiamNew1 with smaller model.network.kernels."
        )
