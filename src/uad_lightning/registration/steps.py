"""The one pipeline from a raw scan to a target's grid, for a cohort and for a new patient alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from uad_lightning.core.channels import channel_kind, has_bias_field
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.tracers import rises_in_disease
from uad_lightning.core.wording import when_training
from uad_lightning.registration import engine
from uad_lightning.registration.alignment import Fixed, align_brain, align_channel
from uad_lightning.registration.inputs import DEEPBET, Companion, RawScan
from uad_lightning.registration.pet import is_featureless
from uad_lightning.registration.quality import Quality, dice, similarity
from uad_lightning.registration.recipe import Recipe
from uad_lightning.registration.sampling import Image, Route, grid_around
from uad_lightning.registration.transforms import Transforms
from uad_lightning.registration.uptake import align_uptake

BIAS_MM = 6.0
"""The voxel size that the bias field is fitted on."""
RIM_VOXELS = 3
"""How far intensities are kept beyond the brain, so that a slightly larger mask finds no zeros."""
MIN_MASK_OVERLAP = 0.8
"""The Dice with the target's brain, in the field of view, that deepbet's mask of a scan other than T1 must reach."""


@dataclass(frozen=True, eq=False)
class Target:
    """A brain to register to. Results lie on its grid. Unless it has the anchor's own contrast, it may be a T1."""

    image: Image
    mask: np.ndarray
    own_contrast: bool = False


@dataclass(frozen=True, eq=False)
class Prepared:
    """`images` on the target's grid, by column of the table. `brain` is the mask on the anchor's own grid."""

    images: Mapping[str, np.ndarray]
    brain: Companion
    mask_source: str
    transforms: Transforms
    quality: Quality


def prepare(scan: RawScan, anchor: str, target: Target, recipe: Recipe) -> Prepared:
    """Register `scan` by its `anchor` channel. Its lesion, tissue and healthy images are only carried along."""
    found, mask_source = scan.find_brain(anchor)
    rigid, brain = _coregister(scan.channels, anchor, found)
    if channel_kind(anchor) == "pet" and is_featureless(scan.channels[anchor], brain):
        raise UserError(
            f"{scan.record.channels[anchor]} has the same uptake all through, so it shows no brain. "
            "Check in a viewer that it is a scan of a head, and neither a phantom nor a mask."
        )
    fields = {
        name: _bias_field(name, image, brain, rigid[name])
        for name, image in scan.channels.items()
        if recipe.bias_correction and has_bias_field(name)
    }

    def corrected(image: Image, channel: str) -> Image:
        if channel not in fields:
            return image
        return Image(image.data / fields[channel], image.grid)

    channels = {name: corrected(image, name) for name, image in scan.channels.items()}
    fixed, grid, head = Fixed.of(target.image, target.mask), target.image.grid, channels[anchor]
    nonlinear, pet_alone = recipe.registration == "nonlinear", mask_source == DEEPBET and channel_kind(anchor) == "pet"
    affine, warps = align_brain(fixed, head, brain.data, nonlinear and not pet_alone)
    transforms = Transforms(affine, rigid, warps)

    mask = brain.resample_mask(grid, transforms.from_target(anchor))
    overlap = dice(mask, target.mask)
    if mask_source == DEEPBET and channel_kind(found.channel) not in ("t1", "unknown"):
        in_view = target.mask & head.covers(grid, transforms.from_target(anchor))
        _require_whole_brain(scan.record.channels[found.channel], dice(mask, in_view))
    if pet_alone:
        # deepbet's mask was only a start. It may hold some neck, and leave out the very cortex that is diseased.
        affine = affine if rises_in_disease(anchor) else align_uptake(target.image, target.mask, head, affine)
        brain = Image(Image(target.mask, grid).resample_mask(head.grid, [np.linalg.inv(affine)]), head.grid)
        affine, warps = align_brain(fixed, head, brain.data, True) if nonlinear else (affine, ())
        transforms = Transforms(affine, rigid, warps)
        mask = target.mask & head.covers(grid, transforms.from_target(anchor))
    kept = ndimage.binary_dilation(mask | target.mask, iterations=RIM_VOXELS)
    images = {name: image.resample(grid, transforms.from_target(name)) * kept for name, image in channels.items()}
    quality = _score(images, anchor, mask, target, affine, overlap)
    if quality.failures:
        raise UserError(
            f"the registration of {scan.record.channels[anchor]} failed: {', and '.join(quality.failures)}. Check in a "
            "viewer that each channel is what its name says, covers the brain, and has the right axes and voxel size. "
            "If the skull was badly removed, give a brain_mask."
        )

    scales = {name: _reference_uptake(name, image, mask, grid, recipe) for name, image in images.items()}
    if pet_alone and target.own_contrast:
        # The part of the reference region that is in view may be the brighter. The controls' mean shows by how much.
        part, whole = (_reference_uptake(anchor, target.image.data, one, grid, recipe) for one in (mask, target.mask))
        scales[anchor] *= whole / part
    images = {name: image / scales[name] for name, image in images.items()}
    for column, companion in scan.companions.items():
        channel, route = companion.channel, transforms.from_target(companion.channel)
        if column == "healthy":
            images[column] = corrected(companion.image, channel).resample(grid, route) * kept / scales[channel]
        else:
            images[column] = carry(companion.image, grid, route)
    return Prepared({**images, "brain_mask": mask}, Companion(anchor, brain), mask_source, transforms, quality)


