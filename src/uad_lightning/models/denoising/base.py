"""MONAI's diffusion U-Net on the part of each slice that holds brain."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.records import Cohort
from uad_lightning.models.cooldown import ScheduledModel
from uad_lightning.models.slices import SliceModel

Width = Annotated[int, Field(ge=8, le=1024, multiple_of=8)]


class SliceUNet(SliceModel, ScheduledModel):
    """A U-Net from slices and a time step to slices. It sees only the box around the training controls' brains.

    Args:
        widths: The channels at each level. Each level halves the sides of the one before.
        blocks: The residual blocks at each level.
        attention_levels: The levels, counted from 1, that have self-attention. The coarsest always has some.
        fold: Squares of this many voxels a side become channels first. 2 leaves a quarter of the work.
    """

    box: Tensor
    """`[3, 2]`: where that box starts and stops."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        widths: Annotated[tuple[Width, ...], Field(min_length=1, max_length=7)] = (16, 32, 64),
        blocks: Annotated[int, Field(ge=1, le=8)] = 1,
        attention_levels: tuple[Annotated[int, Field(ge=1, le=7)], ...] = (),
        fold: Annotated[int, Field(ge=1, le=8)] = 2,
        **kwargs: Any,
    ) -> None:
        from monai.networks.nets import DiffusionModelUNet

        super().__init__(input_shape, **kwargs)
        if max(attention_levels, default=0) > len(widths):
            raise UserError(f"attention_levels is {list(attention_levels)}, but widths gives {len(widths)} levels.")
        self.fold, self.reduction, channels = fold, fold * 2 ** (len(widths) - 1), input_shape[0] * fold**2
        self.network = DiffusionModelUNet(
            2,
            channels,
            channels,
            num_res_blocks=blocks,
            channels=widths,
            attention_levels=[level + 1 in attention_levels for level in range(len(widths))],
            norm_num_groups=8,
            num_head_channels=widths,
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.register_buffer("box", torch.tensor([[0, 2**31]] * 3))

    def start_from(self, cohort: Cohort) -> None:
        self.box[:] = torch.tensor([[span.start, span.stop] for span in Region.of(cohort.coverage > 0).box])

    def prepare_cohort(self, cohort: Cohort) -> Cohort:
        box = self._spans()
        return replace(cohort, images=cohort.images[:, :, *box], coverage=cohort.coverage[box])

    def predict(self, slices: Tensor, steps: Tensor | int = 0) -> Tensor:
        """The U-Net's float32 output for `[n, channels, y, x]`, at one time step for all or one for each."""
        times = steps if isinstance(steps, Tensor) else torch.full((len(slices),), steps, device=slices.device)

        def network(padded: Tensor) -> Tensor:
            folded = functional.pixel_unshuffle(padded, self.fold)
            return functional.pixel_shuffle(self.network(folded, times), self.fold)

        return self.run_padded(network, slices)[..., : slices.shape[2], : slices.shape[3]].float()

    def in_box(
        self, compute: Callable[[Tensor], Tensor], image: np.ndarray, region: Region, outside: ArrayLike
    ) -> Tensor:
        """`[voxels, d]` from `compute`, which turns the box's slices into `[n, d, y, x]`. Other voxels get `outside`.

        The whole box is computed, so that a voxel's value does not depend on the region that was asked for.
        """
        box = self._spans()
        shape = image[0][box].shape
        values = self.at_voxels(compute, image[:, *box], Region.of(np.ones(shape, bool)))
        volume = values.new_tensor(np.broadcast_to(outside, (*image.shape[1:], values.shape[1])))
        volume[box] = values.unflatten(0, shape)
        return volume[region.box][torch.tensor(region.mask, device=self.device)]

    def brain_of(self, slices: Tensor) -> Tensor:
        """`[n, 1, y, x]`: where the slices are not background. A picture, whose box is one slice, has none."""
        return slices.any(dim=1, keepdim=True) | (self.box[0, 1] == 1)

    def _spans(self) -> tuple[slice, ...]:
        return tuple(slice(*span) for span in self.box.tolist())


def coarse_noise(slices: Tensor, cell: float) -> Tensor:
    """Standard normal noise, drawn at points `cell` voxels apart and interpolated to the shape of `slices`.

    The points lie at a random offset, or a network would learn where they are.
    """
    rows, columns = slices.shape[2:]
    points = torch.randn(*slices.shape[:2], int(rows / cell) + 3, int(columns / cell) + 3, device=slices.device)
    noise = functional.interpolate(points, scale_factor=cell, mode="bilinear")
    y, x = (int(cell * (0.5 + offset)) for offset in torch.rand(2).tolist())
    return noise[..., y : y + rows, x : x + columns]
