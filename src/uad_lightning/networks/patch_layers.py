"""The layers of the patch networks, for squares and cubes, and what the fast paths may assume of them."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

POINTWISE = (nn.GELU, nn.ReLU, nn.ELU, nn.Sigmoid, nn.BatchNorm2d, nn.BatchNorm3d)
"""Layers that treat every position alike and alone."""


class Layers(NamedTuple):
    """torch's layers for one number of spatial axes."""

    convolution: type[nn.Conv2d | nn.Conv3d]
    transposed: type[nn.ConvTranspose2d | nn.ConvTranspose3d]
    norm: type[nn.BatchNorm2d | nn.BatchNorm3d]
    pool: type[nn.MaxPool2d | nn.MaxPool3d]


LAYERS = {
    2: Layers(nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d, nn.MaxPool2d),
    3: Layers(nn.Conv3d, nn.ConvTranspose3d, nn.BatchNorm3d, nn.MaxPool3d),
}


class Residual(nn.Module):
    """x + body(x). The body is unpadded, so x is first cropped, or padded with zeros, about its centre."""

    def __init__(self, body: nn.Sequential) -> None:
        super().__init__()
        self.body = body

    def forward(self, values: Tensor) -> Tensor:
        return self.join(values, self.body(values))

    @staticmethod
    def join(values: Tensor, changes: Tensor) -> Tensor:
        margin = (changes.shape[-1] - values.shape[-1]) // 2
        return changes + functional.pad(values, [margin] * 2 * (values.ndim - 2))


def is_plain(layer: nn.Module) -> bool:
    """Whether a convolution or a pooling layer is square, unpadded and undilated."""

    def sizes(name: str) -> set[int]:
        value = getattr(layer, name, 0)
        return set(value) if isinstance(value, tuple) else {value}

    unpadded = sizes("padding") | sizes("output_padding") | sizes("ceil_mode") == {0}
    return unpadded and sizes("dilation") == {1} and len(sizes("kernel_size")) == len(sizes("stride")) == 1
