"""Synthetic tumours, infarcts and white matter lesions, as textbooks describe them. They need a T1 channel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uad_lightning.core.channels import Contrast
from uad_lightning.core.levels import MEDIAN
from uad_lightning.transforms.crops import GREY, WHITE, Crops
from uad_lightning.transforms.draws import Range, blur, ramp, soft_step
from uad_lightning.transforms.lesions import Mass

Levels = dict[Contrast, Range]

OEDEMA: Levels = {"t1": (0.36, 0.52), "flair": (0.62, 1.05), "t2": (0.7, 1.2), "other": (0.2, 0.8)}
"""The levels of wet tissue, where the brain's median is 0.5. Gliosis and plaques have them too."""
TUMOUR: Levels = {"t1": (0.25, 0.5), "flair": (0.52, 1.1), "t2": (0.6, 1.3), "other": (0.15, 0.9)}
NECROSIS: Levels = {"t1": (0.12, 0.38), "flair": (0.3, 1.1), "t2": (0.9, 1.5), "other": (0.05, 0.9)}
CAVITY: Levels = {"t1": (0.08, 0.3), "flair": (0.05, 0.35), "t2": (1.0, 1.5), "other": (0.05, 0.9)}


@dataclass(frozen=True)
class RandDiseases:
    """A tumour or an old infarct, and lesions of the white matter.

    A tumour swells, has a core of its own texture, and closes the sulci near it. An infarct shrinks, and its core is
    a cavity. Around both lies wet tissue, which spreads further in white matter than in grey. White matter lesions
    gather along the ventricles.

    Args:
        mass_prob: The share of crops with a tumour or an infarct.
        infarct_share: The share of those that are infarcts.
        radius_mm: The range of the radius, with the wet tissue.
        swelling: The range of the share of that radius by which a tumour pushes the tissue at its edge.
        white_matter_prob: The share of crops with white matter lesions.
        band_mm: The range of the mean thickness of those along the ventricles. Below zero, there are only patches.
        focus_mm: The range of the σ of the others.
    """

    mass_prob: float = 0.65
    infarct_share: float = 0.3
    radius_mm: Range = (9.0, 48.0)
    swelling: Range = (0.02, 0.45)
    white_matter_prob: float = 0.6
    band_mm: Range = (-6.0, 8.0)
    focus_mm: Range = (2.2, 5.5)

    def place(self, crops: Crops) -> Mass:
        draws = crops.draws
        infarct = draws.bernoulli(self.infarct_share) > 0
        swelling = torch.where(infarct, draws.uniform(-0.25, -0.01), draws.uniform(*self.swelling))
        # The larger of two draws, as the large lesions are the harder ones to outline.
        radius = draws.log_uniform(*self.radius_mm, 2).amax(1, keepdim=True)
        return Mass.draw(crops, radius, draws.bernoulli(self.mass_prob), swelling)

    def paint(self, crops: Crops, mass: Mass) -> tuple[Tensor, Tensor]:
        """The images of `crops`, which `mass` has already deformed, with lesions; and labels `[n, 1, …]` in [0, 1]."""
        # Without the ventricles' share of a voxel, the white matter reaches up to their walls.
        white = ramp(crops.smooth_anatomy + 0.35 * blur(crops.ventricles, 0.8), GREY + 0.03, WHITE - 0.035)
        texture = crops.draws.field(crops.draws.log_uniform(2.4, 9))
        images, small = self._white_matter_lesions(crops, white, texture)
        images, large = self._mass(crops, images, mass, white, texture)
        return images.clamp(min=0), small.maximum(large)

    def _white_matter_lesions(self, crops: Crops, white: Tensor, texture: Tensor) -> tuple[Tensor, Tensor]:
        draws, sigma = crops.draws, 2.5
        # A blurred wall falls off as a Gaussian, which gives the distance from it.
        nearness = (blur(crops.ventricles, sigma) / 0.3).clamp(1e-4, 1)
        distance = sigma * min(crops.spacing) * (-2 * nearness.log()).sqrt()
        patches = draws.field(draws.log_uniform(4, 12))
        band = draws.uniform(*self.band_mm) + patches * draws.uniform(2, 6) - distance + texture * draws.uniform(0, 2)
        deep = ramp(crops.anatomy_of(crops.controls.mean), MEDIAN - 0.02, WHITE - 0.01)
        crowding = (deep - 1) * draws.uniform(0, 1.2) + ramp(distance, 20, 5) * draws.uniform(0, 0.8) + 0.25 * patches
        focus = draws.log_uniform(*self.focus_mm)
        foci = 1.2 * focus * (draws.field(focus) + crowding - draws.uniform(1.3, 3.0))
        depth = band.maximum(foci)
        allowed = draws.bernoulli(self.white_matter_prob) * crops.brain * white * (1 - crops.fluid)
        level = crops.by_contrast(OEDEMA) + patches * draws.uniform(0, 0.025, len(crops.contrasts))
        # Large plaques are often darker in the middle on T1.
        level = level - crops.is_t1 * draws.bernoulli(0.5) * draws.uniform(0, 0.12) * ramp(depth, 1, 5)
        share = allowed * soft_step(depth / draws.uniform(0.4, 1.3))
        return _wetter(crops, crops.images, level, share), ramp(allowed, 0.2, 0.7) * soft_step(2 * depth)

    def _mass(self, crops: Crops, images: Tensor, mass: Mass, white: Tensor, texture: Tensor) -> tuple[Tensor, Tensor]:
        draws, channels, radius = crops.draws, len(crops.contrasts), mass.radius
        infarct = (mass.swelling < 0).float()
        lobes = draws.field(radius * draws.uniform(0.2, 0.5), 2) * draws.uniform(0.05, 0.28, 2)
        rough = draws.field(draws.log_uniform(2.4, 5)) * draws.uniform(0, 1.8)
        core_radius = radius * (draws.uniform(0.25, 1.05) + infarct * draws.uniform(0, 0.3)).clamp(max=0.97)
        core = core_radius * (1 + lobes[:, :1]) + rough - mass.distance
        wet = radius * (1 + 0.7 * lobes.sum(1, keepdim=True)) + rough - mass.distance
        wet = (wet - (1 - white) * radius * draws.uniform(0.1, 0.7)).maximum(core + draws.uniform(0, 3))
        # The falx stops infarcts and most tumours.
        beyond = (-mass.side * crops.position[:, 2:] - mass.swelling * radius * 0.6 + rough).clamp(min=0)
        barrier = 5 * beyond * draws.bernoulli(0.7).maximum(infarct)
        core, wet = core - barrier, wet - barrier

        present = mass.present * crops.controls.brain
        # A tumour can fill a ventricle, but an infarct leaves it as it is.
        solid = present * (1 - crops.ventricles * draws.bernoulli(0.6).maximum(infarct))
        closed = ramp(wet, -draws.uniform(2, 14), 2) * draws.uniform(0.2, 1.3).clamp(max=1) * (1 - infarct)
        closed = closed * crops.fluid * (1 - crops.central) * mass.present * crops.brain
        images = torch.lerp(images, MEDIAN + (GREY - 0.02 - MEDIAN) * crops.is_t1, closed)

        # On T1, oedema fades towards its edge. On FLAIR and T2 it shows up to there.
        fading = draws.uniform(1, 4, channels) + crops.is_t1 * draws.uniform(0, 0.4) * radius
        tissue = present * crops.brain * (1 - crops.fluid * (1 - closed))
        level = crops.by_contrast(OEDEMA) + texture * draws.uniform(0, 0.015, channels)
        images = _wetter(crops, images, level, tissue * ramp(wet, -1.5, fading))

        level = torch.lerp(
            crops.by_contrast(TUMOUR), crops.by_contrast(CAVITY), infarct * draws.uniform(0.6, 1.4).clamp(max=1)
        )
        dead = soft_step((core - core_radius * draws.uniform(0.15, 0.6) + 2 * texture) / draws.log_uniform(0.7, 4))
        level = torch.lerp(level, crops.by_contrast(NECROSIS), dead * draws.bernoulli(0.5) * (1 - infarct))
        blood = ramp(texture, 0.8, 2) * draws.bernoulli(0.25) * draws.uniform(0, 0.3) * (1 - infarct)
        level = level + texture * draws.log_uniform(0.004, 0.06, channels) + blood * (2 * crops.is_t1 - 1)
        # The scan's own grain stays, or its absence would give a lesion away.
        kept, grain = 0.6 * draws.uniform().square(), (crops.images - blur(crops.images, 0.8)).clamp(-0.01, 0.01)
        level = level + kept * (images - MEDIAN) + (1 - kept) * grain
        # What is fluid already does not fill up in an infarct.
        level = torch.lerp(level, images, infarct * crops.fluid * crops.is_t1 * (images < level))
        images = torch.lerp(images, level, solid * soft_step(core / draws.log_uniform(0.5, 3.5)))
        return images, (solid * soft_step(1.5 * core)).maximum(present * (1 - crops.ventricles) * soft_step(1.5 * wet))


def _wetter(crops: Crops, images: Tensor, level: Tensor, share: Tensor) -> Tensor:
    """Move the `share` of each voxel to `level`. Water only darkens a T1. A part of the tissue's detail stays."""
    detail = crops.draws.uniform(0.1, 0.5) * (images - MEDIAN - (WHITE - MEDIAN) * crops.is_t1)
    change = level + detail - images
    return images + share * (change - crops.is_t1 * change.clamp(min=0))
