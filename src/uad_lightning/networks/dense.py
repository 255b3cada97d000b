"""Every patch's latent from one pass over whole slices.

An unpadded encoder shares its work between overlapping patches if each layer runs with stride 1 and a dilation equal
to the product of the earlier strides.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.networks import fused


def encode_densely(encoder: nn.Sequential, slices: Tensor, size: int, mask: Tensor) -> Tensor:
    """What `encoder`, in evaluation mode, gives for the `size`×`size` patches whose centres `mask` picks.

    `slices` is `[n, channels, rows + size − 1, columns + size − 1]` and `mask` is `[n, rows, columns]`.
    The result is `[picked, latents]`, each row flattened as the encoder's own output would be.
    """
    if slices.device.type == "cpu" and fused.supports(encoder, size):
        return fused.encode(encoder, slices, mask)
    values = slices.contiguous(memory_format=torch.channels_last)
    dilation, side = 1, size
    for layer in encoder:
        if isinstance(layer, nn.Conv2d):
            values = functional.conv2d(values, layer.weight, layer.bias, dilation=dilation)
            side = (side - layer.kernel_size[0]) // layer.stride[0] + 1
            dilation *= layer.stride[0]
        else:
            values = layer(values)
    span = (side - 1) * dilation + 1
    windows = values.permute(0, 2, 3, 1).unfold(1, span, 1).unfold(2, span, 1)[..., ::dilation, ::dilation]
    return windows.flatten(3).flatten(0, 2).index_select(0, mask.flatten().nonzero().squeeze(1))
