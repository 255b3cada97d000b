"""Bringing one new scan to a run's controls, and its results back."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uad_lightning.core.channels import anchor_channel
from uad_lightning.core.errors import UserError, suggest
from uad_lightning.core.geometry import Grid, Volume
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.progress import log
from uad_lightning.registration.inputs import Companion, RawScan
from uad_lightning.registration.outputs import write_images
from uad_lightning.registration.recipe import Recipe
from uad_lightning.registration.sampling import Image
from uad_lightning.registration.steps import Target, carry, prepare
from uad_lightning.registration.transforms import Transforms


@dataclass(frozen=True, eq=False)
class Registration:
    """One registered scan.

    Attributes:
        record: its images on `target_grid`, with its own brain mask. Intensities go on a few voxels beyond that.
        native: its images as acquired, on `native_grid`, which is the first channel's.
        quality: its similarity to the target, from 0 to 1.
        poor: whether someone should look at the alignment before trusting it.
        acquired: the voxels of `target_grid` that lie in the field of view of every channel.
    """

    record: ScanRecord
    native: ScanRecord
    quality: float
    poor: bool
    acquired: np.ndarray
    transforms: Transforms
    target_grid: Grid
    native_grid: Grid

    def to_native(self, volume: np.ndarray, fill: float, labels: bool = False) -> np.ndarray:
        """`volume` `[z, y, x]` on the native grid, with `fill` beyond the target's.

        Values are interpolated linearly, as float32. `labels` take the nearest voxel's, and keep their type.
        """
        if volume.shape != self.target_grid.shape:
            raise ValueError(f"An array of {volume.shape} does not lie on the target's {self.target_grid.shape}.")
        image = Image(volume if labels else np.asarray(volume, np.float32), self.target_grid)
        route = self.transforms.to_target(next(iter(self.record.channels)))
        return image.sample(self.native_grid, route, order=0 if labels else 1, fill=fill)


def register_scan(
    record: ScanRecord,
    target: Volume,
    target_mask: np.ndarray,
    recipe: Recipe,
    folder: Path,
    target_channel: str | None = None,
) -> Registration:
    """Take a raw scan through `recipe` to `target`, a brain-only image of `target_channel`.

    Writes `registered/`, `native/` and `transforms/scan-<name>/` in `folder`, which several scans may share.
    """
    recipe.require_packages()
    anchor = anchor_channel(record.channels) if target_channel is None else target_channel
    if anchor not in record.channels:
        raise UserError(f"{record.name} has no channel {anchor!r} to register. {suggest(anchor, record.channels)}")
    try:
        scan = RawScan.read(record, recipe.time_window)
        prepared = prepare(
            scan, anchor, Target(Image(target.data, target.grid), target_mask > 0, own_contrast=True), recipe
        )
    except UserError as error:
        raise UserError(f"{record.name}: {error}") from error
    transforms, quality, folder = prepared.transforms, prepared.quality, folder.absolute()
    if quality.poor:
        log.warning("%s is poorly registered (%s). Check its alignment before trusting its map.", record.name, quality)

    first, image = next(iter(scan.channels.items()))
    parts = {name: Companion(name, channel) for name, channel in scan.channels.items()}
    native = {
        column: part.image.data
        if part.channel == first
        else carry(part.image, image.grid, transforms.between(first, part.channel))
        for column, part in {**parts, **scan.companions, "brain_mask": prepared.brain}.items()
    }
    registration = Registration(
        write_images(folder / "registered", record, prepared.images, target.grid),
        write_images(folder / "native", record, native, image.grid, scan.file_grid),
        quality.similarity,
        quality.poor,
        field_of_view(scan, transforms, target.grid),
        transforms,
        target.grid,
        image.grid,
    )
    transforms.save(folder / "transforms" / f"scan-{record.file_stem}")
    return registration


def field_of_view(scan: RawScan, transforms: Transforms, grid: Grid) -> np.ndarray:
    """The voxels of the target's `grid` that every channel covers."""
    return np.all([one.covers(grid, transforms.from_target(name)) for name, one in scan.channels.items()], 0)
