"""Lesions planted in real healthy scans. Images are `[channels, z, y, x]`, each channel in units of its median."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from scipy import ndimage

from uad_lightning.core.geometry import Grid
from uad_lightning.simulation.fields import blur, lattice, random_field
from uad_lightning.simulation.shapes import Shape, Size, draw_outline

Kind = Literal["darker", "brighter", "texture", "mass"]

FLUID = 0.65
"""Below this share of the median, the first channel is taken to show fluid. That holds for T1, FLAIR and PET."""
EDGE_MM = (0.8, 2.0)
KEPT_DETAIL = 0.3
"""The share of the tissue's own contrast that shows through a darker or brighter lesion."""
MAX_PUSH = 0.75


def solid_tissue(image: np.ndarray, brain: np.ndarray, grid: Grid) -> np.ndarray:
    """The voxels `[z, y, x]` that a lesion may take."""
    return brain & (blur(image[0], 1.0, grid) > FLUID)


def plant(
    image: np.ndarray,
    brain: np.ndarray,
    grid: Grid,
    kind: Kind,
    size: Size,
    contrast: float,
    shapes: Sequence[Shape],
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The changed image and the lesion's boolean mask. A lesion fades at its edge, and spares ventricles."""
    tissue = solid_tissue(image, brain, grid)
    # Small foci start in the brighter half of the tissue, which on a T1 is the white matter.
    seeds = tissue & (image[0] >= np.median(image[0][tissue])) if size == "small" else tissue
    outline = draw_outline(size, shapes, seeds, brain, grid, rng)
    if kind == "mass":
        return _push(image, outline & brain, contrast, grid) * brain, outline & brain
    lesion = outline & tissue
    profile = blur(lesion, rng.uniform(*EDGE_MM), grid) * brain
    changed = []
    for channel in image:
        if kind == "texture":
            local = blur(channel * tissue, 4, grid) / blur(tissue, 4, grid).clip(min=1e-3)
            target = local + contrast / 2 * random_field(rng, lattice(grid), rng.uniform(2, 4))
        else:
            strength = contrast * (1 + 0.3 * random_field(rng, lattice(grid), 8)).clip(0.2, 1.5)
            level = np.percentile(channel[lesion], 75 if kind == "darker" else 50)
            rest = level + KEPT_DETAIL * (channel - level)
            target = np.minimum(rest * (1 - strength), channel) if kind == "darker" else rest * (1 + strength)
        changed.append(channel + profile * (target.clip(min=0) - channel))
    return np.stack(changed), lesion


def _push(image: np.ndarray, outline: np.ndarray, contrast: float, grid: Grid) -> np.ndarray:
    """Swell the tissue inside `outline`, which pushes its surroundings aside. No intensity is added.

    The displacement's divergence is constant inside and zero outside, as for growth in incompressible tissue.
    """
    waves = np.meshgrid(*map(np.fft.fftfreq, grid.shape, grid.voxel_size), indexing="ij", sparse=True)
    squared = sum(wave**2 for wave in waves)
    growth = np.fft.fftn(3 * min(1.25 * contrast, MAX_PUSH) * blur(outline, 2, grid)) / np.where(squared, squared, 1)
    shifts = [np.fft.ifftn(growth * wave / (2j * np.pi)).real for wave in waves]
    sources = np.indices(grid.shape) - np.stack(shifts) / grid.voxel_size[:, None, None, None]
    return np.stack([ndimage.map_coordinates(channel, sources, order=3, mode="nearest") for channel in image]).clip(0)
