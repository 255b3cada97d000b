"""What differs between healthy scans, and so must not count as a lesion. Crops are `[n, channels, z, y, x]`."""

import torch
from torch import Tensor
from torch.nn import functional

from uad_lightning.models.segmenter.chance import Chance, blur, ramp
from uad_lightning.models.segmenter.template import MEDIAN, Prior

BRIGHT = 0.56
"""About the level of the brightest tissue, which bias correction holds in place."""
VENTRICLE_MM = 28


def vary_anatomy(crops: Tensor, from_centre: Tensor, pull: Tensor, strength: float, chance: Chance) -> Tensor:
    """Registration errors, larger ventricles and darker sulci, together with the deformation `pull`.

    `pull`, and the voxels' positions `from_centre` of the brain, are `[n, 3, z, y, x]` in mm.
    """
    warped = strength * chance.coin(0.8)
    error = chance.distort(from_centre, 0.015) + chance.normal(0.8, 3)
    error = error + chance.field(chance.log_uniform(6, 20), 3) * chance.uniform(0, 1.4)
    central = torch.exp(-from_centre.square().sum(1, keepdim=True) / (2 * VENTRICLE_MM**2))
    growth = from_centre * central * chance.coin(0.3) * chance.uniform(0, 0.35)
    sources = (chance.points + pull + warped * (error - growth)) / chance.points[..., -1:, -1:, -1:].clamp(min=1e-3)
    places = (2 * sources - 1).flip(1).movedim(1, -1)
    crops = functional.grid_sample(crops, places, padding_mode="border", align_corners=True)
    smooth = blur(crops, 0.8)
    crops = crops + (crops - smooth) * warped.clamp(max=1) * chance.uniform(0, 0.9)  # undoes interpolation's blur
    atrophy = strength * chance.coin(0.3) * chance.uniform(0, 0.9)
    return (crops + atrophy * (smooth - MEDIAN).clamp(max=0) * (crops / 0.4).clamp(0, 1.3)).clamp(min=0)


def add_vessels(crops: Tensor, healthy: Tensor, prior: Prior, share: float, chance: Chance) -> Tensor:
    """Bright curves and patches outside the tissue of the `healthy` crops, as inflow or a contrast agent gives."""
    channels, darkness = crops.shape[1], healthy[:, :1]
    # Two random fields are both zero along curves.
    distance = chance.field(chance.log_uniform(4, 10), 2).square().sum(1, keepdim=True) / chance.uniform(0.005, 0.04)
    curves = torch.exp(-distance.clamp(max=20)) * ramp(darkness, 0.43, 0.33)
    # Fissures are dark and vary between people, though less than ventricles do.
    fissures = ramp(prior.mean[:, :1], 0.42, 0.34) * ((prior.deviation[:, :1] - 0.075).abs() < 0.035)
    start, limit = chance.uniform(0.3, 1.5), chance.uniform(0.38, 0.5)
    sinuses = ramp(chance.field(chance.log_uniform(4, 14)), start, start + 0.25) * ramp(darkness, limit, limit - 0.08)
    sinuses = sinuses * ramp(prior.interior, 0.97, 0.8).maximum(fissures)
    crops = crops + curves * chance.coin(share) * chance.uniform(0.1, 0.8, channels)
    return crops + sinuses * chance.coin(share) * chance.uniform(0.15, 1, channels)


def vary_scanner(crops: Tensor, prior: Prior, strength: float, chance: Chance) -> Tensor:
    """Another contrast, bias field, sharpness and noise, and a tighter brain mask."""
    channels, changed = crops.shape[1], strength * chance.coin(0.9)
    gamma, dark = chance.log_uniform(0.75, 2.1, channels) ** changed, crops.clamp(1e-4, BRIGHT)
    crops = crops + BRIGHT * (dark / BRIGHT) ** gamma - dark
    top = (crops - 0.55).clamp(0, 0.08) * chance.uniform(-0.6, 0.8, channels)
    fluid = (1 - (crops - 0.22).abs() / 0.2).clamp(min=0) * chance.uniform(-0.08, 0.04, channels)
    bias = chance.normal(0.03, channels) + chance.field(chance.log_uniform(20, 60), channels) * chance.uniform(0, 0.06)
    crops = (crops + changed * (top + fluid)) * (changed * bias + 0.03 * (gamma - 1)).exp()
    crops = crops + changed * chance.uniform(-0.9, 0.7, channels) * (blur(crops, 0.75) - crops)
    crops = (crops + changed * chance.log_uniform(0.002, 0.025, channels) * torch.randn_like(crops)).abs()
    stripped = (prior.interior < chance.uniform(0.6, 0.98)) & (crops[:, :1] < chance.uniform(0.15, 0.35))
    return crops * (1 - stripped * chance.coin(0.3) * (strength > 0))
