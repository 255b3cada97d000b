"""What another scanner, its software and an older brain would change in a real scan.

Images are `[channels, z, y, x]`, each channel in units of its median.
"""

import numpy as np
from scipy import ndimage

from uad_lightning.core.geometry import Grid
from uad_lightning.simulation.fields import blur, lattice, random_field

KNOTS = (0, 0.45, 0.85, 1.15, 1.35, 10)
"""On a T1, the next three after zero are about fluid, grey matter and white matter."""
BIAS, NOISE = 0.08, (0.005, 0.04)
RIM_MM = 6


def remove_bias(image: np.ndarray, brain: np.ndarray, grid: Grid) -> np.ndarray:
    """Level the brightest tissue, which takes away the bias field that all scans of one scanner share."""
    levelled = []
    for channel in image:
        bright = brain
        for _ in range(3):
            field = blur(channel * bright, 16, grid) / blur(bright, 16, grid).clip(min=1e-6)
            flat = channel * brain / field.clip(min=0.1)
            bright = flat >= np.percentile(flat[brain], 65)
        levelled.append(flat / np.median(flat[brain]))
    return np.stack(levelled)


def rescan(image: np.ndarray, brain: np.ndarray, grid: Grid, rng: np.random.Generator) -> np.ndarray:
    """Change the contrast, bias field, sharpness and noise.

    Half of the scans get bright vessels and sinuses, as after a contrast agent, and half lose the dark rim that a
    tight brain mask cuts. A third get wider sulci and ventricles.
    """
    axes, changed = lattice(grid), []
    depth = ndimage.distance_transform_edt(brain, grid.voxel_size)
    kept = brain & ~((rng.random() < 0.5) & (depth < RIM_MM) & (image[0] < rng.uniform(0.5, 0.75)))
    # Two random fields are both zero along curves.
    curves = np.exp(-(random_field(rng, axes, 9) ** 2 + random_field(rng, axes, 9) ** 2) / 0.02)
    sinuses = np.clip(random_field(rng, axes, 14) - 1, 0, 0.3) / 0.3 * np.clip((RIM_MM + 2 - depth) / 3, 0, 1)
    vessels = np.maximum(curves, sinuses) * np.clip((0.9 - image[0]) / 0.15, 0, 1)
    vessels *= (rng.random() < 0.5) * rng.uniform(0.6, 2)
    atrophy = (rng.random() < 1 / 3) * rng.uniform(0.2, 0.7)
    for channel in image:
        eroded = ndimage.grey_erosion(channel, footprint=ndimage.generate_binary_structure(3, 1))
        channel = channel + atrophy * np.clip((0.85 - eroded) / 0.2, 0, 1) * (eroded - channel) * (depth > RIM_MM / 2)
        white = 1.15 + 0.2 * rng.uniform(0.3, 1.3)
        levels = (0, rng.uniform(0.08, 0.55), rng.uniform(0.65, 0.95), 1.15, white, white + 8.65)
        channel = np.interp(channel, KNOTS, levels) + vessels
        channel += rng.uniform(-0.8, 0.7) * (blur(channel, 1.5, grid) - channel)
        channel *= np.exp(rng.uniform(0, BIAS) * random_field(rng, axes, 60))
        changed.append(np.abs(channel + rng.normal(0, rng.uniform(*NOISE), grid.shape)) * kept)
    return np.stack(changed).astype(np.float32)
