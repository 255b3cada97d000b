"""A diffusion model, scored by aggregated normative diffusion (ANDi; Frotscher et al. 2023)."""

import math
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.settings import Positive, Share
from uad_lightning.models.base import Losses
from uad_lightning.models.denoising.base import SliceUNet, coarse_noise

STEPS = 1000
SMALLEST_ERROR = 1e-8
Step = Annotated[int, Field(ge=1, lt=STEPS)]


class NormativeDiffusion(SliceUNet):
    """A DDPM whose U-Net finds the noise ε in xₜ = √ᾱₜ x + √(1 − ᾱₜ) ε.

    Its backward step from xₜ then differs from the true one by βₜ (ε̂ − ε) / √(αₜ (1 − ᾱₜ)). A voxel's score is the
    geometric mean of that difference's square over several low steps t, in the channel where it is largest. Training
    uses pyramid noise, which teaches the model to remove wide changes too, and scoring uses white noise.
    See https://arxiv.org/abs/2312.01904.

    Args:
        scored_steps: The first and last t of the score, out of 1,000 on a linear schedule.
        scored_count: How many steps, evenly spaced from the one to the other. Each is one pass through the U-Net.
        trained_steps: The first and last t in training.
        discount: The weight of each level of the pyramid, relative to the finer one before it.
        scale: A scan x is diffused as scale · (x − 0.5).

    Example:
        >>> import torch
        >>> model = NormativeDiffusion(input_shape=(1, 27, 21), widths=(8, 8), scored_count=2)
        >>> model(torch.rand(2, 1, 27, 21), torch.Generator()).shape
        torch.Size([2, 1, 27, 21])
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        scored_steps: tuple[Step, Step] = (75, 199),
        scored_count: Step = 8,
        trained_steps: tuple[Step, Step] = (1, STEPS - 1),
        discount: Share = 0.8,
        scale: Positive = 2.0,
        **kwargs: Any,
    ) -> None:
        from monai.networks.schedulers import DDPMScheduler

        super().__init__(input_shape, **kwargs)
        if not trained_steps[0] <= scored_steps[0] <= scored_steps[1] <= trained_steps[1]:
            raise UserError(
                f"scored_steps is {list(scored_steps)} and trained_steps is {list(trained_steps)}. Each must give its "
                "lower step first, and the scored steps must lie within the trained ones."
            )
        self.steps = np.linspace(*scored_steps, scored_count).round().astype(int).tolist()
        self.trained_steps, self.discount, self.scale = trained_steps, discount, scale
        self.scheduler = DDPMScheduler(STEPS, "linear_beta", beta_start=1e-4, beta_end=0.02)

    def losses(self, batch: Tensor) -> Losses:
        slices, (first, last) = batch.flatten(0, 1), self.trained_steps
        steps = torch.randint(first, last + 1, (len(slices),), device=slices.device)
        return Losses({"noise": self._noise_error(slices, self.pyramid_noise(slices), steps).square().mean()})

    def pyramid_noise(self, slices: Tensor) -> Tensor:
        """Noise of variance 1, summed over levels. Level i is 2ⁱ to 4ⁱ times coarser than the one before."""
        noise, cell, level = math.sqrt(2) * torch.randn_like(slices), 1.0, 0
        while cell < (side := min(slices.shape[2:])):
            level += 1
            cell = min(cell * (2 + 2 * float(torch.rand(()))) ** level, side)
            noise += self.discount**level * coarse_noise(slices, cell)
        return noise / noise.std()

    def step_error(self, slices: Tensor, noise: Tensor, step: int) -> Tensor:
        """The mean of the true backward step from the noisy `slices`, minus that of the model's."""
        beta, kept = float(self.scheduler.betas[step]), float(self.scheduler.alphas_cumprod[step])
        steps = torch.full((len(slices),), step, device=slices.device)
        return beta / math.sqrt((1 - beta) * (1 - kept)) * self._noise_error(slices, noise, steps)

    def forward(self, slices: Tensor, generator: torch.Generator) -> Tensor:
        """The scores `[n, 1, y, x]`. The noise is drawn on the CPU, so that every device gives the same map."""
        total = torch.zeros_like(slices)
        for step in self.steps:
            noise = torch.randn(slices.shape, generator=generator).to(slices.device)
            total += self.step_error(slices, noise, step).abs().clamp(min=SMALLEST_ERROR).log()
        return (2 * total / len(self.steps)).exp().amax(dim=1, keepdim=True)

    def score(self, image: np.ndarray, region: Region) -> Tensor:
        scores = partial(self, generator=torch.Generator().manual_seed(0))
        return self.in_box(scores, image, region, outside=-math.inf)[:, 0]

    def _noise_error(self, slices: Tensor, noise: Tensor, steps: Tensor) -> Tensor:
        return self.predict(self.scheduler.add_noise(self.scale * (slices - 0.5), noise, steps), steps) - noise
