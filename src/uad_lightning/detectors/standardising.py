"""Standardising each dimension of the latents within each problem."""

import torch
from torch import Tensor

from uad_lightning.detectors.base import Arrays

SMALLEST_DEVIATION = 1e-4
"""As a share of the latents' size. Below it, standardising would only magnify rounding errors."""


def standardised(points: Tensor) -> tuple[Tensor, Arrays]:
    """`points` `[problems, samples, d]` with mean 0 and deviation 1, and the arrays that `standardised_like` needs."""
    mean = points.mean(dim=1, keepdim=True)
    centred = points - mean
    deviation = centred.square().mean(dim=1, keepdim=True).sqrt()
    deviation = deviation.maximum(SMALLEST_DEVIATION * mean.abs().amax(dim=2, keepdim=True))
    deviation[deviation == 0] = 1
    return centred.div_(deviation), {"mean": mean.numpy(), "deviation": deviation.numpy()}


def standardised_like(fitted: Arrays, queries: Tensor) -> Tensor:
    """`queries` `[problems, m, d]` in the units of the fitted points. If those were not standardised, nor are these."""
    if "mean" not in fitted:
        return queries
    centred = queries.numpy() - fitted["mean"]
    centred /= fitted["deviation"]
    return torch.from_numpy(centred)
