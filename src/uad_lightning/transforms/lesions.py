"""Synthetic lesions of no particular disease, for any modality.

They share no code with `uad simulate lesions`, which tests the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from uad_lightning.core.levels import MEDIAN
from uad_lightning.core.settings import Component, Share
from uad_lightning.transforms.crops import Crops
from uad_lightning.transforms.draws import Draws, Range, blur, ramp, soft_step

Direction = Literal["any", "darker", "brighter"]

FLUID_LIMIT = 0.33
VISIBLE = 0.05
"""A change of this size is wholly a lesion. A smaller one is labelled in proportion, and none is not labelled."""


@dataclass(frozen=True)
class Mass:
    """The place and size of one rounded lesion in each crop, which is drawn before the crop is deformed.

    Attributes:
        distance: `[n, 1, z, y, x]`: from its centre, in mm along axes that are stretched at random.
        side: `[n, 1, 1, 1, 1]`, as are the next three: -1 in the left hemisphere and 1 in the right.
        swelling: The share of its radius by which it pushes the tissue at its edge. Negative is shrinking.
        pull: `[n, 3, z, y, x]`: from each voxel to where its tissue came from, in mm.
    """

    distance: Tensor
    side: Tensor
    radius: Tensor
    present: Tensor
    swelling: Tensor
    pull: Tensor

    @classmethod
    def draw(cls, crops: Crops, radius: Tensor, present: Tensor, swelling: Tensor) -> Self:
        """Its centre is a random voxel of the brain."""
        brain, position = (one[..., ::3, ::3, ::3].flatten(2) for one in (crops.controls.brain, crops.position))
        chosen = (brain + torch.rand_like(brain)).argmax(2, keepdim=True).expand(-1, 3, -1)
        centre = position.gather(2, chosen)[..., None, None] + crops.draws.uniform(-3, 3, 3)
        offsets = crops.position - centre
        distance = (offsets + crops.draws.distort(offsets, 0.22)).square().sum(1, keepdim=True).sqrt()
        pull = -offsets * present * swelling * (radius / distance.clamp(min=1e-3)).clamp(max=1) ** 3
        return cls(distance, centre[:, 2:].sign(), radius, present, present * swelling, pull)


@dataclass(frozen=True)
class RandLesions(Component):
    """A mass and scattered foci. They are darker or brighter with equal odds, and lie anywhere.

    Args:
        directions: The changes that are lesions: one value, or one for each channel. Others are made too, as normal.
        mass_prob: The share of crops with a mass. A third of those swell, and push the tissue around them aside.
        radius_mm: The range of its radius.
        foci_prob: The share of crops with foci.
        focus_mm: The range of their σ.

    Example:
        >>> import torch
        >>> slices = torch.full((8, 1, 32, 32), 0.5)
        >>> changed, labels = RandLesions()(slices, spacing=(2, 2, 2), channels=["T1w"])
        >>> labels.shape, labels[(changed - slices).abs() > 0.1].mean() > 0.8
        (torch.Size([8, 1, 32, 32]), tensor(True))
    """

    directions: tuple[Direction, ...] = ("any",)
    mass_prob: Share = 0.85
    radius_mm: Range = (5.0, 44.0)
    foci_prob: Share = 0.8
    focus_mm: Range = (2.4, 8.0)

    def __call__(
        self, images: Tensor, spacing: Sequence[float] = (1.0, 1.0, 1.0), channels: Sequence[str] = ()
    ) -> tuple[Tensor, Tensor]:
        """Slices or volumes `[n, channels, *sides]` with lesions, and their labels `[n, 1, *sides]` in [0, 1].

        The brain's median must be 0.5, and the background 0. `spacing` is the voxel size along z, y and x, in mm.
        The names of the `channels` say in which of them fluid is bright, as in a T2.
        """
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            crops = Crops.of((images if images.ndim == 5 else images[:, :, None]).float(), spacing, channels)
            mass = self.place(crops)
            changed, labels = self.paint(replace(crops, images=crops.moved(crops.images, mass.pull)), mass)
            return (changed * crops.controls.brain).view_as(images), labels.view(len(images), 1, *images.shape[2:])

    def place(self, crops: Crops) -> Mass:
        draws = crops.draws
        swelling = draws.bernoulli(0.3) * draws.uniform(0, 0.65)
        return Mass.draw(crops, draws.log_uniform(*self.radius_mm), draws.bernoulli(self.mass_prob), swelling)

    def paint(self, crops: Crops, mass: Mass) -> tuple[Tensor, Tensor]:
        """The images of `crops`, which `mass` has already deformed, with lesions; and labels `[n, 1, …]` in [0, 1]."""
        draws, images, brain, smooth = crops.draws, crops.images, crops.brain, blur(crops.images, 0.8)
        # Real lesions tend to keep to one tissue, so outlines lean towards darker or brighter voxels.
        tissue = ((crops.smooth_anatomy - MEDIAN) / 0.12).clamp(-2, 2)
        lobes = draws.field(mass.radius * draws.uniform(0.2, 0.6)) * draws.uniform(0.05, 0.35)
        reach = mass.radius * (1 + lobes + tissue * draws.normal(0.15))
        reach = reach + draws.field(draws.log_uniform(2.4, 5)) * draws.uniform(0, 2)
        focus = draws.log_uniform(*self.focus_mm)
        crowding = draws.field(draws.log_uniform(12, 28)) * draws.uniform(0, 0.7) - draws.uniform(1.4, 3.1)
        foci = 1.2 * focus * (draws.field(focus) + crowding + tissue * draws.normal(0.4))

        labels, fluid = torch.zeros_like(brain), soft_step((FLUID_LIMIT - crops.smooth_anatomy) / 0.03)
        swollen = ramp(mass.swelling, 0.15, 0.4) * (mass.radius > 8) * ("any" in self.directions)
        for depth, size, present, least in (
            (reach - mass.distance, mass.radius, mass.present, swollen),
            (foci, focus, draws.bernoulli(self.foci_prob), torch.zeros_like(swollen)),
        ):
            # Most lesions leave fluid as it is, so that a ventricle beside one stays normal.
            allowed = brain * present * (1 - draws.bernoulli(0.7) * fluid)
            change = _change(images, smooth, depth, size, draws)
            edge = draws.log_uniform(0.5, 2) * (1 + draws.bernoulli(0.3) * 0.075 * size)
            images = images + allowed * soft_step(depth / edge) * change
            inside = soft_step(1.5 * depth)
            seen = blur(_counted(change, self.directions) * inside * allowed, 1)
            seen = seen / blur(inside * brain, 1).clamp(min=0.05)
            labels = labels.maximum(inside * allowed * (seen / VISIBLE).clamp(max=1).maximum(least))
        return images, labels


def _change(images: Tensor, smooth: Tensor, depth: Tensor, size: Tensor, draws: Draws) -> Tensor:
    """What a lesion would add at each voxel. Most replace the tissue by a level of their own, and some scale it."""
    channels = images.shape[1]
    texture = draws.field(draws.log_uniform(2.4, 12))
    base = MEDIAN + draws.normal(0.2, channels) * draws.log_uniform(0.6, 1.5)
    core = (
        draws.bernoulli(0.4) * draws.normal(0.15, channels) * soft_step(0.75 * (depth - size * draws.uniform(0.2, 0.6)))
    )
    foreign = draws.bernoulli(0.25) * draws.uniform() * (smooth.roll(1, 0).flip(3) - MEDIAN)
    level = (base + core + foreign + texture * draws.log_uniform(0.005, 0.08, channels)).abs()
    # The scan's own grain stays, or its absence would give a lesion away.
    grain, kept = (images - smooth).clamp(-0.01, 0.01), draws.uniform().square()
    replaced = level + kept * (images - MEDIAN) + (1 - kept) * grain - images
    # Many lesions only darken what is brighter than they are, or only brighten what is darker.
    sign = torch.where(base < MEDIAN + 0.03, -1, 1) * (1 - 2 * draws.bernoulli(0.1, channels))
    replaced = torch.where(draws.bernoulli(0.6) > 0, sign * (sign * replaced).clamp(min=0), replaced)
    scaled = images * (draws.normal(0.35, channels) * (1 + 0.2 * texture)).clamp(min=-0.95)
    return torch.where(draws.bernoulli(0.25) > 0, scaled, replaced) * (1 - draws.bernoulli(0.5) * draws.uniform(0, 0.6))


def _counted(change: Tensor, directions: tuple[Direction, ...]) -> Tensor:
    """The largest change `[n, 1, …]` that any channel shows in its direction."""
    directions = directions * change.shape[1] if len(directions) == 1 else directions
    sizes = [
        values.abs() if direction == "any" else (values if direction == "brighter" else -values).clamp(min=0)
        for values, direction in zip(change.split(1, 1), directions, strict=True)
    ]
    return torch.stack(sizes).amax(0)
