"""The calls that estimate transforms and bias fields: into SimpleITK, and into ANTs for a warp.

They are given arrays on one grid of cubic voxels, with no origin or direction. Their coordinates are then millimetres
along our z, y and x, and results are turned into RAS+ here, so ITK's LPS convention never comes into play.
"""

import math
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
from nibabel.affines import from_matvec

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.processes.threads import stop_if_abandoned
from uad_lightning.registration import extras, itk
from uad_lightning.registration.sampling import Image, Warp

SEED = 1
HISTOGRAM_BINS = 32
MIN_SIDE = 15
"""A level of the pyramid that leaves fewer voxels than this along an axis is skipped."""
LINEAR_SAMPLES = {4: 6_000, 2: 20_000, 1: 80_000}
SYN_ITERATIONS = {4: 60, 2: 30, 1: 3}
"""By shrink factor."""
FIRST_STEP, LAST_STEP, STEP_DECAY, MAX_STEPS = 0.15, 0.005, 0.6, 100
"""A linear stage's steps, in voxels of its level. They shrink each time that the descent turns back."""
LEVER_MM = 40.0
"""About how far a unit of a matrix's entry, or a radian, moves a point of the brain."""
N4_ITERATIONS = [30, 30, 20]
"""Each level halves the spline's cells. With a fourth they are small enough to absorb large lesions."""


def bias_field(image: Image, mask: np.ndarray) -> np.ndarray:
    """N4's multiplicative field `[z, y, x]` (Tustison et al. 2010), fitted to the positive voxels of `mask`."""
    inside = mask & (image.data > 0)
    if not inside.any():
        raise UserError("it has no positive voxel in the brain, as bias correction needs. Turn bias_correction off.")
    scaled = itk.to_image(image.data / np.median(image.data[inside]), image.grid.voxel_size)
    n4 = itk.library().N4BiasFieldCorrectionImageFilter()
    n4.SetMaximumNumberOfIterations(N4_ITERATIONS)
    n4.SetConvergenceThreshold(1e-4)
    try:
        n4.Execute(scaled, itk.to_image(inside, image.grid.voxel_size))
        values = np.exp(itk.to_array(n4.GetLogBiasFieldAsImage(scaled)))
    except RuntimeError:
        values = None
    if values is None or not np.isfinite(values).all():
        raise UserError("N4 could not estimate its bias field. Check the scan, or turn bias_correction off.")
    # Far from the brain nothing holds the spline down.
    return values.clip(values[inside].min(), values[inside].max()) / np.median(values[inside])


def linear(fixed: Image, moving: np.ndarray, mask: np.ndarray, kind: Literal["Rigid", "Affine"]) -> np.ndarray:
    """The 4×4 world matrix from points of `fixed` to those of `moving`, by mutual information inside `mask`."""
    sitk, size = itk.library(), fixed.grid.voxel_size
    first, second, region = (itk.to_image(data, size) for data in (fixed.data, moving, mask))
    centre = size * np.subtract(fixed.grid.shape, 1) / 2
    transform = sitk.AffineTransform(3) if kind == "Affine" else sitk.Euler3DTransform()
    transform.SetCenter(centre.tolist())
    for shrink, samples in _levels(LINEAR_SAMPLES, fixed.grid).items():
        stop_if_abandoned()
        method, voxel = sitk.ImageRegistrationMethod(), shrink * float(size.min())
        method.SetShrinkFactorsPerLevel([shrink])
        method.SetSmoothingSigmasPerLevel([shrink // 2 * float(size.min())])
        method.SetInterpolator(sitk.sitkLinear)
        method.SetMetricAsMattesMutualInformation(HISTOGRAM_BINS)
        if not mask.all():
            method.SetMetricFixedMask(region)
        method.SetMetricSamplingStrategy(method.REGULAR)
        method.SetMetricSamplingPercentage(_share(samples, mask, shrink), SEED)
        # The gradient is needed at the samples alone, and filtering whole images would take most of the time.
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetOptimizerAsRegularStepGradientDescent(FIRST_STEP * voxel, LAST_STEP * voxel, MAX_STEPS, STEP_DECAY, 0)
        method.SetOptimizerScales([LEVER_MM**2] * (transform.GetNumberOfParameters() - 3) + [1] * 3)
        method.SetInitialTransform(transform, inPlace=True)
        try:
            method.Execute(first, second)
        except RuntimeError as error:
            raise _no_overlap() from error
    turn, frame = np.reshape(transform.GetMatrix(), (3, 3)), _frame(fixed.grid)
    return frame @ from_matvec(turn, transform.GetTranslation() + centre - turn @ centre) @ np.linalg.inv(frame)


def nonlinear(fixed: Image, moving: np.ndarray, mask: np.ndarray) -> tuple[Warp, ...]:
    """SyN (Avants et al. 2008): the warp from points of `fixed` to those of `moving`, and its inverse."""
    ants, levels = extras.load("ants"), _levels(SYN_ITERATIONS, fixed.grid)
    spacing = fixed.grid.voxel_size.tolist()
    images: list[Any] = [
        ants.from_numpy(np.array(data, np.float32), spacing=spacing) for data in (fixed.data, moving, mask)
    ]
    images[2] = images[2].clone("unsigned char")  # ANTs takes a mask's memory for bytes, whatever its type
    first, second, region = map(ants.internal.get_pointer_string, images)
    with TemporaryDirectory() as folder:
        prefix = str(Path(folder) / "stage")
        options = {
            "dimensionality": 3,
            "initial-moving-transform": f"[{first},{second},0]",
            "metric": f"Mattes[{first},{second},1,{HISTOGRAM_BINS},None]",
            "transform": "SyN[0.2,3,0]",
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
            raise _no_overlap() from error
        fields = [ants.image_read(f"{prefix}1{name}.nii.gz").numpy() for name in ("Warp", "InverseWarp")]
    axes = _frame(fixed.grid)[:3, :3].astype(np.float32)
    return tuple(Warp(np.einsum("ij,zyxj->izyx", axes, field, order="C"), fixed.grid) for field in fields)


def _share(samples: int, mask: np.ndarray, shrink: int) -> float:
    """ITK takes every nth voxel. An n that shares a factor with the length of its rows would skip whole slices."""
    wanted = max(1, round(np.count_nonzero(mask) / shrink**3 / samples))
    stride = next(n for n in count(wanted) if math.gcd(n, max(1, len(mask) // shrink)) == 1)
    return min(1.0, 1 / (stride - 0.5))  # ITK rounds the inverse up.


def _no_overlap() -> UserError:
    return UserError("the registration found no overlap to work on. Check that the scan shows a brain.")


def _levels(settings: dict[int, int], grid: Grid) -> dict[int, int]:
    return {shrink: value for shrink, value in settings.items() if shrink == 1 or min(grid.shape) >= MIN_SIDE * shrink}


def _frame(grid: Grid) -> np.ndarray:
    """The matrix from ITK's coordinates to the world."""
    return grid.affine / np.append(grid.voxel_size, 1)
