"""A frozen ResNet's features, for any detector."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.settings import Count
from uad_lightning.models.backbone import BackboneModel, resample
from uad_lightning.models.fixed import FixedModel


class ResNetFeatures(BackboneModel, FixedModel):
    """Stacks a random choice of several layers' channels at the first layer's resolution, as in PaDiM.

    A voxel's latent is interpolated from those. A scan's latents take 4 bytes for each voxel and feature.

    Args:
        features: How many channels to keep, or null for all. Each layer gives its share, chosen by the run's seed.
        pooled: Average each feature over 3×3 positions, and enlarge the coarser layers bilinearly, as PatchCore does.

    Example:
        >>> import torch
        >>> model = ResNetFeatures(input_shape=(1, 32, 32), pretrained=False, layers=(1, 2), features=10)
        >>> model(torch.rand(2, 1, 32, 32)).shape
        torch.Size([2, 8, 8, 10])
    """

    chosen: Tensor
    """The kept channels, numbered through all the layers."""

    def __init__(
        self, input_shape: tuple[int, ...], features: Count | None = 100, pooled: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(input_shape, **kwargs)
        total, self.pooled = sum(self.widths), pooled
        if (features := features or total) > total:
            raise UserError(f"features is {features}, but these layers have only {total} channels. Lower it.")
        self._counts = np.diff(np.cumsum([0, *self.widths]) * features // total).tolist()
        layers = zip(torch.arange(total).split(self.widths), self._counts, strict=True)
        self.register_buffer("chosen", torch.cat([own[torch.randperm(len(own))[:count]] for own, count in layers]))
        self._to_first = [self.to_first_layer(layer, bilinear=pooled) for layer in range(len(self.widths))]
        if pooled:
            self._to_first = [[matrix @ _means_of_three(matrix.shape[1]) for matrix in pair] for pair in self._to_first]

    @property
    def latent_size(self) -> int:
        return len(self.chosen)

    def forward(self, slices: Tensor) -> Tensor:
        """`[n, h, w, latent_size]` for `[n, channels, y, x]`."""
        first, *coarser = (
            maps.gather(-1, (chosen - sum(self.widths[:layer])).expand(*maps.shape[:-1], -1))
            for layer, (maps, chosen) in enumerate(
                zip(self.layer_maps(slices), self.chosen.split(self._counts), strict=True)
            )
        )
        finer = [resample(maps, *matrices) for maps, matrices in zip(coarser, self._to_first[1:], strict=True)]
        return torch.cat([resample(first, *self._to_first[0]) if self.pooled else first, *finer], dim=-1)

    def feature_maps(self, slices: np.ndarray) -> Tensor:
        return self.in_passes(self, slices)

    def encode(self, image: np.ndarray, region: Region) -> Tensor:
        slices, masks = self.slices_of(image, region)
        matrices = [matrix[span] for matrix, span in zip(self.to_pixels(), region.box[1:], strict=True)]
        latents = torch.empty(int(masks.sum()), self.latent_size, device=self.device)
        parts = latents.split(np.count_nonzero(masks, axis=(1, 2)).tolist())
        for maps, mask, part in zip(self.feature_maps(slices), masks, parts, strict=True):
            pixels = torch.from_numpy(np.flatnonzero(mask)).to(self.device, non_blocking=True)
            torch.index_select(resample(maps[None], *matrices).flatten(0, 2), 0, pixels, out=part)
        return latents


def _means_of_three(size: int) -> np.ndarray:
    """The matrix that averages each value with its two neighbours, which are zero beyond the ends."""
    return (np.abs(np.arange(size)[:, None] - np.arange(size)) <= 1) / np.float32(3)
