"""Layers of the volume networks. Each has the weights, values and gradients of the torch layer that it extends."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

MIN_MIXED_SIDE = 3
"""On the CPU in bfloat16, a convolution whose coarser side is thinner than this gets wrong weight gradients, or
corrupts memory, without an error (seen in torch 2.13). The folded layers' unpadded kernels are not affected."""


def full_precision(values: Tensor) -> torch.autocast:
    """A context that turns mixed precision off on the device of `values`."""
    return torch.autocast(values.device.type, enabled=False)


def exact_convolutions() -> AbstractContextManager[None]:
    """A context for scoring. TF32 would make a GPU's values differ from a CPU's by more than some controls differ."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


class Dense(nn.Linear):
    """A linear layer that ignores mixed precision: in small batches, casting its weights costs more than it saves."""

    def forward(self, values: Tensor) -> Tensor:
        with full_precision(values):
            return super().forward(values.to(self.weight.dtype))


class GuardedConv3d(nn.Conv3d):
    """`Conv3d`, in full precision below `MIN_MIXED_SIDE`."""

    def forward(self, features: Tensor) -> Tensor:
        return _guarded(super().forward, features, self.weight, MIN_MIXED_SIDE * self.stride[0])


class GuardedConvTranspose3d(nn.ConvTranspose3d):
    """`ConvTranspose3d`, in full precision below `MIN_MIXED_SIDE`."""

    def forward(self, features: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _guarded(super().forward, features, self.weight, MIN_MIXED_SIDE)


class FoldedConv3d(nn.Conv3d):
    """`Conv3d` with kernel 4, stride 2 and padding 1, for images with even sides.

    With one or two channels on the image's side, oneDNN leaves most SIMD lanes idle. This is the same sum as a kernel
    of 2 at stride 1 over blocks of 2×2×2 voxels, which have eight times the channels.
    """

    def __init__(self, channels: int, width: int, bias: bool = True) -> None:
        super().__init__(channels, width, 4, 2, 1, bias=bias)

    def forward(self, images: Tensor) -> Tensor:
        return functional.conv3d(_fold(functional.pad(images, (1,) * 6)), _fold(self.weight), self.bias)


class FoldedConvTranspose3d(nn.ConvTranspose3d):
    """`ConvTranspose3d` with kernel 4, stride 2 and padding 1, which makes the image in blocks of 2×2×2 voxels."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__(width, channels, 4, 2, 1)

    def forward(self, features: Tensor, output_size: list[int] | None = None) -> Tensor:
        bias = None if self.bias is None else self.bias.repeat_interleave(8)
        blocks = functional.conv_transpose3d(features, _fold(self.weight), bias)
        return rearrange(blocks, "n (c i j k) z y x -> n c (z i) (y j) (x k)", i=2, j=2, k=2)[..., 1:-1, 1:-1, 1:-1]


def _guarded(convolve: Callable[[Tensor], Tensor], features: Tensor, weight: Tensor, min_side: int) -> Tensor:
    if features.device.type != "cpu" or min(features.shape[2:]) >= min_side:
        return convolve(features)
    with full_precision(features):
        return convolve(features.to(weight.dtype))


def _fold(values: Tensor) -> Tensor:
    blocks = rearrange(values, "n c (z i) (y j) (x k) -> n z y x (c i j k)", i=2, j=2, k=2)
    return blocks.movedim(-1, 1).contiguous(memory_format=torch.channels_last_3d)
