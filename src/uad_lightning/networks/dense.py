"""Every patch's latent from one pass over whole slices, or from batches of patches if the encoder allows no better.

An unpadded encoder shares its work between overlapping patches if each layer runs with stride 1 and a dilation equal
to the product of the earlier strides.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.networks.patch_layers import POINTWISE, Residual, is_plain

VOXELS_AT_ONCE = {"cpu": 2**19, "cuda": 2**23}
"""About the most that the encoder is given in one call, as slices or as patches."""

_CONVOLVE = {2: functional.conv2d, 3: functional.conv3d}
_POOL = {2: functional.max_pool2d, 3: functional.max_pool3d}
_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def encode_densely(encoder: nn.Sequential, slices: Tensor, size: int, mask: Tensor, dims: int = 2) -> Tensor:
    """What `encoder`, in evaluation mode, gives for the `size`×`size` patches whose centres `mask` picks.

    `slices` is `[n, channels, rows + size − 1, columns + size − 1]` and `mask` is `[n, rows, columns]`. With `dims` 3
    the patches are cubes, and there are `size − 1` more slices.
    The result is `[picked, latents]`, each row flattened as the encoder's own output would be.
    """
    from uad_lightning.networks import fused  # Other models should not wait for numba.

    if slices.device.type == "cpu" and fused.supports(encoder, size):
        return fused.encode(encoder, slices, mask)
    # A few scattered patches hold fewer voxels than the slices around them.
    worthwhile = all(map(_shares_work, encoder)) and int(mask.count_nonzero()) * size**dims >= slices[:, 0].numel()
    return torch.cat(list((_by_slices if worthwhile else _by_patches)(encoder, slices, size, mask, dims)))


def _shares_work(layer: nn.Module) -> bool:
    """Whether `layer` gives a patch what it gives to that part of a larger image."""
    if isinstance(layer, Residual):
        return all(map(_shares_work, layer.body))
    if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.MaxPool2d | nn.MaxPool3d):
        return is_plain(layer)
    return isinstance(layer, POINTWISE)


def _by_patches(encoder: nn.Sequential, slices: Tensor, size: int, mask: Tensor, dims: int) -> Iterator[Tensor]:
    windows = _windows(_as_images(slices, dims), size, 1)
    centres = mask.view(-1, *mask.shape[-dims:]).nonzero()
    for batch in centres.split(max(VOXELS_AT_ONCE[slices.device.type] // size**dims, 1)):
        yield encoder(windows[batch.unbind(1)].contiguous()).flatten(1)


def _by_slices(encoder: nn.Sequential, slices: Tensor, size: int, mask: Tensor, dims: int) -> Iterator[Tensor]:
    overlap = len(slices) - len(mask)
    count = max(VOXELS_AT_ONCE[slices.device.type] // slices[0, 0].numel(), overlap, 1)
    for start in range(0, len(mask), count):
        images = _as_images(slices[start : start + count + overlap], dims)
        values, side, dilation = _dilated(encoder, images.contiguous(memory_format=_CHANNELS_LAST[dims]), size, 1)
        picked = mask[start : start + count]
        centres = picked.view(-1, *picked.shape[-dims:]).nonzero()
        yield _windows(values, side, dilation)[centres.unbind(1)].flatten(1)


def _dilated(layers: nn.Sequential, values: Tensor, side: int, dilation: int) -> tuple[Tensor, int, int]:
    """Run `layers` at every position. One patch's values are `side` positions that lie `dilation` apart."""
    dims = values.ndim - 2
    for layer in layers:
        if isinstance(layer, Residual):
            changes, side, dilation = _dilated(layer.body, values, side, dilation)
            values = layer.join(values, changes)
        elif isinstance(layer, POINTWISE):
            values = layer(values)
        else:
            kernel, stride = _first(layer.kernel_size), _first(layer.stride)
            if isinstance(layer, nn.Conv2d | nn.Conv3d):
                values = _CONVOLVE[dims](values, layer.weight, layer.bias, 1, 0, dilation, layer.groups)
            else:
                values = _POOL[dims](values, kernel, 1, 0, dilation)
            side, dilation = (side - kernel) // stride + 1, dilation * stride
    return values, side, dilation


def _as_images(slices: Tensor, dims: int) -> Tensor:
    """A batch of slices, or a batch of one volume."""
    return slices if dims == 2 else slices.transpose(0, 1)[None]


def _windows(images: Tensor, side: int, dilation: int) -> Tensor:
    """A view `[n, *places, channels, *window]` of `[n, channels, *spatial]`."""
    windows, dims = images.movedim(1, -1), images.ndim - 2
    for axis in range(1, dims + 1):
        windows = windows.unfold(axis, (side - 1) * dilation + 1, 1)[..., ::dilation]
    return windows


def _first(sizes: Any) -> int:
    return int(sizes[0] if isinstance(sizes, tuple) else sizes)
