"""Reconstruction terms. Each is summed over voxels, as the weights of the other terms assume."""

from abc import ABC, abstractmethod
from typing import Annotated

from monai.metrics.regression import compute_ms_ssim
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from uad_lightning.core.settings import Weight
from uad_lightning.models.vae.parts import LossPart, Pass

SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
"""The exponents of Wang et al. (2003), finest scale first."""


class Distance(LossPart, ABC):
    """How far a reconstruction x̂ is from its volume x. Differences are measured in `backbone.unit`s."""

    @abstractmethod
    def forward(self, step: Pass) -> Tensor:
        """The distances `[samples, n]`."""


class SquaredError(Distance):
    """Σ (x − x̂)²."""

    def forward(self, step: Pass) -> Tensor:
        return residuals(step).square().flatten(2).sum(-1)


class StructuralDissimilarity(Distance):
    """voxels · (1 − MS-SSIM) + `l1_weight` · Σ |x − x̂| (Snell et al. 2017).

    1 − MS-SSIM is at most 1, so without the voxel count the KL would outweigh it. It barely sees a shift in
    brightness, which the second term does. A volume too small for the coarsest window is padded with zeros.

    Args:
        window: The side of the Gaussian window, in voxels.
        scales: The number of resolutions.
    """

    def __init__(
        self,
        window: Annotated[int, Field(ge=2, le=11)] = 3,
        scales: Annotated[int, Field(ge=1, le=5)] = 3,
        l1_weight: Weight = 1.0,
    ) -> None:
        super().__init__()
        self.window, self.l1_weight = window, l1_weight
        self.weights = [weight / sum(SCALE_WEIGHTS[:scales]) for weight in SCALE_WEIGHTS[:scales]]
        self.min_side = window * max(2 ** (scales - 1), (scales - 1) ** 2)  # The second bound is MONAI's.

    def forward(self, step: Pass) -> Tensor:
        padding = [amount for side in step.volumes.shape[:1:-1] for amount in (0, max(self.min_side - side, 0))]
        pair = (step.rebuilt, step.volumes.expand_as(step.rebuilt))
        rebuilt, volumes = (functional.pad(each.flatten(0, 1), padding) for each in pair)
        similarity = compute_ms_ssim(rebuilt, volumes, 3, kernel_size=self.window, weights=self.weights)
        structure = step.volumes[0].numel() * (1 - similarity.view(step.rebuilt.shape[:2]))
        return structure + self.l1_weight * residuals(step).abs().flatten(2).sum(-1)


def residuals(step: Pass) -> Tensor:
    """(x̂ − x) / unit, `[samples, n, *shape]`."""
    return (step.rebuilt - step.volumes) / step.backbone.unit
