"""Finding the brain in a PET scan that comes with no MRI."""

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.registration.brain import extract_brain, stripped_brain
from uad_lightning.registration.sampling import Image, grid_around

HEAD_MM = (210, 240, 220)
"""Along z, y and x. deepbet learnt from heads that fill the field of view, and in a wide one it takes air for brain."""
SEARCH_MM, SEARCH_SIGMA_MM = 8.0, 25.0
SMOOTH_MM = 8.0
COLD, MAX_COLD = 0.25, 0.35
"""A brain has no more than the second share of its voxels below the first share of its highest uptake."""
NEAR_MM, MAX_LEFT_OUT = (4.0, 24.0), 0.1
"""What is as bright as the brain's median this far outside its mask may fill this share of the mask's volume."""
DEEP_MM, MIN_CONTRAST = 24.0, 0.2
"""This far inside a brain, fluid or white matter takes up at least this share less than the brightest tissue."""


def stripped_pet(image: Image) -> np.ndarray | None:
    """As `stripped_brain`. PET shows no skull, but a face and a neck take up far less than a brain."""
    mask = stripped_brain(image)
    if mask is None or not mask.any():
        return None
    uptake = image.data[mask]
    return mask if np.mean(uptake < COLD * np.percentile(uptake, 95)) <= MAX_COLD else None


def extract_pet_brain(image: Image) -> np.ndarray:
    """deepbet's mask of the head alone or, if that is bad, of the whole field of view."""
    try:
        return _checked(image, _head_box(image))
    except UserError:
        return _checked(image, tuple(slice(0, side) for side in image.grid.shape))


def is_featureless(image: Image, brain: Image) -> bool:
    """Whether the uptake is even all through, as in a phantom. Its outline alone would pass for a brain's."""
    grid = grid_around(brain, SMOOTH_MM / 2, SMOOTH_MM)
    deep = ndimage.distance_transform_edt(brain.resample_mask(grid), grid.voxel_size) > DEEP_MM
    if not deep.any():
        return False
    low, high = np.percentile(image.blurred(SMOOTH_MM).sample(grid)[deep], (1, 99))
    return bool(low > (1 - MIN_CONTRAST) * high)


def _head_box(image: Image) -> tuple[slice, ...]:
    """Around the highest uptake that is as wide as a brain."""
    grid = grid_around(Image(np.ones(image.grid.shape, bool), image.grid), SEARCH_MM, 0)
    wide = ndimage.gaussian_filter(image.resample(grid).clip(min=0), SEARCH_SIGMA_MM / SEARCH_MM, mode="constant")
    blobs, _ = ndimage.label(wide >= wide.max() / 2)
    middle = ndimage.center_of_mass(blobs == blobs.flat[wide.argmax()])
    centre = apply_affine(np.linalg.inv(image.grid.affine) @ grid.affine, middle)
    reach = HEAD_MM / image.grid.voxel_size / 2
    return tuple(slice(max(0, round(at - half)), round(at + half) + 1) for at, half in zip(centre, reach, strict=True))


def _checked(image: Image, box: tuple[slice, ...]) -> np.ndarray:
    corner = from_matvec(np.eye(3), [side.start for side in box])
    head = Image(image.data[box], Grid(image.data[box].shape, image.grid.affine @ corner))
    brain = extract_brain(head)
    if (share := _left_out(head, brain)) > MAX_LEFT_OUT:
        raise UserError(
            f"deepbet's brain mask leaves out tissue that is as bright as the brain, and {share:.0%} of its size. "
            "Check that this is attenuation-corrected PET of the head, or give a T1w or a brain_mask."
        )
    mask = np.zeros(image.grid.shape, bool)
    mask[box] = brain
    return mask


def _left_out(image: Image, brain: np.ndarray) -> float:
    uptake = image.blurred(SMOOTH_MM).data
    away = ndimage.distance_transform_edt(~brain, image.grid.voxel_size)
    near = uptake[(away > NEAR_MM[0]) & (away <= NEAR_MM[1])]
    return np.count_nonzero(near > np.median(uptake[brain])) / np.count_nonzero(brain)
