"""From a row of the subjects table to a normalised scan and, separately, its lesion labels."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field

from uad_lightning.atlas import aal
from uad_lightning.atlas.exclusion import excluded, region_codes
from uad_lightning.cohort.intensity import Intensities, Intensity, find_scaling, per_channel, rescale
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid, Volume
from uad_lightning.core.records import Labels, Scaling, Scan, ScanRecord
from uad_lightning.io.files import digest
from uad_lightning.io.images import image_digest, is_picture_path, read_finite
from uad_lightning.io.masks import read_brain_mask, read_label_image, read_tissue_map
from uad_lightning.io.pictures import read_picture, read_picture_mask, recolour, resize

Colour = Literal["auto", "grey", "rgb"]
ImageSize = Annotated[int, Field(ge=8, le=4096)]

BINARY_LABELS = (1, 255)
RESAMPLE = "Register or resample it to that grid."
NAME_THE_LABELS = (
    "List those that are lesions in data.lesion_labels, and those to leave out of the metrics in data.ignore_labels."
)
MIN_ATLAS_DICE = 0.8
"""The overlap with the atlas's brain below which a scan is not in MNI space. One person's mask varies, so it is lax."""


@dataclass(frozen=True)
class ScanReader:
    """The settings that turn files into arrays.

    Lesion masks may hold 0, `lesion_labels` and `ignore_labels`. Without `lesion_labels`, the lesion is 1 or 255.
    `CohortDataModule` describes the settings.
    """

    intensity: Intensities | None = None
    lesion_labels: tuple[int, ...] | None = None
    ignore_labels: tuple[int, ...] = ()
    exclude_regions: tuple[str, ...] = ()
    image_size: ImageSize = 256
    colour: Colour = "auto"

    def __post_init__(self) -> None:
        lesion, ignore = set(self.lesion_labels or ()), set(self.ignore_labels)
        if both := lesion & ignore:
            raise UserError(f"{sorted(both)} is in both data.lesion_labels and data.ignore_labels. Keep it in one.")
        if 0 in lesion | ignore:
            raise UserError("0 is the background of a mask. Take it out of data.lesion_labels and data.ignore_labels.")
        for name in self.exclude_regions:
            region_codes(name)

    def on(self, grid: Grid) -> Self:
        """A reader that gives all pictures the colours of `grid`, whatever their files have."""
        return replace(self, colour="rgb" if grid.colours == 3 else "grey") if grid.is_picture else self

    @property
    def whole(self) -> Self:
        """A reader that leaves no region out: scans are registered and compared with the controls as whole brains."""
        return replace(self, exclude_regions=())

    @property
    def in_any_unit(self) -> Self:
        """A reader of whole brains for showing raw scans, whose PET is not yet in SUVR."""
        methods = self.intensity if isinstance(self.intensity, tuple) else (self.intensity,)
        return replace(self.whole, intensity="none") if "suvr" in methods else self.whole

    def scan(self, record: ScanRecord, volumes: Sequence[Volume] = (), also_brain: np.ndarray | None = None) -> Scan:
        """Read and normalise the channels. Without a `brain_mask`, the brain is where any is finite and not zero.

        A caller that has the `volumes` from `read_channels` saves reading them again.
        `also_brain` is added to the mask.
        """
        if holds_picture(record):
            return self._picture(record)
        paths, volumes = list(record.channels.values()), volumes or read_channels(record)
        grid = volumes[0].grid
        for path, volume in zip(paths, volumes, strict=True):
            _require_grid(path, volume.grid, paths[0], grid)
        if record.brain_mask is None:
            mask = np.logical_or.reduce([volume.data != 0 for volume in volumes])
        else:
            mask, mask_grid = read_brain_mask(record.brain_mask)
            _require_grid(record.brain_mask, mask_grid, paths[0], grid)
        if also_brain is not None:
            mask |= also_brain
        beyond = tuple(_beyond_mask(volume.data, mask) for volume in volumes)
        mask = self.kept(record, mask, grid)
        image = np.zeros((len(paths), *grid.shape), np.float32)
        channels = zip(paths, volumes, per_channel(self.intensity, grid, len(paths)), image, strict=True)
        scalings = tuple(_normalise(path, one.data, mask, grid, method, out) for path, one, method, out in channels)
        return Scan(record.name, image, mask, grid, volumes[0].file_grid, beyond, scalings)

    def kept(self, record: ScanRecord, mask: np.ndarray, grid: Grid) -> np.ndarray:
        """The brain `mask` `[z, y, x]` without the excluded regions."""
        if not self.exclude_regions:
            return mask
        if grid.is_picture:
            raise UserError("data.exclude_regions is for brain scans, but these are 2D pictures. Leave it out.")
        if (dice := aal.overlap(mask, grid)) < MIN_ATLAS_DICE:
            raise UserError(
                f"the brain of {record.name} overlaps the atlas's with a Dice of {dice:.2f}, but data.exclude_regions "
                f"needs {MIN_ATLAS_DICE}: a masked brain in MNI space. Check its alignment and its brain mask."
            )
        return mask & ~excluded(self.exclude_regions, grid)

    def tissue(self, record: ScanRecord, scan: Scan) -> np.ndarray | None:
        """The tissue labels `[z, y, x]` of `scan`, or `None` if the record has no tissue file."""
        if record.tissue is None:
            return None
        labels, grid = read_tissue_map(record.tissue)
        _require_grid(record.tissue, grid, next(iter(record.channels.values())), scan.grid)
        return labels

    def healthy(self, record: ScanRecord, scan: Scan) -> np.ndarray | None:
        """A simulated scan's original `[channels, z, y, x]`, normalised as any healthy scan would be.

        The `healthy` file takes the place of the channel that it is closest to.
        """
        if record.healthy is None:
            return None
        volume = read_finite(record.healthy)
        _require_grid(record.healthy, volume.grid, next(iter(record.channels.values())), scan.grid)
        image, original = scan.image.copy(), volume.data[scan.mask]
        distances = [
            np.square(channel[scan.mask] - rescale(original, scaling)).sum()
            for channel, scaling in zip(image, scan.scalings, strict=True)
        ]
        index = int(np.argmin(distances))
        method = per_channel(self.intensity, scan.grid, len(image))[index]
        _normalise(record.healthy, volume.data, scan.mask, scan.grid, method, image[index])
        return image

    def labels(self, record: ScanRecord, scan: Scan) -> Labels | None:
        """The truth for `scan`, or `None` if the record has no lesion file. A picture's has the size of its file."""
        if record.lesion is None:
            return None
        labels, grid = self.read_lesion_mask(record.lesion)
        own = Grid.of_picture(*scan.file_grid.shape[:2]) if scan.grid.is_picture else scan.grid
        _require_grid(record.lesion, grid, next(iter(record.channels.values())), own)
        return replace(labels, excluded=excluded(self.exclude_regions, grid)) if self.exclude_regions else labels

    def read_lesion_mask(self, path: Path) -> tuple[Labels, Grid]:
        """One lesion file, on its own grid."""
        labelled = bool(self.lesion_labels or self.ignore_labels)
        values, grid = read_picture_mask(path, labelled) if is_picture_path(path) else read_label_image(path)
        found = [int(value) for value in np.unique(values[values != 0])]
        counted = [label for label in found if label not in self.ignore_labels]
        lesion = self.lesion_labels
        if lesion is None:
            lesion = tuple(label for label in counted if label in BINARY_LABELS)[:1]
        if any(label not in lesion for label in counted):
            expected = "one label, 1 or 255" if self.lesion_labels is None else f"lesion labels {list(lesion)}"
            raise UserError(
                f"{path} holds the labels {', '.join(map(str, found[:10]))}{'…' if found[10:] else ''}, but the "
                f"settings explain only {expected}, and ignored labels {list(self.ignore_labels)}. {NAME_THE_LABELS}"
            )
        by_label = {label: values == label for label in counted} if len(set(lesion)) > 1 else {}
        return Labels(_any_of(values, lesion), _any_of(values, self.ignore_labels), by_label), grid

    def _picture(self, record: ScanRecord) -> Scan:
        """Its colours share one scaling, which keeps their hue."""
        path, *others = record.channels.values()
        if others:
            raise UserError(
                f"the columns {', '.join(record.channels)} would all be channels, but a 2D picture is one file. "
                "Choose one column with data.channels."
            )
        if given := [name for name in ("brain_mask", "tissue", "healthy") if getattr(record, name)]:
            raise UserError(f"the column {given[0]} is for brain scans, but these are 2D pictures. Remove it.")
        own = read_picture(path)
        if not np.ptp(own, axis=(1, 2, 3)).any():
            raise UserError(f"{path} is constant: all its pixels are the same. Check that it is the right picture.")
        colours = {"auto": len(own), "grey": 1, "rgb": 3}[self.colour]
        grid = Grid.of_picture(self.image_size, self.image_size, colours)
        image, mask = recolour(resize(own, grid), colours), self.kept(record, np.ones(grid.shape, bool), grid)
        image = np.nan_to_num(image, posinf=0, neginf=0).astype(np.float32, order="C")
        (method,) = per_channel(self.intensity, grid, 1)
        scaling = _normalise(path, image, np.ones(image.shape, bool), grid, method, image)
        file_grid = Grid.of_picture_file(own.shape[2], own.shape[3], len(own))
        return Scan(record.name, image, mask, grid, file_grid, scalings=(scaling,) * colours)


