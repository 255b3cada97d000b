"""JeanZAD's one-class SVM term, differentiable through the SVM's solution."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from uad_lightning.compiled.lanes import scratch
from uad_lightning.solvers import implicit, smo

MIN_VARIANCE = 1e-8
"""Latents that vary less are not magnified further, so that rounding noise does not become a huge gradient."""

_TOLERANCES = {torch.float32: 1e-8, torch.float64: 1e-13}
_DIAGNOSTICS = ("support_share", "outside_share", "rho")


@dataclass(frozen=True, eq=False)
class HingeResult:
    """`loss` is `[groups, n − n//2]`. Train on its `mean`, whose gradient needs nothing more from a GPU.

    The `diagnostics` are detached scalars, each a mean over the groups:

    - `support_share`: of the first half, the share with α > 0;
    - `outside_share`: of the second half, the share with a loss;
    - `rho`.
    """

    loss: Tensor
    mean: Tensor
    diagnostics: dict[str, Tensor]


def ocsvm_hinge(latents: Tensor, nu: float, expander: float = 1.0, standardize: bool = True) -> HingeResult:
    """Fit an SVM to the first n//2 latents of each group, and give max(0, ρ − Σⱼαⱼk(zⱼ, zᵢ)) for each other latent zᵢ.

    The work is done in float64 on the CPU. Results are on the latents' device, in float32 unless those are float64.
    A group that holds NaN or infinity has NaN as its loss and its gradient. There is no second derivative.

    Args:
        latents: `[groups, n, d]`, with n ≥ 2.
        nu: the SVM's ν, in (0, 1].
        expander: β₁, which changes the gradient but not the value. The first half gets β₁ times its gradient, through
            the kernel, α*, ρ* and the standardisation. The second half gets β₂ = 1 − β₁ times its own: the compactor.
        standardize: divide each dimension by the first half's deviation (without Bessel's correction), so that
            shrinking the latents gains nothing. γ is "scale" for the first half after that, and has no gradient.
    """
    if latents.ndim != 3 or latents.shape[1] < 2 or 0 in latents.shape:
        raise ValueError(f"latents must have shape [groups ≥ 1, n ≥ 2, d ≥ 1], but have {list(latents.shape)}.")
    smo.check_nu(nu)
    if not 0 <= expander <= 1:
        raise ValueError(f"expander must lie in [0, 1], but is {expander}.")
    packed, mean = _Hinge.apply(latents, float(nu), float(expander), standardize)
    count = len(_DIAGNOSTICS)
    diagnostics = dict(zip(_DIAGNOSTICS, packed.detach()[:count].clone(), strict=True))
    return HingeResult(packed[count:].view(len(latents), -1), mean, diagnostics)


class _Hinge(torch.autograd.Function):
    """Returns the diagnostics and then the losses in one vector, so that one copy takes them to a GPU; and the mean."""

    @staticmethod
    @np.errstate(invalid="ignore", over="ignore")
    def forward(ctx: Any, latents: Tensor, nu: float, expander: float, standardize: bool) -> tuple[Tensor, Tensor]:
        groups, n, d = latents.shape
        h, dtype = n // 2, torch.promote_types(latents.dtype, torch.float32)
        points = np.array(latents.detach().cpu().to(dtype).numpy(), np.float64, order="C")
        ctx.variance = None
        if standardize:
            points -= np.einsum("gnd->gd", points[:, :h])[:, None] / h
            ctx.variance = np.einsum("gnd,gnd->gd", points[:, :h], points[:, :h])[:, None] / h
            points *= _inverse_deviation(ctx.variance)

        weights, shares = np.zeros((2, groups, h))
        gamma, rho, gaps = np.full((3, groups), np.nan)
        found = implicit.Solutions(weights, shares, gamma, rho, gaps, np.zeros(groups, bool))
        margins = np.full((groups, n - h), np.nan)
        max_gamma = 1 / d if standardize else 1 / (d * MIN_VARIANCE)
        implicit.forward(
            points, nu, _TOLERANCES[dtype], max_gamma, smo.workspace(h, d, n), scratch(1, n), found, margins
        )
        smo.check_converged(gaps)

        ctx.points, ctx.found, ctx.outside = points, found, margins > 0
        ctx.expander, ctx.dtype, ctx.tolerance = expander, latents.dtype, _TOLERANCES[dtype]
        ctx.set_materialize_grads(False)
        diagnostics = [(found.weights > 0).mean(), ctx.outside.mean(), rho.mean()]
        values = torch.from_numpy(np.concatenate([diagnostics, np.maximum(margins, 0).ravel()]))
        packed = values.to(latents.device, dtype, non_blocking=True)
        return packed, packed[len(diagnostics) :].mean()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, packed: Tensor | None, mean: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        parts = []
        if packed is not None:
            weights = packed.cpu().numpy()[len(_DIAGNOSTICS) :].astype(np.float64).reshape(ctx.outside.shape)
            parts.append(_gradient(ctx, weights).to(packed, non_blocking=True))
        if mean is not None:
            parts.append(mean * _gradient(ctx, 1 / ctx.outside.size).to(mean, non_blocking=True))
        return sum(parts[1:], parts[0]).to(ctx.dtype) if parts else None, None, None, None


@np.errstate(invalid="ignore", over="ignore")
def _gradient(ctx: Any, weights: np.ndarray | float) -> Tensor:
    """That of the losses' weighted sum, with respect to the latents. It is on the CPU."""
    points, found = ctx.points, ctx.found
    _, n, d = points.shape
    h, upstream = n // 2, weights * ctx.outside
    pulls = np.concatenate([upstream.sum(1, keepdims=True) * found.shares, -upstream], axis=1)

    most = max(1, np.count_nonzero(found.shares, axis=1).max())
    memory = scratch(d, n), scratch(most, n), np.empty((most, most)), np.empty(most, np.intp)
    gradient = np.zeros_like(points)
    # The solver has not settled α along directions that are flatter than its tolerance, so that is the ridge.
    implicit.backward(points, found, ctx.tolerance, *memory, pulls, gradient)

    if ctx.variance is not None:  # the mean has no gradient, as distances do not depend on it
        stretch = np.einsum("gnd,gnd->gd", gradient, points)[:, None] * (ctx.variance > MIN_VARIANCE)
        gradient[:, :h] -= stretch / h * points[:, :h]
        gradient *= _inverse_deviation(ctx.variance)
    gradient[:, :h] *= ctx.expander
    gradient[:, h:] *= 1 - ctx.expander
    gradient[np.isnan(found.gamma)] = np.nan
    return torch.from_numpy(gradient)


def _inverse_deviation(variance: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(np.maximum(variance, MIN_VARIANCE))
