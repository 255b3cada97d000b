"""MONAI's 3D classifiers, with one logit for a volume of any size."""

from typing import Annotated

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.networks.layers import GuardedConv3d

Width = Annotated[int, Field(ge=2, le=256, multiple_of=2)]
MIN_RESNET_SIDE = 8
"""On the CPU, the first convolution (7³, stride 2) of a volume with 3 to 7 slices gets wrong weight gradients, or
corrupts memory, without an error and in float32 too (seen in torch 2.13)."""
MIN_DENSENET_SIDE = 17
"""Halved four times, rounding up, it still fills the last pooling window."""


def resnet18(channels: int, width: int) -> nn.Module:
    """ResNet-18 with `width` channels in its first stage. The published one has 64."""
    from monai.networks.nets import ResNet

    widths = [width * 2**stage for stage in range(4)]
    network = ResNet("basic", [2, 2, 2, 2], widths, n_input_channels=channels, conv1_t_stride=2, num_classes=1)
    return nn.Sequential(_PadTo(MIN_RESNET_SIDE), _guarded(network))


def densenet264(channels: int, width: int) -> nn.Module:
    """DenseNet-264 with `width` first channels, and a growth rate of half that. The published one has 64."""
    from monai.networks.nets import DenseNet264

    network = DenseNet264(3, channels, 1, init_features=width, growth_rate=width // 2)
    for layer in network.modules():
        if isinstance(layer, nn.AvgPool3d):
            layer.ceil_mode = True  # Rounding down would drop up to a third of each side of a small volume.
    return nn.Sequential(_PadTo(MIN_DENSENET_SIDE), _guarded(network))


class _PadTo(nn.Module):
    """Adds zeros to the sides that are shorter than `side`."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, volumes: Tensor) -> Tensor:
        missing = [max(self.side - side, 0) for side in reversed(volumes.shape[2:])]
        return functional.pad(volumes, [end for count in missing for end in (0, count)]) if any(missing) else volumes


def _guarded(network: nn.Module) -> nn.Module:
    """The last stages work on maps of a few voxels, where the CPU's bfloat16 convolutions go wrong."""
    for layer in network.modules():
        if type(layer) is nn.Conv3d:
            layer.__class__ = GuardedConv3d
    return network
