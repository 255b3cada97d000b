"""Finding the brain in a scan that comes without a mask."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy import ndimage

from uad_lightning.core.errors import UserError
from uad_lightning.io.images import is_image_path, read_finite
from uad_lightning.processes.threads import thread_count
from uad_lightning.registration.sampling import Image, grid_around

MAX_BRAIN_ML = 2500
MIN_BRAIN_ML = 250
LAYER_MM, LAYERS = 2.0, 12
SKULL_DIP = 0.7
"""A layer that is darker than this share of the layers both outside and inside it is the skull."""

_begun: list[Future[tuple[np.ndarray, np.ndarray] | None]] = []
"""The voxels that `begin_extraction` read, and their mask."""


def stripped_brain(image: Image) -> np.ndarray | None:
    """The non-zero voxels and the holes among them, if they are a brain alone.

    A head on a zero background is too large for one or, if it is a child's or cut short, shows a skull under its scalp.
    """
    mask = Image(image.data != 0, image.grid)
    if mask.millilitres() > MAX_BRAIN_ML:
        return None
    box = mask.box()
    mask.data[box] = ndimage.binary_fill_holes(mask.data[box])
    return None if mask.millilitres() > MAX_BRAIN_ML or _shows_skull(image, mask) else mask.data


def extract_brain(image: Image) -> np.ndarray:
    """The brain in a whole head, by deepbet (Fisch et al. 2024). It learnt from T1 scans alone."""
    from uad_lightning.registration.deepbet import brain_mask  # It loads torch, which a stripped scan does not need.

    early = _begun.pop().result() if _begun else None
    mask = early[1] if early and np.array_equal(early[0], image.data) else brain_mask(image.data)
    if not MIN_BRAIN_ML <= (volume := Image(mask, image.grid).millilitres()) <= MAX_BRAIN_ML:
        raise UserError(
            f"deepbet found a brain of {volume:.0f} mL, but {MIN_BRAIN_ML} to {MAX_BRAIN_ML} were expected. Check that "
            "this is a scan of the whole head with the right voxel size, or give a brain_mask."
        )
    return mask


def begin_extraction(path: Path) -> None:
    """If the file is a whole head, start on the mask that `extract_brain` will be asked for, on another core."""
    from uad_lightning.registration.deepbet import brain_mask  # Two threads must not load torch at once.

    def extract() -> tuple[np.ndarray, np.ndarray] | None:
        with suppress(Exception):  # The command reads the file again, and then reports any fault.
            volume = read_finite(path)
            if stripped_brain(Image(volume.data, volume.grid)) is None:
                return volume.data, brain_mask(volume.data)
        return None

    if thread_count() > 1 and is_image_path(path.name):
        _begun.append((pool := ThreadPoolExecutor(1)).submit(extract))
        pool.shutdown(wait=False)


def _shows_skull(image: Image, mask: Image) -> bool:
    """Whether the median intensity dips and recovers, going inwards through the upper half."""
    grid = grid_around(mask, LAYER_MM, 2 * LAYER_MM)
    inside = mask.sample(grid, order=0)
    if not inside.any():
        return False
    # Closing joins a scalp to the brain where a threshold has set the skull between them to zero.
    reach = 3
    inside = ndimage.binary_fill_holes(ndimage.binary_closing(np.pad(inside, reach), iterations=reach))
    depth = np.rint(ndimage.distance_transform_edt(inside)[(slice(reach, -reach),) * 3])
    upper = slice(grid.shape[0] // 2, None)
    depth, values = depth[upper], np.abs(image.sample(grid, order=0)[upper])
    profile = np.array([np.median(values[depth == layer]) for layer in range(1, min(LAYERS, int(depth.max())) + 1)])
    walls = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    return bool((profile < SKULL_DIP * walls).any())
