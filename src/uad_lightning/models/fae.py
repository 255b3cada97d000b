"""The structural feature auto-encoder (Meissen et al. 2022)."""

from contextlib import nullcontext
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.settings import Share
from uad_lightning.models.backbone import BackboneModel, resample
from uad_lightning.models.base import Losses
from uad_lightning.models.cooldown import ScheduledModel
from uad_lightning.networks.layers import MIN_MIXED_SIDE, full_precision
from uad_lightning.networks.volume import Widths

WINDOW_SIGMA = 1.5
OddSide = Annotated[int, Field(ge=1, le=15)]


class FeatureAutoEncoder(BackboneModel, ScheduledModel):
    """MONAI's auto-encoder rebuilds a frozen ResNet's feature maps. The loss and the score are 1 − SSIM between them.

    SSIM compares structure as well as level, so a lesion need not be bright to be found. It is averaged over the
    features, and interpolated at the voxels. See https://arxiv.org/abs/2208.10992.

    Args:
        widths: The channels after each of the encoder's layers, which halve the sides.
        kernel: The odd side of their kernels.
        window: The odd side of SSIM's Gaussian window, in positions of the feature maps.
        dropout: The share of values that training drops after each layer.

    Example:
        >>> import torch
        >>> model = FeatureAutoEncoder(input_shape=(1, 32, 24), pretrained=False, layers=(0, 1), widths=(8,))
        >>> model(torch.rand(2, 1, 32, 24)).shape
        torch.Size([2, 32, 24])
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        widths: Widths = (100, 150, 200, 300),
        kernel: OddSide = 5,
        window: OddSide = 5,
        dropout: Share = 0.1,
        **kwargs: Any,
    ) -> None:
        from monai.networks.nets import AutoEncoder

        super().__init__(input_shape, **kwargs)
        if kernel % 2 == 0 or window % 2 == 0:
            raise UserError(f"kernel is {kernel} and window is {window}, but both must be odd.")
        self.window, features = window, sum(self.widths)
        self._to_first = [self.to_first_layer(layer, bilinear=True) for layer in range(len(self.widths))]
        self._is_small = min(self.map_shape()) < MIN_MIXED_SIDE * 2 ** len(widths)
        sizes: dict[str, Any] = {"kernel_size": kernel, "up_kernel_size": kernel, "strides": [2] * len(widths)}
        layers: dict[str, Any] = {
            "act": "leakyrelu",
            "norm": "batch",
            "dropout": ("dropout", {"p": dropout}),
            "bias": False,
        }
        self.network = nn.Sequential(
            AutoEncoder(2, features, widths[0], widths, **sizes, **layers),
            nn.BatchNorm2d(widths[0]),
            nn.LeakyReLU(),
            nn.Conv2d(widths[0], features, 1),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def dissimilarity(self, slices: Tensor) -> Tensor:
        """1 − SSIM `[n, h, w]` between the features of `[n, channels, y, x]` and their reconstruction."""
        from monai.metrics.regression import compute_ssim_and_cs

        layers = zip(self.layer_maps(slices), self._to_first, strict=True)
        features = torch.cat([resample(maps, *matrices) for maps, matrices in layers], dim=-1).movedim(-1, 1).float()
        with full_precision(features) if self._is_small and features.is_cpu else nullcontext():
            rebuilt = self.network(features)[..., : features.shape[2], : features.shape[3]].float()
        first, second = (functional.pad(maps, [self.window // 2] * 4) for maps in (rebuilt, features))
        with full_precision(features), features.device:  # MONAI would make its window on the host, and wait to copy it.
            similarity, _ = compute_ssim_and_cs(first, second, 2, [self.window] * 2, [WINDOW_SIGMA] * 2)
        return 1 - similarity.mean(dim=1)

    def losses(self, batch: Tensor) -> Losses:
        return Losses({"dissimilarity": self.dissimilarity(batch.flatten(0, 1)).mean()})

    def forward(self, slices: Tensor) -> Tensor:
        """The scores `[n, y, x]` of `[n, channels, y, x]`."""
        return resample(self.dissimilarity(slices)[..., None], *self.to_pixels())[..., 0]

    def score(self, image: np.ndarray, region: Region) -> Tensor:
        return self.at_voxels(self, image, region)
