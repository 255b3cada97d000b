"""Running a narrow network on small patches quickly on the CPU.

With three or four channels, a convolution leaves most SIMD lanes idle. Here each row of a patch is folded into the
channels, so that the convolution along the row becomes a banded matrix, and the batch becomes the contiguous axis.
That multiplies more zeros, and is still several times faster. Values and gradients are those of the plain network.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.networks.layers import full_precision
from uad_lightning.networks.patch_layers import POINTWISE, is_plain

MAX_FOLDED_CHANNELS = 128
"""Past this many columns × channels, the zeros cost more than the full lanes save."""
PARTS = 8
"""The batch is cut in up to this many parts, which torch gives to different threads."""


def run_on_patches(layers: nn.Sequential, patches: Tensor) -> Tensor:
    """`layers(patches)` for `[n, channels, rows, columns]` or for cubes, by the quicker route."""
    if patches.device.type != "cpu":
        return layers(patches)
    if patches.ndim != 4:
        with full_precision(patches):  # bfloat16 is not safe on thin maps: see `layers.MIN_MIXED_SIDE`
            return _with_safe_gradient(layers(patches))
    if not all(map(_can_fold, layers)) or _widest(layers, patches.shape[-1]) > MAX_FOLDED_CHANNELS:
        return _with_safe_gradient(layers(patches))
    parts = math.gcd(len(patches), PARTS)
    values = patches.unflatten(0, (parts, -1)).permute(0, 4, 2, 3, 1).contiguous()
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            values = _convolve(layer, values)
        else:
            values = layer(values.flatten(0, 1)).view_as(values)
    return _with_safe_gradient(values).permute(0, 4, 2, 3, 1).flatten(0, 1)


def _with_safe_gradient(values: Tensor) -> Tensor:
    """Undoing a permutation can give a gradient whose strides pass for channels-last, and for such a gradient torch's
    batch norm returns wrong values without an error (seen in 2.13)."""
    if values.requires_grad:
        values.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))
    return values


def _can_fold(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        return layer.groups == 1 and is_plain(layer)
    return isinstance(layer, POINTWISE)


def _columns_after(layer: nn.Conv2d | nn.ConvTranspose2d, columns: int) -> int:
    kernel, stride = layer.kernel_size[1], layer.stride[1]
    return (columns - 1) * stride + kernel if layer.transposed else (columns - kernel) // stride + 1


def _widest(layers: nn.Sequential, columns: int) -> int:
    widest = 0
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            before, columns = columns * layer.in_channels, _columns_after(layer, columns)
            widest = max(widest, before, columns * layer.out_channels)
    return widest


def _convolve(layer: nn.Conv2d | nn.ConvTranspose2d, values: Tensor) -> Tensor:
    """Apply `layer` to `[parts, columns, channels, rows, n]`, keeping that layout."""
    parts, columns, _, rows, n = values.shape
    after = _columns_after(layer, columns)
    kernel, stride = layer.kernel_size[1], layer.stride[1]
    band = torch.eye(max(columns, after), dtype=layer.weight.dtype).unfold(1, kernel, stride)  # [wide, narrow, kernel]
    weight = torch.einsum("wnj,abij->nawbi", band, layer.weight).flatten(2, 3).flatten(0, 1).unsqueeze(-1)
    bias = None if layer.bias is None else layer.bias.repeat(after)
    convolve = functional.conv_transpose2d if layer.transposed else functional.conv2d
    result = convolve(values.reshape(parts, -1, rows, n), weight, bias, (stride, 1))
    return result.reshape(parts, after, layer.out_channels, -1, n)
