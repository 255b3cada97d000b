"""A light 3D U-Net."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.networks.layers import GuardedConv3d


class LightUNet(nn.Module):
    """Features `[n, widths[0], z, y, x]` of volumes of any size.

    It is laid out for CPUs: skips are added, not joined, and there are only two convolutions at full size.
    """

    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.stem = _block(channels, widths[0])
        self.down = nn.ModuleList(nn.Sequential(_block(a, b, stride=2), _block(b, b)) for a, b in pairwise(widths))
        self.narrow = nn.ModuleList(GuardedConv3d(b, a, 1, bias=False) for a, b in pairwise(widths))
        self.mix = nn.ModuleList(_block(width, width) for width in widths[:-1])
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, volumes: Tensor) -> Tensor:
        sides = volumes.shape[2:]
        if any(missing := [-side % 2 ** len(self.down) for side in sides]):
            volumes = functional.pad(volumes, [end for count in reversed(missing) for end in (0, count)])
        levels = [self.stem(volumes.contiguous(memory_format=torch.channels_last_3d))]
        for down in self.down:
            levels.append(down(levels[-1]))
        features = levels.pop()
        for narrow, mix in zip(reversed(self.narrow), reversed(self.mix), strict=True):
            features = mix(levels.pop() + functional.interpolate(narrow(features), scale_factor=2.0))
        return features[..., : sides[0], : sides[1], : sides[2]]


def _block(channels: int, width: int, stride: int = 1) -> nn.Sequential:
    kernel, padding = (3, 1) if stride == 1 else (stride, 0)
    convolution = GuardedConv3d(channels, width, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(width), nn.ReLU(inplace=True))
