"""What differs between healthy brains, and so must not count as a lesion."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from uad_lightning.core.levels import MEDIAN
from uad_lightning.core.settings import Share, Weight
from uad_lightning.transforms.base import Transform
from uad_lightning.transforms.crops import GREY, WHITE, Crops
from uad_lightning.transforms.draws import Range, blur, ramp

CENTRAL_MM = 28
DEEP_GREY_CENTRE_MM, DEEP_GREY_RADII_MM = (-8.0, 16.0, 0.0), (20.0, 32.0, 32.0)


class AnatomyTransform(Transform):
    """A random change that depends on the tissue and on the place in the brain, whose median must be 0.5."""

    @abstractmethod
    def __call__(self, images: Tensor, healthy: Crops) -> Tensor:
        """The changed `images`. They are those of the `healthy` crops, or those with lesions added."""


@dataclass(frozen=True)
class RandDeformation(AnatomyTransform):
    """Registration errors, larger ventricles and wider cisterns, in one resampling.

    Args:
        strength: A factor on all displacements.
        error_mm: The range of the deviation of a smooth random displacement.
        central_growth: The range of the share by which the middle of the brain swells, in `growth_prob` of the crops.
        ventricle_growth_mm: The range of how far the walls of the ventricles move out, in as many.
        cistern_growth_mm: The range of how far the brain's surface gives way to fluid here and there, in as many.

    Example:
        >>> import torch
        >>> from uad_lightning.transforms.crops import Crops
        >>> images = torch.full((4, 1, 16, 16, 16), 0.57)
        >>> images[..., 4:12, 4:12, 9:13] = 0.2  # A ventricle in white matter.
        >>> grow = RandDeformation(prob=1, growth_prob=1, ventricle_growth_mm=(5, 5))
        >>> (grow(images, Crops.of(images, (2, 2, 2), ["T1w"])) < 0.4).sum() > 1.5 * (images < 0.4).sum()
        tensor(True)
    """

    strength: Weight = 1.0
    prob: Share = 0.8
    error_mm: Range = (0.0, 1.4)
    growth_prob: Share = 0.3
    central_growth: Range = (0.0, 0.35)
    ventricle_growth_mm: Range = (0.0, 5.0)
    cistern_growth_mm: Range = (0.0, 9.0)

    def __call__(self, images: Tensor, healthy: Crops, pull: Tensor | float = 0.0) -> Tensor:
        """`pull` `[n, 3, z, y, x]` is a further displacement, from each voxel to where its tissue came from, in mm."""
        draws, position = healthy.draws, healthy.position
        warped = self.strength * draws.bernoulli(self.prob)
        error = draws.distort(position, 0.015) + draws.normal(0.8, 3)
        error = error + draws.field(draws.log_uniform(6, 20), 3) * draws.uniform(*self.error_mm)
        central = torch.exp(-position.square().sum(1, keepdim=True) / (2 * CENTRAL_MM**2))
        error = error - position * central * draws.bernoulli(self.growth_prob) * draws.uniform(*self.central_growth)
        fluid = healthy.fluid * (1 - healthy.central)
        patches = ramp(draws.field(draws.log_uniform(10, 25)), 0, 1.2)
        for space, reach in ((healthy.ventricles, self.ventricle_growth_mm), (fluid, self.cistern_growth_mm)):
            # Blurred by σ voxels, a wall has a slope of 0.4/σ at most.
            inwards = _gradient(blur(space, 2.5)) * (2.5 / 0.4)
            growth = draws.bernoulli(self.growth_prob) * draws.uniform(*reach)
            error = error + inwards * (growth * patches if space is fluid else growth)
        images = healthy.moved(images, pull, warped * error)
        # Sharpening undoes the blur of the interpolation.
        sharpened = images + (images - blur(images, 0.8)) * warped.clamp(max=1) * draws.uniform(0, 0.9)
        return sharpened.clamp(min=0)


@dataclass(frozen=True)
class RandAtrophy(AnatomyTransform):
    """Wider sulci: in `prob` of the crops, voxels near fluid become more like it, by a share in `amount`.

    Example:
        >>> import torch
        >>> from uad_lightning.transforms.crops import Crops
        >>> images = torch.full((4, 1, 16, 16, 16), 0.57)
        >>> images[..., 4:12, 4:12, 9:13] = 0.2  # A ventricle in white matter.
        >>> change = RandAtrophy(prob=1)(images, Crops.of(images, (2, 2, 2), ["T1w"])) - images
        >>> (change[..., 8, 8, 8] < 0).all(), change[..., 8, 8, 0].any()
        (tensor(True), tensor(False))
    """

    strength: Weight = 1.0
    prob: Share = 0.3
    amount: Range = (0.0, 0.9)

    def __call__(self, images: Tensor, healthy: Crops) -> Tensor:
        draws = healthy.draws
        amount = self.strength * draws.bernoulli(self.prob) * draws.uniform(*self.amount)
        loss = amount * (MEDIAN - healthy.smooth_anatomy).clamp(min=0) * (healthy.anatomy / 0.4).clamp(0, 1.3)
        changes = [loss if contrast == "t2" else -loss for contrast in healthy.contrasts]
        return (images + torch.cat(changes, dim=1)).clamp(min=0)


@dataclass(frozen=True)
class RandTissueLevels(AnatomyTransform):
    """What sequences, field strengths and iron change in single tissues. It needs a T1 to tell them apart.

    Args:
        deep_grey: The range of the share by which the deep grey matter moves away from the white matter's level.
        cortex: The range of what is added to the grey matter of FLAIR and T2 channels. It varies over the brain.
        tracts: The range of what is added in patches of their deep white matter, such as the optic radiations.
        stem: The range of what is added in patches near the midline below the ventricles.
        lining: The range of what is added to the walls of the ventricles in FLAIR.
        nuclei: The range of the share of signal that the deep nuclei lose in FLAIR and T2.

    Example:
        >>> import torch
        >>> from uad_lightning.transforms.crops import Crops
        >>> grey = torch.full((2, 1, 16, 16, 16), 0.44)
        >>> changed = RandTissueLevels(deep_grey=(0.5, 0.5))(grey, Crops.of(grey, (2, 2, 2), ["T1w"]))
        >>> round(float(changed.min()), 2)
        0.4
    """

    strength: Weight = 1.0
    deep_grey: Range = (-0.3, 0.9)
    cortex: Range = (-0.07, 0.07)
    tracts: Range = (0.02, 0.16)
    stem: Range = (0.0, 0.2)
    lining: Range = (0.0, 0.4)
    nuclei: Range = (0.0, 0.35)

    def __call__(self, images: Tensor, healthy: Crops) -> Tensor:
        if "t1" not in healthy.contrasts:
            return images
        draws, channels = healthy.draws, list(images.split(1, 1))
        deep = ramp(healthy.ellipsoid(DEEP_GREY_CENTRE_MM, DEEP_GREY_RADII_MM), 1.5, 0.6)
        for index, contrast in enumerate(healthy.contrasts):
            if contrast == "t1":
                below = (WHITE - channels[index]).clamp(0, 0.08) * (1 - healthy.fluid)
                change = -deep * below * draws.uniform(*self.deep_grey)
            elif contrast in ("flair", "t2"):
                change = self._beside_t1(healthy, deep, channels[index], lined=contrast == "flair")
            else:
                continue
            channels[index] = channels[index] + self.strength * change * healthy.brain
        return torch.cat(channels, dim=1).clamp(min=0)

    def _beside_t1(self, crops: Crops, deep: Tensor, image: Tensor, lined: bool) -> Tensor:
        draws, tissue = crops.draws, 1 - crops.fluid
        grey = ramp(crops.anatomy, WHITE - 0.02, GREY + 0.02) * tissue
        regional = draws.field(draws.log_uniform(6, 25)) * draws.uniform(0, 0.06)
        patchy = (1 + draws.field(draws.log_uniform(4, 10))).clamp(0, 2) / 2
        change = grey * (draws.uniform(*self.cortex) + regional) - image * deep * patchy * draws.uniform(*self.nuclei)
        z, y, x = crops.position.split(1, 1)
        inner = ramp(blur(crops.anatomy_of(crops.controls.mean), 2), MEDIAN - 0.02, WHITE - 0.03)
        # They are brightest behind the ventricles and in the posterior fossa.
        inner = inner * (0.5 + 0.5 * ramp(y, -20, -40).maximum(ramp(z, -20, -35))) * (1 - grey) * tissue
        change = change + inner * ramp(draws.field(draws.log_uniform(5, 14)), -0.8, 1.2) * draws.uniform(*self.tracts)
        midline = ramp(x.abs(), 16, 4) * ramp(z, 5, -10) * ramp(y.abs(), 45, 30)
        change = change + midline * tissue * (1 - patchy) * draws.uniform(*self.stem)
        if lined:
            walls = ramp(blur(crops.fluid * crops.central.maximum(midline), 0.7), 0.05, 0.3) * ramp(crops.fluid, 1, 0.5)
            change = change + walls * patchy * draws.uniform(*self.lining)
        return change


@dataclass(frozen=True)
class RandCoilShading(AnatomyTransform):
    """Broad bright patches in a T1, as near the elements of a coil. A polynomial field cannot level them.

    Args:
        prob: The share of crops that get them.
        gain: The range of the share by which they are brighter.
        width_mm: The range of their σ.

    Example:
        >>> import torch
        >>> from uad_lightning.transforms.crops import Crops
        >>> images = torch.full((4, 2, 16, 16, 16), 0.5)
        >>> shaded = RandCoilShading(prob=1)(images, Crops.of(images, (4, 4, 4), ["T1w", "FLAIR"]))
        >>> (shaded > images).any(dim=(0, 2, 3, 4))
        tensor([ True, False])
    """

    prob: Share = 0.4
    gain: Range = (0.03, 0.25)
    width_mm: Range = (10.0, 30.0)

    def __call__(self, images: Tensor, healthy: Crops) -> Tensor:
        if not self.prob:
            return images
        draws = healthy.draws
        patches = ramp(draws.field(draws.log_uniform(*self.width_mm)), 0.2, 2)
        return images * (1 + healthy.is_t1 * patches * draws.bernoulli(self.prob) * draws.uniform(*self.gain))


@dataclass(frozen=True)
class RandVessels(AnatomyTransform):
    """Bright curves and patches outside the tissue, as inflow or a contrast agent gives.

    Args:
        prob: The share of crops that get vessels, and the share that get sinuses.
        vessel_level: The range of what is added in a vessel.
        sinus_level: The range of what is added in a sinus, or in dura and fat that were left on.

    Example:
        >>> import torch
        >>> from uad_lightning.transforms.crops import Crops
        >>> images = torch.full((4, 1, 16, 16, 16), 0.57)
        >>> images[..., 4:12, 4:12, 9:13] = 0.2  # A ventricle in white matter.
        >>> brighter = RandVessels(prob=1)(images, Crops.of(images, (2, 2, 2), ["T1w"])) > images
        >>> brighter[images < 0.4].any(), brighter[images > 0.4].any()
        (tensor(True), tensor(False))
    """

    prob: Share = 0.3
    vessel_level: Range = (0.1, 0.8)
    sinus_level: Range = (0.15, 1.0)

    def __call__(self, images: Tensor, healthy: Crops) -> Tensor:
        draws, controls, channels = healthy.draws, healthy.controls, images.shape[1]
        # Two random fields are both zero along curves.
        distance = draws.field(draws.log_uniform(4, 10), 2).square().sum(1, keepdim=True) / draws.uniform(0.005, 0.04)
        curves = torch.exp(-distance.clamp(max=20)) * ramp(healthy.anatomy, 0.43, 0.33)
        # Fissures are dark and vary between people, though less than ventricles do.
        fissures = ramp(healthy.anatomy_of(controls.mean), 0.42, 0.34)
        fissures = fissures * ((controls.deviation[:, :1] - 0.075).abs() < 0.035)
        start, limit = draws.uniform(0.3, 1.5), draws.uniform(0.38, 0.5)
        sinuses = ramp(draws.field(draws.log_uniform(4, 14)), start, start + 0.25)
        sinuses = sinuses * ramp(healthy.anatomy, limit, limit - 0.08)
        sinuses = sinuses * ramp(controls.interior, 0.97, 0.8).maximum(fissures)
        images = images + curves * draws.bernoulli(self.prob) * draws.uniform(*self.vessel_level, channels)
        return images + sinuses * draws.bernoulli(self.prob) * draws.uniform(*self.sinus_level, channels)


@dataclass(frozen=True)
class RandRim(AnatomyTransform):
    """What brain masks, coils and the skull do to the outer few millimetres.

    Args:
        prob: The share of crops whose rim is shaded in patches, and the share whose mask is tight.
        shading: The range of the logarithm of the factor in those patches.
        darkest: The range of the level below which a tight mask cuts voxels away.

    Example:
        >>> import torch
        >>> from uad_lightning.transforms.crops import Crops
        >>> images = torch.zeros(4, 1, 24, 24, 24)
        >>> images[..., 4:] = 0.5
        >>> changed = RandRim(prob=1)(images, Crops.of(images, (2, 2, 2))) != images
        >>> changed[..., 4].any(), changed[..., 12].any()
        (tensor(True), tensor(False))
    """

    prob: Share = 0.3
    shading: Range = (-0.5, 0.5)
    darkest: Range = (0.15, 0.35)

    def __call__(self, images: Tensor, healthy: Crops) -> Tensor:
        draws, interior = healthy.draws, healthy.controls.interior
        patches = ramp(draws.field(draws.log_uniform(6, 25)), 0, 1.2) * ramp(blur(interior, 1.5), 0.98, 0.6)
        images = images * (patches * draws.bernoulli(self.prob) * draws.uniform(*self.shading, images.shape[1])).exp()
        if (others := images.shape[1] - 1) > 0:
            # Other channels can have a mask or a field of view of their own.
            lost = ramp(draws.field(draws.log_uniform(10, 30)), -0.3, 0.5) * ramp(
                blur(interior, 3), 0.9, draws.uniform(0.6, 0.88)
            )
            lost = lost * draws.bernoulli(self.prob, others) * draws.uniform(0.5, 1.5).clamp(max=1)
            images = torch.cat([images[:, :1], images[:, 1:] * (1 - lost)], dim=1)
        stripped = (interior < draws.uniform(0.6, 0.98)) & (healthy.anatomy_of(images) < draws.uniform(*self.darkest))
        return images * (1 - stripped * draws.bernoulli(self.prob))


def _gradient(volumes: Tensor) -> Tensor:
    """`[n, 3, z, y, x]`, from `[n, 1, z, y, x]`. A single slice has none across it."""
    axes = (torch.gradient(volumes, dim=axis)[0] if volumes.shape[axis] > 1 else 0 * volumes for axis in (2, 3, 4))
    return torch.cat(list(axes), dim=1)
