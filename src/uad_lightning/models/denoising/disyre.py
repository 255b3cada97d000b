"""Cold diffusion of made-up anomalies (DISYRE; Naval Marimont et al. 2024)."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.geometry import Region
from uad_lightning.core.levels import MEDIAN
from uad_lightning.core.settings import Positive, PositiveShare, Share
from uad_lightning.models.base import Losses
from uad_lightning.models.denoising.base import SliceUNet, coarse_noise
from uad_lightning.transforms.draws import ramp

STEPS = 100
GAIN = 5
"""The U-Net's input and output are this many times the scan's units, which brings their deviations near 1."""


class Disyre(SliceUNet):
    """A U-Net restores x from xₜ = (1 − γₜ) x + γₜ a, where a is the slice with made-up anomalies, and γₜ rises to 1.

    As in the authors' second paper, an anomaly's shape, texture and brightness are drawn apart. The shape is a random
    blob, the texture comes from another slice, and the brightness changes in all of the blob or in one tissue.
    A voxel's score is the mean of |x̂ − xₜ| over the steps of a restoration, and over channels.
    See https://arxiv.org/abs/2311.15453 and https://arxiv.org/abs/2407.06635.

    Args:
        restoration_steps: How many steps, evenly spaced down from the last. Each is one pass through the U-Net.
        chained: Start each step from the one before, as the first paper does. In the second, each starts from the scan.
        radii: The smallest and largest radius of an anomaly, as shares of the slice's shorter side.
        anomalies: How many are made in each slice.
        brightness: The largest change of brightness.
        darker_share: The share of those changes that are darker.

    Example:
        >>> import torch
        >>> model = Disyre(input_shape=(1, 27, 21), widths=(8, 8), restoration_steps=2)
        >>> model(torch.rand(2, 1, 27, 21)).shape
        torch.Size([2, 1, 27, 21])
    """

    severities: Tensor
    """γₜ for each step t."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        restoration_steps: Annotated[int, Field(ge=1, le=STEPS)] = 5,
        chained: bool = False,
        radii: tuple[PositiveShare, PositiveShare] = (0.03, 0.35),
        anomalies: Annotated[int, Field(ge=1, le=16)] = 1,
        brightness: Positive = 1.0,
        darker_share: Share = 0.5,
        **kwargs: Any,
    ) -> None:
        from monai.networks.schedulers import DDPMScheduler

        super().__init__(input_shape, **kwargs)
        self.steps = (np.linspace(STEPS, 0, restoration_steps, endpoint=False).round().astype(int) - 1).tolist()
        self.chained, self.radii, self.anomalies = chained, radii, anomalies
        self.brightness, self.darker_share = brightness, darker_share
        kept = DDPMScheduler(STEPS, "linear_beta", beta_start=1e-3, beta_end=0.2).alphas_cumprod
        self.register_buffer("severities", kept.sqrt().flip(0), persistent=False)

    def losses(self, batch: Tensor) -> Losses:
        slices = ill = batch.flatten(0, 1)
        severity = _uniform(slices)
        for _ in range(self.anomalies):
            ill = self.with_anomaly(ill, slices.roll(1, 0))
        steps = (severity.view(-1, 1) - self.severities).abs().argmin(dim=1)
        error = self.restore(slices.lerp(ill, severity), steps) - slices
        return Losses({"restoration": (GAIN * error).square().mean()})

    def restore(self, slices: Tensor, steps: Tensor | int) -> Tensor:
        """x̂ for slices that are taken to be at these steps."""
        return slices + self.predict(GAIN * (slices - MEDIAN * self.brain_of(slices)), steps) / GAIN

    def forward(self, slices: Tensor) -> Tensor:
        """The scores `[n, 1, y, x]`."""
        total, brain = torch.zeros_like(slices), self.brain_of(slices)
        for step, following in zip(self.steps, [*self.steps[1:], 0], strict=True):
            change = brain * (self.restore(slices, step) - slices)
            total += change.abs()
            if self.chained:
                slices = slices + change * (1 - self.severities[following] / self.severities[step])
        return total.mean(dim=1, keepdim=True) / len(self.steps)

    def score(self, image: np.ndarray, region: Region) -> Tensor:
        return self.in_box(self, image, region, outside=-math.inf)[:, 0]

    def with_anomaly(self, slices: Tensor, others: Tensor) -> Tensor:
        """Each slice with one more anomaly at full severity. Its texture and brightness have weights of their own."""
        shape, brain = self._shape(slices), self.brain_of(slices)
        foreign = others.roll([int(side * (float(torch.rand(())) - 0.5) / 3) for side in others.shape[2:]], (2, 3))
        mixed = slices.lerp(foreign, shape * self.brain_of(foreign) * _uniform(slices))
        level = (slices[:, :1] * shape).sum((2, 3), keepdim=True) / shape.sum((2, 3), keepdim=True).clamp(min=1e-6)
        beyond = (slices[:, :1] - level) * torch.where(_uniform(slices) < 0.5, -1, 1)
        tissue = torch.where(_uniform(slices) < 0.5, 1, ramp(beyond, -0.05, 0.05))
        signs = torch.where(_uniform(slices, slices.shape[1]) < self.darker_share, -1, 1)
        changed = mixed + shape * tissue * signs * self.brightness * _uniform(slices)
        return brain * changed.maximum(slices.clamp(max=0.01))

    def _shape(self, slices: Tensor) -> Tensor:
        """`[n, 1, y, x]`: a blob around a random voxel of the brain, with a ragged edge that is more or less soft."""
        (rows, columns), brain = slices.shape[2:], self.brain_of(slices)
        centres = (brain * torch.rand_like(slices[:, :1])).flatten(1).argmax(dim=1).view(-1, 1, 1, 1)
        y = torch.arange(rows, device=slices.device)[:, None] - centres // columns
        x = torch.arange(columns, device=slices.device) - centres % columns
        radius = min(rows, columns) * self.radii[0] * (self.radii[1] / self.radii[0]) ** _uniform(slices) ** 0.5
        stretch = 1.6 ** (2 * _uniform(slices) - 1)
        ragged = sum(coarse_noise(slices[:, :1], max(min(rows, columns) / parts, 1)) for parts in (5, 12))
        distance = torch.hypot(y * stretch, x / stretch) / radius + 0.25 * ragged
        return brain * ramp(distance, 1 + (softness := 0.05 + 0.35 * _uniform(slices)), 1 - softness)


def _uniform(slices: Tensor, channels: int = 1) -> Tensor:
    return torch.rand(len(slices), channels, 1, 1, device=slices.device)
