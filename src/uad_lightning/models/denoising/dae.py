"""The denoising auto-encoder (Kascenas et al. 2022)."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor

from uad_lightning.core.geometry import Region
from uad_lightning.core.settings import Positive
from uad_lightning.models.base import Losses
from uad_lightning.models.denoising.base import SliceUNet, coarse_noise


class DenoisingAutoEncoder(SliceUNet):
    """A U-Net f removes coarse Gaussian noise n from the brain: the loss is ‖f(x + n) − x‖².

    A lesion passes for such noise, so f(x) is the scan without it. See https://openreview.net/forum?id=Bm8-t_ggzPD.

    Args:
        noise: The deviation of the noise, where it is drawn.
        noise_cells: The distances in voxels between the points at which it is drawn. The paper has one, of 8 in slices
            of 128. With several, the noise is the sum of one for each, with the same variance in all.

    Example:
        >>> import torch
        >>> model = DenoisingAutoEncoder(input_shape=(1, 27, 21), widths=(8, 8))
        >>> model(torch.rand(2, 1, 27, 21)).shape
        torch.Size([2, 1, 27, 21])
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        noise: Positive = 0.2,
        noise_cells: Annotated[tuple[Annotated[float, Field(ge=1, le=256)], ...], Field(min_length=1)] = (8.0,),
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.noise, self.noise_cells = noise, noise_cells

    def forward(self, slices: Tensor) -> Tensor:
        """The denoised `[n, channels, y, x]`."""
        return slices + self.noise * self.predict(slices / self.noise)

    def losses(self, batch: Tensor) -> Losses:
        slices = batch.flatten(0, 1)
        brain, noise = self.brain_of(slices), sum(coarse_noise(slices, cell) for cell in self.noise_cells)
        noisy = slices + brain * noise * self.noise / len(self.noise_cells) ** 0.5
        return Losses({"denoising": (brain * (self(noisy) - slices).square()).mean() / self.noise**2})

    def reconstruct(self, image: np.ndarray, region: Region) -> Tensor:
        """Beyond the controls' box nothing is known, so the scan stands for itself and leaves no residual."""
        return self.in_box(self, image, region, outside=np.moveaxis(image, 0, -1))