def carry(image: Image, grid: Grid, route: Route) -> np.ndarray:
    """Resample a mask as a mask, labels as labels, and intensities as intensities."""
    if image.data.dtype == bool:
        return image.resample_mask(grid, route)
    return image.resample_labels(grid, route) if image.data.dtype.kind == "i" else image.resample(grid, route)


def _require_whole_brain(path: Path, overlap: float) -> None:
    if overlap < MIN_MASK_OVERLAP:
        raise UserError(
            f"the brain mask that deepbet made of {path} is bad: it overlaps the target's brain by {overlap:.2f}, "
            f"where at least {MIN_MASK_OVERLAP} is expected. Check that the scan shows a head, or give a T1w or a "
            "brain_mask."
        )


def _coregister(channels: Mapping[str, Image], anchor: str, found: Companion) -> tuple[dict[str, np.ndarray], Image]:
    """The rigid matrix from the anchor to each channel, and the brain mask on the anchor's grid."""
    rigid, brain, image = {anchor: np.eye(4)}, found.image, channels[anchor]
    if found.channel != anchor:
        rigid[found.channel] = np.linalg.inv(align_channel(Fixed.of(channels[found.channel], brain.data), image))
        brain = Image(brain.resample_mask(image.grid, [rigid[found.channel]]), image.grid)
    inside = image.data[brain.data]
    if inside.size == 0 or inside.min() == inside.max():
        raise UserError(f"{anchor} is constant inside the brain, but a scan was expected. Check that it is not a mask.")
    if others := [name for name in channels if name not in rigid]:
        fixed = Fixed.of(image, brain.data)
        rigid |= {name: align_channel(fixed, channels[name]) for name in others}
    return rigid, brain


def _bias_field(name: str, image: Image, brain: Image, rigid: np.ndarray) -> np.ndarray:
    """The field on the grid of `image`. `rigid` takes points of `brain` to it."""
    grid = grid_around(brain, BIAS_MM, 2 * BIAS_MM)
    try:
        # Voxels are picked and not averaged: N4 sharpens the histogram, and mixing tissues would blur it.
        field = engine.bias_field(Image(image.sample(grid, [rigid], order=0), grid), brain.sample(grid, order=0))
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    return Image(field, grid).sample(image.grid, [np.linalg.inv(rigid)], fill=None)


def _reference_uptake(name: str, image: np.ndarray, mask: np.ndarray, grid: Grid, recipe: Recipe) -> float:
    """What the channel is divided by: for PET, what brings its mean in the reference region to the recipe's level."""
    if recipe.suvr_region is None or channel_kind(name) != "pet":
        return 1.0
    region = recipe.suvr_region.mask().resample_mask(grid)
    uptake = image[region & mask & (image != 0)]
    if 2 * uptake.size <= np.count_nonzero(region) or uptake.mean() <= 0:
        raise UserError(
            f"{name} has no uptake in most of the SUVR reference region. "
            f"Check that the scan covers it.{when_training('prepare the scans with another --suvr-region')}"
        )
    return float(uptake.mean()) / dict(recipe.suvr_levels).get(name, 1.0)


def _score(
    images: Mapping[str, np.ndarray], anchor: str, mask: np.ndarray, target: Target, affine: np.ndarray, overlap: float
) -> Quality:
    size, scales = target.image.grid.voxel_size.mean(), np.linalg.svd(affine[:3, :3], compute_uv=False)
    across = not target.own_contrast and channel_kind(anchor) != "t1"

    def compare(first: np.ndarray, second: np.ndarray, where: np.ndarray, both_ways: bool) -> float:
        # T1 predicts PET but not the reverse, as fluid and white matter both take up little.
        forward = similarity(first, second, where, size)
        return max(forward, similarity(second, first, where, size)) if both_ways else forward

    others = [compare(images[anchor], image, mask, True) for name, image in images.items() if name != anchor]
    return Quality(
        similarity=compare(target.image.data, images[anchor], mask & target.mask & (images[anchor] != 0), across),
        overlap=overlap,
        stretch=float(scales[0] / scales[-1]),
        channel_similarity=min(others, default=None),
        across_contrasts=across,
    )