def _normalise(
    path: Path, image: np.ndarray, mask: np.ndarray, grid: Grid, method: Intensity, out: np.ndarray
) -> Scaling:
    """Write the voxels of a finite `image` that are in `mask` to `out`, on the common scale."""
    brain = image[mask]
    seen = brain if brain.size else image
    if seen.min() == seen.max() and not grid.is_picture:
        raise UserError(
            f"{path} is constant: the whole brain has the value {seen.min():g}, but a scan was expected. "
            "Check that it is not a mask, or the output of a step that failed."
        )
    try:
        scaling = find_scaling(brain, method)
        out[mask] = rescale(brain, scaling)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return scaling


def holds_picture(record: ScanRecord) -> bool:
    """Whether it is read as a 2D picture, which its first channel decides."""
    return is_picture_path(next(iter(record.channels.values()), ""))


def read_channels(record: ScanRecord) -> list[Volume]:
    """A record's volumes as its files have them, with 0 for what is not finite. A picture has none."""
    return [] if holds_picture(record) else list(map(read_finite, record.channels.values()))


def scan_digest(record: ScanRecord) -> str:
    """A fingerprint of the bytes of the channels, in order, and of the brain mask. Names and places do not count."""
    mask = None if record.brain_mask is None else image_digest(record.brain_mask)
    return digest([[image_digest(path) for path in record.channels.values()], mask])


