"""The compiled forward and backward passes of the margins ρ − Σⱼαⱼk(xⱼ, xᵢ), through the SVM's solution.

On the free support vectors F the solution obeys (Kα)_F = ρ1 and Σα = 1, and the other α stay on their bounds. So with
u the gradient of a loss L by the margins,

    dL = Σⱼ αⱼ (Σ_f w_f dk(xⱼ, x_f) − Σᵢ uᵢ dk(xⱼ, xᵢ)),  where  K_FF w = Σᵢ uᵢ k(x_F, xᵢ) + c1  and  Σw = Σu.

If no support vector is free, α is constant and w is Σu times the shares that the points have in ρ.
"""

import math
from typing import NamedTuple

import numpy as np

from uad_lightning.compiled.jit import compiled, internal
from uad_lightning.solvers import smo
from uad_lightning.solvers.rbf import fill_row, scale_gamma, transpose


class Solutions(NamedTuple):
    """What `smo.solve` found for the first h points of each group."""

    weights: np.ndarray  # [groups, h]
    shares: np.ndarray  # [groups, h]
    gamma: np.ndarray  # [groups]
    rho: np.ndarray  # [groups]
    gaps: np.ndarray  # [groups]
    any_free: np.ndarray  # [groups], boolean


@compiled
def forward(
    points: np.ndarray,
    nu: float,
    tolerance: float,
    max_gamma: float,
    work: smo.Workspace,
    row: np.ndarray,
    found: Solutions,
    margins: np.ndarray,
) -> None:
    """Fill `found` and `margins` `[groups, n − h]` for `points` `[groups, n, d]`. `row` `[1, n]` is scratch.

    γ is "scale", but at most `max_gamma`. A group that is not finite is skipped.
    """
    n, h = points.shape[1], found.weights.shape[1]
    for g in range(len(points)):
        if math.isnan(scale_gamma(points[g], n)):
            continue
        gamma = found.gamma[g] = min(scale_gamma(points[g], h), max_gamma)
        transpose(points[g], 0, n, work.columns)
        weights = found.weights[g]
        level, found.gaps[g], found.any_free[g] = smo.solve(work, gamma, nu, tolerance, weights, found.shares[g])
        found.rho[g] = 1 + level
        for i in range(n - h):
            margins[g, i] = level
        for j in range(h):
            if weights[j] > 0:
                fill_row(work.columns, n, j, gamma, row, 0)
                for i in range(n - h):
                    margins[g, i] -= weights[j] * row[0, h + i]


@internal
def _solve_positive(matrix: np.ndarray, vector: np.ndarray, size: int, ridge: float) -> None:
    """Multiply `vector` by (M + ridge·I)⁻¹ in place, by Cholesky. `matrix[:size, :size]` holds M's lower triangle."""
    for a in range(size):
        for b in range(a + 1):
            rest = matrix[a, b]
            for c in range(b):
                rest -= matrix[a, c] * matrix[b, c]
            matrix[a, b] = rest / matrix[b, b] if b < a else math.sqrt(max(rest, 0.0) + ridge)
        for b in range(a):
            vector[a] -= matrix[a, b] * vector[b]
        vector[a] /= matrix[a, a]
    for a in range(size - 1, -1, -1):
        vector[a] /= matrix[a, a]
        for b in range(a):
            vector[b] -= matrix[a, b] * vector[a]


@internal
def _add_response(
    rows: np.ndarray, free: np.ndarray, count: int, ridge: float, system: np.ndarray, pulls: np.ndarray
) -> None:
    """Add to `pulls` the moves of weight within F that make Σₜ pullsₜ k(x_f, xₜ) the same for every f in F.

    F is `free[:count]`, and `rows[:count]` are its rows of K − 1. Each move is from F's last point to another, so the
    sum is kept and the system is positive semi-definite. `ridge` is relative to the largest diagonal entry.
    """
    last, moves, scale = count - 1, system[-1], 0.0
    for a in range(last):
        moves[a] = 0.0
        for t in range(len(pulls)):
            moves[a] += (rows[last, t] - rows[a, t]) * pulls[t]
        for b in range(a + 1):
            system[a, b] = rows[a, free[b]] - rows[last, free[a]] - rows[last, free[b]]
        scale = max(scale, system[a, a])
    if scale > 0:
        _solve_positive(system, moves, last, ridge * scale)
        for a in range(last):
            pulls[free[a]] += moves[a]
            pulls[free[last]] -= moves[a]


@compiled
def backward(
    points: np.ndarray,
    found: Solutions,
    ridge: float,
    columns: np.ndarray,
    rows: np.ndarray,
    system: np.ndarray,
    free: np.ndarray,
    pulls: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Add the gradient by `points` `[groups, n, d]` to `gradient`.

    `pulls` `[groups, n]` comes in as Σu times the shares, then −u, and leaves as w, then −u. With at most s points that
    have a share in ρ, `columns` `[d, n]`, `rows` `[s, n]`, `system` `[s, s]` and `free` `[s]` are scratch.
    """
    n, h = points.shape[1], found.weights.shape[1]
    for g in range(len(points)):
        gamma = found.gamma[g]
        if math.isnan(gamma):
            continue
        transpose(points[g], 0, n, columns)
        if found.any_free[g]:
            count = 0
            for j in range(h):
                if found.shares[g, j] > 0:
                    fill_row(columns, n, j, gamma, rows, count)
                    free[count] = j
                    count += 1
            _add_response(rows, free, count, ridge, system, pulls[g])
        for j in range(h):
            if found.weights[g, j] > 0:
                fill_row(columns, n, j, gamma, rows, 0)
                for t in range(n):
                    if pulls[g, t] != 0:
                        force = 2 * gamma * found.weights[g, j] * pulls[g, t] * (rows[0, t] + 1)
                        for k in range(points.shape[2]):
                            change = force * (points[g, t, k] - points[g, j, k])
                            gradient[g, j, k] += change
                            gradient[g, t, k] -= change
