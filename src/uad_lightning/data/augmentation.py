"""`data.transforms`: our scanner and anatomy transforms, MONAI's, or any function of a sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from uad_lightning.core.errors import UserError
from uad_lightning.core.foreign import AnyClass, Foreign
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, covered_mean
from uad_lightning.transforms.anatomy import AnatomyTransform
from uad_lightning.transforms.base import Transform
from uad_lightning.transforms.crops import Crops
from uad_lightning.transforms.draws import blur

Transforms = Annotated[
    Sequence[Callable[..., Any] | Foreign],
    AnyClass(Callable, Transform, many=True, training_only=True),
]


class Augmentation:
    """Applies transforms in their order. Ours take the whole batch at once, and the others one sample at a time."""

    def __init__(self, transforms: Transforms) -> None:
        self._transforms = [one.build() if isinstance(one, Foreign) else one for one in transforms]
        self.needs_maps = any(isinstance(one, AnatomyTransform) for one in self._transforms)

    def __call__(
        self,
        samples: Tensor,
        grid: Grid,
        rng: np.random.Generator,
        channels: Sequence[str] = (),
        maps: Tensor | None = None,
    ) -> Tensor:
        """`samples` `[n, channels, *sides]` are from scans on `grid`, and `maps` are the `control_maps` there.

        All draws follow from `rng`.
        """
        from monai.transforms import Randomizable  # Only training should wait for MONAI.

        spacing, maps = grid.voxel_size.tolist(), None if maps is None else _as_volumes(maps, samples.shape[1])
        with torch.random.fork_rng([]):
            for index, transform in enumerate(self._transforms):
                torch.default_generator.manual_seed(seed := int(rng.integers(2**32)))
                if isinstance(transform, Randomizable):
                    transform.set_random_state(seed)
                name = f"data.transforms[{index}], a {type(transform).__name__},"
                try:
                    changed = _apply(transform, samples, spacing, channels, maps)
                except Exception as error:
                    raise UserError(
                        f"{name} fails on samples of the shape {tuple(samples.shape[1:])} "
                        f"({type(error).__name__}: {error}). Check its arguments."
                    ) from error
                if changed.shape != samples.shape:
                    raise UserError(
                        f"{name} turns a sample of the shape {tuple(samples.shape[1:])} into {tuple(changed.shape[1:])}"
                        ". Scans are scored without it, so it must keep the shape. Leave it out."
                    )
                samples = changed
        return samples


def control_maps(cohort: Cohort) -> Cohort:
    """A cohort whose every scan holds the `maps` of `Crops.of`. The draws that cut a batch cut its maps from this."""
    (total, squares), coverage = np.zeros((2, *cohort.images.shape[1:])), np.zeros(cohort.grid.shape)
    for index in np.setdiff1d(np.arange(len(cohort)), cohort.patients):
        image = cohort.images[index].astype(np.float64)
        total, squares, coverage = total + image, squares + image**2, coverage + image.any(axis=0)
    mean = covered_mean(total, coverage)
    deviation = np.sqrt((covered_mean(squares, coverage) - mean**2).clip(min=0))
    interior = blur(torch.from_numpy(coverage / coverage.max()).float()[None, None], 1.5)[0].numpy()
    indices = np.indices(coverage.shape)
    centre = indices.reshape(3, -1)[:, cohort.common_voxels].mean(axis=1)
    position = ((indices.T - centre) * cohort.grid.voxel_size).T
    maps = np.concatenate([mean, deviation, coverage[None] > 0, interior, position], dtype=np.float32)
    return replace(cohort, images=np.broadcast_to(maps, (len(cohort), *maps.shape)))


def _as_volumes(maps: Tensor, channels: int) -> Tensor:
    """Without any channels that the data module added, and with x rising along the rows even of a mirrored sample."""
    maps = maps if maps.ndim == 5 else maps[:, :, None]
    others, x = maps[:, : 2 * channels + 4], maps[:, 2 * channels + 4, None]
    return torch.cat([others, torch.where(x.diff().sign().sum((2, 3, 4), keepdim=True) < 0, -x, x)], dim=1)


def _apply(
    transform: Callable[..., Any],
    samples: Tensor,
    spacing: Sequence[float],
    channels: Sequence[str],
    maps: Tensor | None,
) -> Tensor:
    from monai.transforms import MapTransform
    from monai.utils import convert_to_tensor

    if isinstance(transform, Transform):
        volumes = samples if samples.ndim == 5 else samples[:, :, None]
        context = Crops.of(volumes, spacing, channels, maps) if isinstance(transform, AnatomyTransform) else spacing
        # It gives magnitudes, and would fill the background.
        signs = torch.where(volumes < 0, -1, volumes.any(dim=1, keepdim=True))
        return (transform(volumes, context) * signs).view_as(samples)
    if isinstance(transform, MapTransform):
        changed = [transform({transform.keys[0]: sample})[transform.keys[0]] for sample in samples]
    else:
        changed = list(map(transform, samples))
    return torch.stack([convert_to_tensor(sample, samples.dtype, track_meta=False) for sample in changed])
