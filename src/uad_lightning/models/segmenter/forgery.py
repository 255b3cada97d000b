"""Made-up lesions for healthy crops `[n, channels, z, y, x]`, whose brain median is `MEDIAN`.

They are darker or brighter with equal odds, lie anywhere, and run from a voxel to 9 cm across. They share no code with
`uad simulate lesions`, which tests the result.
"""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from uad_lightning.models.segmenter.chance import Chance, blur, ramp
from uad_lightning.models.segmenter.template import MEDIAN

Direction = Literal["any", "darker", "brighter"]

RADIUS_MM, FOCUS_MM = (5.0, 44.0), (2.4, 8.0)
FLUID = 0.33
"""Darker voxels of the first channel are taken for fluid."""
VISIBLE = 0.05
"""A change of this size is wholly a lesion. A smaller one is labelled in proportion, and none is not labelled."""


@dataclass(frozen=True)
class Mass:
    """One rounded lesion in most crops. A third of them swell, and push the tissue around them aside."""

    radius: Tensor
    distance: Tensor
    present: Tensor
    swelling: Tensor
    pull: Tensor
    """`[n, 3, z, y, x]`: from each voxel to where its tissue came from, in mm."""

    @classmethod
    def draw(cls, chance: Chance) -> Self:
        offsets = chance.points - chance.uniform(0.05, 0.95, 3) * chance.points[..., -1:, -1:, -1:]
        distance = (offsets + chance.distort(offsets, 0.25)).square().sum(1, keepdim=True).sqrt()
        radius, present = chance.log_uniform(*RADIUS_MM), chance.coin(0.85)
        swelling = present * chance.coin(0.3) * chance.uniform(0, 0.65)
        pull = -offsets * swelling * (radius / distance.clamp(min=1e-3)).clamp(max=1) ** 3
        return cls(radius, distance, present, swelling, pull)


def forge(
    crops: Tensor, brain: Tensor, mass: Mass, directions: tuple[Direction, ...], chance: Chance
) -> tuple[Tensor, Tensor]:
    """`crops`, which `mass` has already deformed, with it and with scattered foci; and labels `[n, 1, …]` in [0, 1].

    Changes against a channel's direction are made all the same, and labelled as normal.
    """
    smooth = blur(crops, 0.8)
    # Real lesions tend to keep to one tissue, so outlines lean towards darker or brighter voxels.
    tissue = ((smooth[:, :1] - MEDIAN) / 0.12).clamp(-2, 2)
    lobes = chance.field(mass.radius * chance.uniform(0.2, 0.6)) * chance.uniform(0.05, 0.35)
    reach = mass.radius * (1 + lobes + tissue * chance.normal(0.15))
    reach = reach + chance.field(chance.log_uniform(2.4, 5)) * chance.uniform(0, 2)
    focus = chance.log_uniform(*FOCUS_MM)
    crowding = chance.field(chance.log_uniform(12, 28)) * chance.uniform(0, 0.7) - chance.uniform(1.4, 3.1)
    foci = 1.2 * focus * (chance.field(focus) + crowding + tissue * chance.normal(0.4))

    labels = torch.zeros_like(brain)
    swollen = ramp(mass.swelling, 0.15, 0.4) * (mass.radius > 8) * ("any" in directions)
    for depth, size, present, least in (
        (reach - mass.distance, mass.radius, mass.present, swollen),
        (foci, focus, chance.coin(0.8), torch.zeros_like(swollen)),
    ):
        # Most lesions leave fluid as it is, so that a ventricle beside one stays normal.
        allowed = brain * present * (1 - chance.coin(0.7) * torch.sigmoid((FLUID - smooth[:, :1]) / 0.03))
        change = _change(crops, smooth, depth, size, chance)
        edge = chance.log_uniform(0.5, 2) * (1 + chance.coin(0.3) * 0.075 * size)
        crops = crops + allowed * _step(depth / edge) * change
        inside = _step(1.5 * depth)
        seen = blur(_counted(change, directions) * inside * allowed, 1) / blur(inside * brain, 1).clamp(min=0.05)
        labels = labels.maximum(inside * allowed * (seen / VISIBLE).clamp(max=1).maximum(least))
    return crops, labels


def _change(crops: Tensor, smooth: Tensor, depth: Tensor, size: Tensor, chance: Chance) -> Tensor:
    """What a lesion would add at each voxel. Most replace the tissue by a level of their own, and some scale it."""
    channels = crops.shape[1]
    texture = chance.field(chance.log_uniform(2.4, 12))
    base = MEDIAN + chance.normal(0.2, channels) * chance.log_uniform(0.6, 1.5)
    core = chance.coin(0.4) * chance.normal(0.15, channels) * _step(0.75 * (depth - size * chance.uniform(0.2, 0.6)))
    foreign = chance.coin(0.25) * chance.uniform() * (smooth.roll(1, 0).flip(3) - MEDIAN)
    level = (base + core + foreign + texture * chance.log_uniform(0.005, 0.08, channels)).abs()
    # The scan's own grain stays, or its absence would give a lesion away.
    grain, kept = (crops - smooth).clamp(-0.01, 0.01), chance.uniform().square()
    replaced = level + kept * (crops - MEDIAN) + (1 - kept) * grain - crops
    # Many lesions only darken what is brighter than they are, or only brighten what is darker.
    sign = torch.where(base < MEDIAN + 0.03, -1, 1) * (1 - 2 * chance.coin(0.1, channels))
    replaced = torch.where(chance.coin(0.6) > 0, sign * (sign * replaced).clamp(min=0), replaced)
    scaled = crops * (chance.normal(0.35, channels) * (1 + 0.2 * texture)).clamp(min=-0.95)
    return torch.where(chance.coin(0.25) > 0, scaled, replaced) * (1 - chance.coin(0.5) * chance.uniform(0, 0.6))


def _counted(change: Tensor, directions: tuple[Direction, ...]) -> Tensor:
    """The largest change `[n, 1, …]` that any channel shows in its direction."""
    sizes = [
        values.abs() if direction == "any" else (values if direction == "brighter" else -values).clamp(min=0)
        for values, direction in zip(change.split(1, 1), directions, strict=True)
    ]
    return torch.stack(sizes).amax(0)


def _step(values: Tensor) -> Tensor:
    """A sigmoid that never comes down to subnormal numbers."""
    return torch.sigmoid(values.clamp(-20, 20))
