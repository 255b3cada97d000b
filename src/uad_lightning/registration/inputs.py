"""Reading one raw scan: its channels, each on a grid of its own, and the images that go with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from uad_lightning.cohort.intensity import no_signal
from uad_lightning.cohort.table import PATH_COLUMNS
from uad_lightning.core.channels import channel_kind
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.frames import Window
from uad_lightning.io.images import read_finite
from uad_lightning.io.masks import LABEL_TOLERANCE, read_brain_mask
from uad_lightning.registration.brain import extract_brain, stripped_brain
from uad_lightning.registration.motion import read_realigned
from uad_lightning.registration.pet import extract_pet_brain, stripped_pet
from uad_lightning.registration.sampling import Image

MIN_SLICES = 4
DEEPBET = "deepbet"


@dataclass(frozen=True, eq=False)
class Companion:
    """An image on the grid of `channel`, which moves with it. Labels are integers, and all else is float32."""

    channel: str
    image: Image


@dataclass(frozen=True, eq=False)
class RawScan:
    """`companions` holds the lesion, tissue and healthy images by column. `file_grid` is the first channel's."""

    record: ScanRecord
    channels: Mapping[str, Image]
    companions: Mapping[str, Companion]
    file_grid: Grid

    @classmethod
    def read(cls, record: ScanRecord, window: Window | None = None) -> Self:
        """The frames of a dynamic scan are realigned, and averaged within the time `window`."""
        images = {name: read_image(path, window) for name, path in record.channels.items()}
        channels = {name: _unsigned(name, image) for name, (image, _) in images.items()}
        companions = {}
        for column in PATH_COLUMNS:
            if column != "brain_mask" and (path := getattr(record, column)) is not None:
                image = _read_companion(column, path)
                companions[column] = Companion(_owner(path, image.grid, channels), image)
        return cls(record, channels, companions, next(iter(images.values()))[1])

    def find_brain(self, anchor: str) -> tuple[Companion, str]:
        """The brain mask, on the grid of `anchor` if possible, and a word for where it came from."""
        channels = {anchor: self.channels[anchor], **self.channels}
        if (path := self.record.brain_mask) is not None:
            given = Image(*read_brain_mask(path))
            return Companion(_owner(path, given.grid, channels), given), "given"
        for name, image in channels.items():
            if (mask := (stripped_pet if channel_kind(name) == "pet" else stripped_brain)(image)) is not None:
                return Companion(name, Image(mask, image.grid)), "stripped"
            if channel_kind(name) in ("t1", "unknown"):
                return self._extract_brain(name), DEEPBET
        return self._extract_brain(anchor), DEEPBET

    def _extract_brain(self, name: str) -> Companion:
        image, extract = self.channels[name], extract_pet_brain if channel_kind(name) == "pet" else extract_brain
        try:
            return Companion(name, Image(extract(image), image.grid))
        except UserError as error:
            raise UserError(f"{self.record.channels[name]}: {error}") from error


def read_image(path: Path, window: Window | None = None) -> tuple[Image, Grid]:
    """A finite 3D image that is not constant, and the grid of its file."""
    volume = read_realigned(path, window)
    data = volume.data
    if data.min() == data.max():
        raise UserError(f"{path} is constant at {data.min():g}, but a scan was expected. Convert it again.")
    if min(data.shape) < MIN_SLICES:
        raise UserError(f"{path} has {volume.grid}, but registration needs a 3D scan of the whole brain.")
    return Image(data, volume.grid), volume.file_grid


def _unsigned(name: str, image: Image) -> Image:
    """A signed MP2RAGE is raised to start at 0, like any other T1. The zeros around a stripped one stay."""
    if channel_kind(name) not in ("t1", "unknown") or not (offset := no_signal(image.data)):
        return image
    return Image(np.where(image.data != 0, image.data - offset, 0), image.grid)


def _read_companion(column: str, path: Path) -> Image:
    volume = read_finite(path)
    data = volume.data
    whole = np.rint(data)
    if column != "healthy" and np.abs(data - whole).max() <= LABEL_TOLERANCE:
        return Image(whole.astype(np.int32), volume.grid)
    if column == "lesion":
        raise UserError(f"{path} holds fractions, but a lesion mask holds whole numbers. Threshold it.")
    return Image(data, volume.grid)


def _owner(path: Path, grid: Grid, channels: Mapping[str, Image]) -> str:
    """The first channel on `grid`."""
    for name, image in channels.items():
        if grid.matches(image.grid):
            return name
    found = "; ".join(
        f"{name} has {image.grid}, offset by up to {image.grid.offset_mm(grid):.3g} mm"
        for name, image in channels.items()
    )
    raise UserError(
        f"{path} lies on no channel's grid, so it is unknown which it goes with: it has {grid}; {found}. "
        "Resample it to the scan that it was made on."
    )
