"""Smooth multiplicative fields, as polynomials in the log domain."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

Passes = Sequence[tuple[float, float]]
"""For each pass, its highest degree, and the distance from the last fit at which a log ratio counts a quarter."""

STIFF_FIRST: Passes = ((1, 0.3), (1, 0.15), (2, 0.15), (2, 0.12), (2, 0.1), *[(math.inf, 0.1)] * 3)
"""A large lesion drops out while the field is still too stiff to follow it."""
FORMAT_1_PASSES: Passes = tuple((math.inf, scale) for scale in (0.5, 0.3, 0.2, 0.15, 0.12, 0.1, 0.1, 0.1))
LESION_SIDE = 0.7
"""Ratios on the side where a channel shows lesions drop out at this share of the distance."""
ENVELOPE, ENVELOPE_PASSES = 0.8, 25
MAX_LOG_FIELD = 2.0


class Polynomials:
    """Fields of a total `degree` on a grid of `shape`, fitted at the indices `voxels` `[m, 3]`. Degree 0 is a gain."""

    def __init__(self, shape: Sequence[int], voxels: Tensor, degree: int) -> None:
        powers = torch.arange(degree + 1, device=voxels.device)
        self._axes = [torch.linspace(-1, 1, side, device=voxels.device)[:, None] ** powers for side in shape]
        terms = sorted((term for term in product(range(degree + 1), repeat=3) if sum(term) <= degree), key=sum)
        self._degrees = list(map(sum, terms))
        self._terms = torch.tensor(terms, device=voxels.device).T
        z, y, x = (axis[at][:, term] for axis, at, term in zip(self._axes, voxels.T, self._terms, strict=True))
        self._basis = (z * y * x).double()

    def through(self, ratios: Tensor, weights: Tensor, passes: Passes, lesion_sign: float = 0) -> Tensor:
        """The coefficients of the field that most positive `ratios` `[m]` follow. Darker lesions have the sign -1."""
        values = ratios.double().log()
        errors = values - values.median()
        for degree, scale in passes:
            distances = torch.where(errors * lesion_sign > 0, errors / LESION_SIDE, errors) / scale
            coefficients, errors = self._solve(values, weights / (1 + distances**2) ** 2, degree)
        return coefficients

    def above(self, levels: Tensor) -> Tensor:
        """The coefficients of the field that has the share `ENVELOPE` of the positive `levels` `[m]` below it."""
        values = levels.double().log()
        errors = values - values.median()
        for _ in range(ENVELOPE_PASSES):
            weights = torch.where(errors > 0, ENVELOPE, 1 - ENVELOPE) / errors.abs().clamp(min=0.01)
            coefficients, errors = self._solve(values, weights)
        return coefficients

    def at_voxels(self, coefficients: Tensor) -> Tensor:
        """A field's values `[m]` where it was fitted."""
        return (self._basis @ coefficients).float().clamp(-MAX_LOG_FIELD, MAX_LOG_FIELD).exp()

    def field(self, coefficients: Tensor) -> Tensor:
        """A whole field `[z, y, x]`."""
        cube = self._axes[0].new_zeros([self._axes[0].shape[1]] * 3)
        cube[tuple(self._terms)] = coefficients.float()
        return torch.einsum("ijk,zi,yj,xk->zyx", cube, *self._axes).clamp(-MAX_LOG_FIELD, MAX_LOG_FIELD).exp()

    def _solve(self, values: Tensor, weights: Tensor, degree: float = math.inf) -> tuple[Tensor, Tensor]:
        basis = self._basis[:, : bisect_right(self._degrees, degree)]
        weighted = basis.T * (weights / weights.sum())
        # The ridge settles terms that a thin volume cannot tell apart.
        normal = weighted @ basis + 1e-9 * torch.eye(len(weighted), device=values.device)
        coefficients = torch.linalg.solve(normal, weighted @ values)
        return coefficients, values - basis @ coefficients
