"""A batch of crops of levelled brains, with what the controls look like at the same places."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from uad_lightning.core.channels import Contrast, channel_contrast
from uad_lightning.core.levels import MEDIAN
from uad_lightning.transforms.draws import Draws, blur, ramp

WHITE, GREY, FLUID = 0.57, 0.44, 0.2
"""The levels of the three tissues in a levelled T1."""
FLUID_LEVELS = {"t1": FLUID, "flair": 0.12, "t2": 1.0, "other": 0.0}
VENTRICLES_CENTRE_MM, VENTRICLES_RADII_MM = (10.0, 2.0, 0.0), (24.0, 52.0, 36.0)
"""An ellipsoid around the lateral ventricles, along z, y and x, from the centre of an adult's brain."""


class ControlMaps(NamedTuple):
    """The controls at some voxels, each `[n, channels or 1, z, y, x]`. `interior` falls from 1 towards the rim."""

    mean: Tensor
    deviation: Tensor
    brain: Tensor
    interior: Tensor


@dataclass(frozen=True, eq=False)
class Crops:
    """`images` are `[n, channels, z, y, x]`. `position` `[n, 3, z, y, x]` is in mm from the centre of the brain."""

    images: Tensor
    controls: ControlMaps
    position: Tensor
    spacing: Sequence[float]
    contrasts: Sequence[Contrast]

    @classmethod
    def of(
        cls, images: Tensor, spacing: Sequence[float], channels: Sequence[str] = (), maps: Tensor | None = None
    ) -> Self:
        """`channels` are the columns' names. `maps` are the fields of `controls`, then `position`, joined.

        Without them, each image stands in for the controls, and lies at the centre of the brain.
        """
        count = images.shape[1]
        if maps is None:
            brain, points = images.any(dim=1, keepdim=True).float(), Draws(images, spacing).points
            position = (points - points[..., -1:, -1:, -1:] / 2).expand(len(images), -1, -1, -1, -1)
            maps = torch.cat([images, torch.zeros_like(images), brain, blur(brain, 1.5), position], dim=1)
        *controls, position = maps.split([count, count, 1, 1, 3], dim=1)
        names = channels if len(channels) == count else [""] * count  # A picture's colours share one column.
        return cls(images, ControlMaps(*controls), position, spacing, list(map(channel_contrast, names)))

    def __getitem__(self, which: slice) -> Self:
        controls = ControlMaps(*(values[which] for values in self.controls))
        return replace(self, images=self.images[which], controls=controls, position=self.position[which])

    @cached_property
    def draws(self) -> Draws:
        return Draws(self.images, self.spacing)

    def anatomy_of(self, images: Tensor) -> Tensor:
        """The channel `[n, 1, z, y, x]` that tells tissues apart best, turned so that fluid is dark."""
        order = ("t1", "flair", "other", "t2")
        index = min(range(len(self.contrasts)), key=lambda channel: order.index(self.contrasts[channel]))
        image = images[:, index, None]
        return (2 * MEDIAN - image).clamp(min=0.05) * (image > 0) if self.contrasts[index] == "t2" else image

    @cached_property
    def anatomy(self) -> Tensor:
        return self.anatomy_of(self.images)

    @cached_property
    def smooth_anatomy(self) -> Tensor:
        return blur(self.anatomy, 0.8)

    @cached_property
    def brain(self) -> Tensor:
        """1 where both the controls and the scan have brain."""
        return self.controls.brain * (self.anatomy > 0)

    @cached_property
    def fluid(self) -> Tensor:
        """Each voxel's share of fluid."""
        return ramp(self.anatomy, GREY - 0.04, FLUID + 0.06)

    @cached_property
    def central(self) -> Tensor:
        """1 in and around the lateral ventricles, and 0 near the cortex."""
        return ramp(self.ellipsoid(VENTRICLES_CENTRE_MM, VENTRICLES_RADII_MM), 1.25, 0.9)

    @cached_property
    def ventricles(self) -> Tensor:
        """Fluid in the middle of the brain, away from the fissure between the hemispheres."""
        return self.fluid * self.central * ramp(self.position[:, 2:].abs(), 1, 4)

    @cached_property
    def is_t1(self) -> Tensor:
        """`[1, channels, 1, 1, 1]`: 1 for each T1, and 0 for the other channels."""
        one = self.images.new_ones(1, 1, 1, 1, 1)
        return torch.cat([one * (contrast == "t1") for contrast in self.contrasts], dim=1)

    def moved(self, images: Tensor, *displacements: Tensor | float) -> Tensor:
        """`images`, with each voxel's tissue taken from the sum of `displacements` `[n, 3, z, y, x]` away, in mm."""
        points = self.draws.points
        places = 2 * (sum(displacements, points) / points[..., -1:, -1:, -1:].clamp(min=1e-3)) - 1
        both = torch.cat([images, self.brain], dim=1)
        moved = functional.grid_sample(both, places.flip(1).movedim(1, -1), padding_mode="border", align_corners=True)
        # Fluid fills the space that the brain leaves.
        left, level = (1 - moved[:, -1:]) * self.brain, self.draws.uniform(0.5, 1.4)
        return moved[:, :-1] + left * torch.cat([level * FLUID_LEVELS[one] for one in self.contrasts], dim=1)

    def ellipsoid(self, centre_mm: Sequence[float], radii_mm: Sequence[float]) -> Tensor:
        """Each voxel's squared distance `[n, 1, z, y, x]` from that centre, in those radii: 1 on the surface."""
        axes = zip(self.position.split(1, 1), centre_mm, radii_mm, strict=True)
        return torch.stack([((axis - centre) / radius).square() for axis, centre, radius in axes]).sum(0)

    def by_contrast(self, ranges: dict[Contrast, tuple[float, float]]) -> Tensor:
        """A number `[n, channels, 1, 1, 1]` for each channel, from the range for its contrast."""
        return torch.cat([self.draws.uniform(*ranges[contrast]) for contrast in self.contrasts], dim=1)
