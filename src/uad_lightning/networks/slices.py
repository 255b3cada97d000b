"""The convolutional auto-encoder of whole slices."""

from collections.abc import Sequence

from torch import Tensor, nn

from uad_lightning.networks.volume import LEAK

MOMENTUM = 0.1


class SliceNetwork(nn.Module):
    """Convolutions with batch norm and leaky ReLU, and their mirror image, whose last layer is linear.

    The slices' sides must be multiples of the product of `strides`. `skips` numbers, from 1, the encoder's layers
    whose output is added to the decoder's features of the same size.
    """

    def __init__(
        self, channels: int, widths: Sequence[int], strides: Sequence[int], kernel: int, skips: Sequence[int]
    ) -> None:
        super().__init__()
        self.skips = skips
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for outer, inner, stride in zip((channels, *widths[:-1]), widths, strides, strict=True):
            first = not self.down
            self.down.append(_normalised(nn.Conv2d(outer, inner, kernel, stride, kernel // 2, bias=False)))
            mirror = nn.ConvTranspose2d(inner, outer, kernel, stride, kernel // 2, stride - 1, bias=first)
            self.up.append(mirror if first else _normalised(mirror))

    def encode(self, slices: Tensor) -> list[Tensor]:
        """`slices` `[n, channels, y, x]`, then each layer's output."""
        levels = [slices]
        for layer in self.down:
            levels.append(layer(levels[-1]))
        return levels

    def forward(self, slices: Tensor) -> Tensor:
        *levels, values = self.encode(slices)
        for level in reversed(range(len(levels))):
            values = self.up[level](values)
            if level in self.skips:
                values = values + levels[level]
        return values


def warm_batch_norms(network: nn.Module, step: int) -> None:
    """Start the running statistics from the first batch, not from a variance of 1 that a short run would not forget."""
    for layer in network.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = max(MOMENTUM, 4 / (step + 4))


def _normalised(layer: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels), nn.LeakyReLU(LEAK, inplace=True))
