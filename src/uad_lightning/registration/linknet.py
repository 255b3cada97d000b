"""deepbet's two networks (Fisch et al. 2024), run from its weights in half of the time and memory.

Its traced modules keep the channels first, which is slow on a CPU, and copy each map to normalise it.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from uad_lightning.processes.threads import stop_if_abandoned

LEVELS = 4


class LinkNet:
    """The `weights` are for arrays `[x, y, z]`, and are turned once, so that no volume has to be."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = {
            name: one.transpose(2, 4).contiguous(memory_format=torch.channels_last_3d) if one.ndim == 5 else one
            for name, one in weights.items()
        }

    @torch.inference_mode()
    def __call__(self, head: np.ndarray) -> np.ndarray:
        """The brain's mask in a normalised float32 `head` `[z, y, x]`, whose sides are multiples of 32."""
        maps = functional.max_pool3d(self._conv(torch.from_numpy(head)[None, None], "init.0", 2), 3, 2, 1).relu_()
        skipped = []
        for level in range(LEVELS):
            skipped.append(maps)
            maps = self._block(self._block(maps, f"down{level}.block1", 2 if level else 1), f"down{level}.block2", 1)
        for level in range(LEVELS):
            maps = self._conv(maps, f"up{level}.conv1.0").relu_()
            maps = self._transposed(maps, f"up{level}.tp_conv.0", 2 if level < LEVELS - 1 else 1).relu_()
            maps = self._conv(maps, f"up{level}.conv2.0").relu_().add_(skipped.pop())
        maps = self._conv(self._transposed(maps, "tp_conv1.0", 2).relu_(), "conv.0").relu_()
        # The last layer gives each voxel eight pairs of logits, of which only the differences matter.
        weight, bias = self._weights["tp_conv2.weight"].diff(dim=1).flatten(1), self._weights["tp_conv2.bias"].diff()
        brain = (maps[0].movedim(0, -1) @ weight).numpy() > -bias.item()
        return brain.reshape(*maps.shape[2:], 2, 2, 2).transpose(0, 3, 1, 4, 2, 5).reshape(head.shape)

    def _block(self, maps: Tensor, name: str, stride: int) -> Tensor:
        shortcut = maps if stride == 1 else self._conv(maps, f"{name}.downsample.0", stride)
        inner = self._conv(maps, f"{name}.double_conv.0", stride).relu_()
        return self._conv(inner, f"{name}.double_conv.3").add_(shortcut).relu_()

    def _conv(self, maps: Tensor, name: str, stride: int = 1) -> Tensor:
        weight = self._weights[f"{name}.weight"]
        return _normalised(functional.conv3d(maps, weight, None, stride, weight.shape[-1] // 2))

    def _transposed(self, maps: Tensor, name: str, stride: int) -> Tensor:
        weight = self._weights[f"{name}.weight"]
        return _normalised(functional.conv_transpose3d(maps, weight, None, stride, 1, stride - 1))


def _normalised(maps: Tensor) -> Tensor:
    """Instance normalisation, in place. It cancels any bias of the layer before."""
    stop_if_abandoned()
    maps = maps.contiguous(memory_format=torch.channels_last_3d)
    channels, slices, height, width = maps.shape[1:]
    # Whole slices are added up first, as short rows of channels are slow, and long sums lose digits.
    rows = maps[0].movedim(0, -1).numpy().reshape(slices, -1)
    sums = (rows.sum(axis=0), np.einsum("ij,ij->j", rows, rows))
    mean, square = (one.reshape(-1, channels).mean(axis=0, dtype=np.float64) / slices for one in sums)
    rows -= np.tile(mean.astype(np.float32), height * width)
    rows *= np.tile(((square - mean**2).clip(min=0) + 1e-5).astype(np.float32) ** -0.5, height * width)
    return maps
