"""What the training controls look like, and bringing a scan to their grid, level and bias field."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.core.channels import channel_contrast
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid, Region
from uad_lightning.core.records import Cohort
from uad_lightning.io.progress import track
from uad_lightning.transforms.crops import ControlMaps
from uad_lightning.transforms.draws import blur
from uad_lightning.transforms.levelling import Levels

MAX_VOXELS = 2**24
LEVELS = tuple(field.name for field in fields(Levels) if field.name != "shape")
"""The fields of its `Levels` that a template keeps as buffers."""


class Template(nn.Module):
    """Works on the box around the controls' brains, in voxels of at least `voxel_mm`. `fit` sizes its buffers."""

    box: Tensor
    """`[3, 2]`: the start and stop of the box in the scans' grid."""
    spacing: Tensor
    maps: Tensor
    """The fields of a `ControlMaps`, joined: `[2·channels + 2, z, y, x]`."""
    anchors: Tensor

    def __init__(self, channels: int, voxel_mm: float) -> None:
        super().__init__()
        self.channels, self.voxel_mm = channels, voxel_mm
        for name in ("box", "spacing", "maps", *LEVELS):
            self.register_buffer(name, torch.empty(0))

    def fit(self, cohort: Cohort, bias_degrees: Sequence[int], standard_contrast: bool = True) -> None:
        """Learn to level scans as the controls, and describe the levelled controls."""
        region = Region.of(cohort.coverage > 0)
        extent = np.array(region.mask.shape) * cohort.grid.voxel_size
        shape = np.minimum(np.ceil(extent / self.voxel_mm - 0.01), region.mask.shape).astype(int).tolist()
        if np.prod(shape) > MAX_VOXELS:
            raise UserError(f"The brain would take over {MAX_VOXELS:,} voxels. Raise model.voxel_mm.")
        self.box = torch.tensor([[span.start, span.stop] for span in region.box])
        self.spacing = torch.from_numpy(extent / shape)
        self.maps = torch.zeros(2 * self.channels + 2, *shape)
        coverage = self._shrink(cohort.coverage[None] / cohort.coverage.max())
        self.maps[-2:] = torch.cat([coverage > 0, blur(coverage[None], 1.5)[0]])
        contrasts = list(map(channel_contrast, cohort.channels))
        levels = Levels.fit(map(self._shrink, cohort.images), coverage[0], contrasts, bias_degrees, standard_contrast)
        for name in LEVELS:
            setattr(self, name, getattr(levels, name))

        mean, square = torch.zeros(2, self.channels, *shape, dtype=torch.float64)
        for image in cohort.images:
            prepared = self.prepare(image)
            mean += prepared / len(cohort)
            square += prepared.double() ** 2 / len(cohort)
        self.maps[:-2] = torch.cat([mean, (square - mean**2).clamp(min=0).sqrt()])

    def prepare(self, image: np.ndarray) -> Tensor:
        """A scan `[channels, z, y, x]` on the working grid, divided by its smooth ratio to the controls."""
        shrunk = self._shrink(image)
        levels = Levels(torch.tensor(shrunk.shape[1:]), **{name: getattr(self, name) for name in LEVELS})
        pairs = zip(levels.corrections(shrunk), shrunk, strict=True)
        return torch.stack([correction.apply(channel) for correction, channel in pairs]) * self.maps[-2]

    def prepare_all(self, cohort: Cohort) -> Cohort:
        """The prepared scans, in memory at half precision."""
        images = np.empty((len(cohort), self.channels, *self.maps.shape[1:]), np.float16)
        for index in track(range(len(cohort)), "Levelling scans", len(cohort)):
            images[index] = self.prepare(cohort.images[index]).clamp(max=1e3).cpu().numpy()
        coverage = self._shrink(cohort.coverage[None])[0].cpu().numpy()
        return Cohort(images, coverage, Grid(coverage.shape, np.diag([*self.spacing.tolist(), 1])))

    def controls(self, indices: Tensor | None = None) -> ControlMaps:
        """At the `indices` `[n, 3, z, y, x]` of the working grid, or on all of it."""
        maps = self.maps[None]
        if indices is not None:
            maps = self.maps[:, indices[:, 0], indices[:, 1], indices[:, 2]].transpose(0, 1)
        return ControlMaps(*maps.split([self.channels, self.channels, 1, 1], dim=1))

    def restore(self, values: Tensor, shape: tuple[int, ...], region: Region, outside: float) -> Tensor:
        """`values` `[features, z, y, x]` of the working grid, as `[voxels, features]` for a `region` of the scans'.

        `shape` is that of the scans. Voxels where no control has brain get `outside`.
        """
        box, brain = self._slices(), self.maps[-2:-1]
        size = [span.stop - span.start for span in box]
        if size != list(brain.shape[1:]):
            grown = functional.interpolate(torch.cat([values * brain, brain])[None], size, mode="trilinear")[0]
            values, brain = grown[:-1].div_(grown[-1:].clamp(min=1e-6)), grown[-1:] > 1e-3
        numbers = torch.full(shape, -1, dtype=torch.int32, device=values.device)
        numbers[box] = torch.arange(brain.numel(), dtype=torch.int32, device=values.device).view(size)
        numbers[box].masked_fill_(brain[0] == 0, -1)
        rows = numbers[region.box][torch.from_numpy(region.mask.copy()).to(values.device)]
        return values.flatten(1).T[rows].masked_fill_(rows[:, None] < 0, outside)

    def _slices(self) -> tuple[slice, ...]:
        return tuple(slice(*span) for span in self.box.tolist())

    def _shrink(self, image: np.ndarray) -> Tensor:
        boxed = torch.from_numpy(np.array(image[:, *self._slices()], np.float32)).to(self.maps.device)
        same = boxed.shape[1:] == self.maps.shape[1:]
        return boxed if same else functional.adaptive_avg_pool3d(boxed, tuple(self.maps.shape[1:]))  # type: ignore[arg-type]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for name in ("standardised", "lesion_signs"):  # A checkpoint of format 1 has neither.
            state_dict.setdefault(prefix + name, torch.empty(0))
        for name, buffer in list(self.named_buffers()):
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name], device=buffer.device))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