def truth_digests(path: Path, labels: Labels) -> list[str]:
    """Fingerprints of a lesion file's bytes and of the `labels` read from it. Masks that share either are the same."""
    voxels = hashlib.sha256(np.packbits(labels.lesion).tobytes() + np.packbits(labels.ignore).tobytes())
    return [image_digest(path), voxels.hexdigest()]


def grid_fault(path: Path, grid: Grid, reference: object, expected: Grid, remedy: str = RESAMPLE) -> str | None:
    """What to tell the user if `path`, on `grid`, does not lie on the grid of `reference`."""
    if grid.matches(expected):
        return None
    if grid.is_picture != expected.is_picture:
        found, wanted = ("a 2D picture", "3D volumes") if grid.is_picture else ("a 3D volume", "2D pictures")
        return f"{path} is {found}, unlike {reference}. Pictures and volumes cannot be mixed: give only {wanted}."
    if grid.is_picture:
        return (
            f"{path} has {grid}, but {reference} has {expected}, each turned as its EXIF tag says. "
            "Save the mask at the size of the upright picture."
        )
    return (
        f"{path} is not on the grid of {reference}: found {grid}, expected {expected}, with an offset of up to "
        f"{expected.offset_mm(grid):.3g} mm between their voxels. {remedy}"
    )


def _any_of(values: np.ndarray, labels: Sequence[int]) -> np.ndarray:
    """`np.isin`, which would first copy the volume to float64."""
    found = np.zeros(values.shape, bool)
    for label in labels:
        found |= values == label
    return found


def _require_grid(path: Path, grid: Grid, reference: Path, expected: Grid) -> None:
    if fault := grid_fault(path, grid, reference, expected):
        raise UserError(fault)


def _beyond_mask(image: np.ndarray, mask: np.ndarray) -> float:
    """The volume outside `mask` with over half the brain's mean, as a share of the mask's. A sample of voxels will do.

    An image that was centred on zero has no such level, and gives 0.
    """
    image, mask = image[::2, ::2, ::2], mask[::2, ::2, ::2]
    brain = image[mask].astype(np.float64)
    if not brain.size or brain.mean() <= brain.std() / 2:
        return 0.0
    return np.count_nonzero((image > brain.mean() / 2) & ~mask) / brain.size
