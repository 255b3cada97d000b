"""The calls into ANTs, which estimates transforms and bias fields but neither reads nor resamples the user's images.

It is given arrays on one grid of cubic voxels, with no origin or direction. Its coordinates are then millimetres along
our z, y and x, and results are turned into RAS+ here, so ITK's LPS convention never comes into play.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.registration import extras
from uad_lightning.registration.sampling import Image, Warp

SEED = 1
HISTOGRAM_BINS = 32
SAMPLES, MAX_SHARE = 80_000, 0.2
"""The most voxels that a linear stage compares at its finest level, as a number and as a share."""
MIN_SIDE = 15
"""A level of the pyramid that leaves fewer voxels than this along an axis is skipped."""
LINEAR_ITERATIONS = {4: 200, 2: 100, 1: 25}
SYN_ITERATIONS = {4: 60, 2: 30, 1: 3}
"""By shrink factor."""
N4_ITERATIONS = [30, 30, 20]
"""Each level halves the spline's cells. With a fourth they are small enough to absorb large lesions."""


def bias_field(image: Image, mask: np.ndarray) -> np.ndarray:
    """N4's multiplicative field `[z, y, x]` (Tustison et al. 2010), fitted to the positive voxels of `mask`."""
    inside = mask & (image.data > 0)
    if not inside.any():
        raise UserError("it has no positive voxel in the brain, as bias correction needs. Turn bias_correction off.")
    scaled = _to_ants(image.data / np.median(image.data[inside]), image.grid)
    field = extras.load("ants").n4_bias_field_correction(
        scaled,
        _to_ants(inside, image.grid),
        shrink_factor=1,
        convergence={"iters": N4_ITERATIONS, "tol": 1e-4},
        return_bias_field=True,
    )
    values = field.numpy()
    # antspyx ignores N4's exit status. The "field" is then the image itself, and dividing by it would erase the scan.
    if np.array_equal(values, scaled.numpy()) or not (values[inside] > 0).all() or not np.isfinite(values).all():
        raise UserError("N4 could not estimate its bias field. Check the scan, or turn bias_correction off.")
    # Far from the brain nothing holds the spline down.
    return values.clip(values[inside].min(), values[inside].max()) / np.median(values[inside])


def linear(fixed: Image, moving: np.ndarray, mask: np.ndarray, kind: Literal["Rigid", "Affine"]) -> np.ndarray:
    """The 4×4 world matrix from points of `fixed` to those of `moving`, by mutual information inside `mask`."""
    ants = extras.load("ants")
    levels = _levels(LINEAR_ITERATIONS, fixed.grid)
    sampling = f"Regular,{min(MAX_SHARE, SAMPLES / np.count_nonzero(mask)):.4f}"
    with _registered(fixed, moving, mask, f"{kind}[0.1]", levels, sampling) as prefix:
        transform = ants.read_transform(f"{prefix}0GenericAffine.mat")
    parameters, centre = np.array(transform.parameters, np.float64), transform.fixed_parameters
    matrix = np.eye(4)
    matrix[:3, :3] = parameters[:9].reshape(3, 3)
    matrix[:3, 3] = parameters[9:] + centre - matrix[:3, :3] @ centre
    frame = _frame(fixed.grid)
    return frame @ matrix @ np.linalg.inv(frame)


def nonlinear(fixed: Image, moving: np.ndarray, mask: np.ndarray) -> tuple[Warp, ...]:
    """SyN (Avants et al. 2008): the warp from points of `fixed` to those of `moving`, and its inverse."""
    ants = extras.load("ants")
    with _registered(fixed, moving, mask, "SyN[0.2,3,0]", _levels(SYN_ITERATIONS, fixed.grid), "None") as prefix:
        fields = [ants.image_read(f"{prefix}1{name}.nii.gz").numpy() for name in ("Warp", "InverseWarp")]
    axes = _frame(fixed.grid)[:3, :3].astype(np.float32)
    return tuple(Warp(np.einsum("ij,zyxj->izyx", axes, field, order="C"), fixed.grid) for field in fields)


@contextmanager
def _registered(
    fixed: Image, moving: np.ndarray, mask: np.ndarray, transform: str, levels: dict[int, int], sampling: str
) -> Iterator[str]:
    """Run one stage, and yield the prefix of its output files."""
    ants = extras.load("ants")
    images = [_to_ants(data, fixed.grid) for data in (fixed.data, moving, mask)]
    images[2] = images[2].clone("unsigned char")  # ANTs takes a mask's memory for bytes, whatever its type
    first, second, region = map(ants.internal.get_pointer_string, images)
    with TemporaryDirectory() as folder:
        prefix = str(Path(folder) / "stage")
        options = {
            "dimensionality": 3,
            # Starting from the centre of the image makes rotations turn about it, and not about a corner.
            "initial-moving-transform": f"[{first},{second},0]",
            "metric": f"Mattes[{first},{second},1,{HISTOGRAM_BINS},{sampling}]",
            "transform": transform,
            "convergence": f"[{'x'.join(map(str, levels.values()))},1e-6,10]",
            "shrink-factors": "x".join(map(str, levels)),
            "smoothing-sigmas": "x".join(str(shrink // 2) for shrink in levels),
            "masks": f"[{region},NA]",
            "collapse-output-transforms": 1,
            "float": 1,
            "random-seed": SEED,
            "output": prefix,
        }
        try:
            ants.registration([word for name, value in options.items() for word in (f"--{name}", str(value))], None)
        except RuntimeError as error:
            raise UserError(
                f"ANTs found no overlap to work on ({error}). Check that the scan shows a brain."
            ) from error
        yield prefix


def _levels(iterations: dict[int, int], grid: Grid) -> dict[int, int]:
    return {
        shrink: count for shrink, count in iterations.items() if shrink == 1 or min(grid.shape) >= MIN_SIDE * shrink
    }


def _to_ants(data: np.ndarray, grid: Grid) -> Any:
    return extras.load("ants").from_numpy(np.array(data, np.float32), spacing=grid.voxel_size.tolist())


def _frame(grid: Grid) -> np.ndarray:
    """The matrix from ANTs' coordinates to the world."""
    return grid.affine / np.append(grid.voxel_size, 1)
