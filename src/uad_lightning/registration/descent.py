"""Improving a matrix that is nearly right, by least squares."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from nibabel.affines import from_matvec
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

LEVER_MM = 50.0
"""How far from the centre a unit of the matrix's linear part moves a point by 1 mm, as a unit of its shift does."""
STEP_MM, MAX_STEPS = 0.1, 25


def descend(
    residuals: Callable[[np.ndarray], np.ndarray],
    start: np.ndarray,
    centre: np.ndarray,
    rigid: bool = False,
    loss: Literal["linear", "soft_l1"] = "linear",
) -> np.ndarray:
    """The matrix near `start` whose `residuals` are least. It turns, and unless `rigid` stretches, about `centre`."""

    def matrix(parameters: np.ndarray) -> np.ndarray:
        """They count from 1, as scipy's differences and first trust region are relative to their size."""
        change = (parameters[:-3] - 1) / LEVER_MM
        linear = Rotation.from_rotvec(change).as_matrix() if rigid else np.eye(3) + change.reshape(3, 3)
        return start @ from_matvec(linear, centre - linear @ centre + parameters[-3:] - 1)

    ones = np.ones(6 if rigid else 12)
    fit = least_squares(
        lambda parameters: residuals(matrix(parameters)),
        ones,
        diff_step=STEP_MM,
        max_nfev=MAX_STEPS,
        ftol=1e-4,
        loss=loss,
    )
    return matrix(fit.x)
