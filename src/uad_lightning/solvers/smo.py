"""Sequential minimal optimisation for the one-class SVM's dual.

    minimise ½ αᵀKα  subject to  0 ≤ α ≤ 1/(νn)  and  Σα = 1

Each step moves weight between two points. At first they are the most violating pair, which is cheap to find and settles
most problems. A problem that lasts longer goes on with LIBSVM's second-order rule, which needs fewer steps.

Inside, α is scaled so that its upper bound is 1, and K − 1 stands for K. That changes no solution, and keeps a problem
whose kernel values are all close to 1 as accurate as any other. Kernel rows are computed when first needed.
"""

import math
from typing import NamedTuple

import numpy as np

from uad_lightning.compiled.jit import inlined, internal
from uad_lightning.compiled.lanes import (
    WIDTH,
    argmax,
    full,
    keep_larger,
    load,
    scratch,
    store,
    total,
    where,
)
from uad_lightning.core.errors import UserError
from uad_lightning.solvers.rbf import fill_row, squared_distances

ROW_CACHE_BYTES = 2**28
MAX_STEPS_PER_POINT = 2000
ACCEPTABLE_GAP = 1e-5
"""A problem that runs out of steps before its tolerance still counts as solved below this gap."""
ON_BOUND = 1e-12

_LEAST_CURVATURE = 1e-100
_PLAIN_STEPS_PER_POINT = 2
_OVERSHOOT = 1.1  # any factor in (0, 2) lowers the objective; a little over 1 damps zigzags


class Workspace(NamedTuple):
    """One thread's memory, reused from problem to problem."""

    columns: np.ndarray  # [d, points]: the caller puts the problem here
    alpha: np.ndarray  # [n], in [0, 1]; NaN in the padding, which so can neither gain nor lose weight
    gradient: np.ndarray  # [n]: (K − 1)α
    rows: np.ndarray  # [slots, n]: cached rows of K − 1
    slots: np.ndarray  # [n + 1]: where each point's row is, or −1; then the number of slots in use
    centre: np.ndarray  # [d, 1]
    max_steps: int


def workspace(n: int, d: int, points: int) -> Workspace:
    """Memory for problems that consist of the first `n` of `points` columns."""
    rows = scratch(max(2, min(n + 2, ROW_CACHE_BYTES // (8 * n))), n)
    slots = np.empty(n + 1, np.intp)
    return Workspace(scratch(d, points), scratch(n), scratch(n), rows, slots, np.empty((d, 1)), MAX_STEPS_PER_POINT * n)


def check_nu(nu: float) -> None:
    if not 0 < nu <= 1:
        raise ValueError(f"nu must lie in (0, 1], but is {nu}.")


def check_converged(gaps: np.ndarray, method: str = "one-class SVM", remedy: str = "another nu") -> None:
    """Raise unless `solve` succeeded for every problem. A NaN gap marks one that was not attempted."""
    if (failed := gaps > ACCEPTABLE_GAP).any():
        raise UserError(
            f"The {method} did not converge for {failed.sum()} of {len(gaps)} problems: the largest relative gap is "
            f"{gaps[failed].max():.1e}, and {ACCEPTABLE_GAP:.0e} is needed. Try {remedy}, or fewer samples."
        )


@inlined
def _reserve_rows(rows: np.ndarray, slots: np.ndarray, n: int, forget: bool) -> None:
    """Make sure that two more rows fit in the cache, by emptying it if need be."""
    if forget or slots[n] + 2 > len(rows):
        for i in range(n):
            slots[i] = -1
        slots[n] = 0


@inlined
def _row(columns: np.ndarray, rows: np.ndarray, slots: np.ndarray, n: int, i: int, gamma: float) -> int:
    """Where row `i` of K − 1 starts in `rows.flat`."""
    if slots[i] < 0:
        slots[i] = slots[n]
        slots[n] += 1
        fill_row(columns, n, i, gamma, rows, slots[i])
    return slots[i] * rows.shape[1]


@internal
def begin(work: Workspace, n: int) -> None:
    """Forget the last problem, clear `work.alpha`, and put the distances from the centre in `work.gradient`."""
    columns, alpha, gradient, rows, slots, centre, _ = work
    _reserve_rows(rows, slots, n, True)
    for k in range(len(columns)):
        sums = full(0.0)
        for start in range(0, n, WIDTH):
            sums = sums + load(columns, k * columns.shape[1] + start)
        centre[k, 0] = total(sums) / len(alpha)
    for i in range(len(alpha)):
        alpha[i] = 0.0 if i < n else math.nan
    for start in range(0, n, WIDTH):
        store(gradient, start, squared_distances(columns, start, centre, 0))


@internal
def give_to_farthest(alpha: np.ndarray, distances: np.ndarray, n: int, mass: float) -> None:
    """Share `mass` among the farthest points that have none, which are the likeliest support vectors."""
    while mass > 0:
        best, starts = full(-1.0), full(0.0)
        for start in range(0, n, WIDTH):
            unused = where(load(alpha, start) == 0.0, load(distances, start), -1.0)
            best, starts = keep_larger(best, starts, unused, start)
        alpha[argmax(best, starts)[0]] = min(mass, 1.0)
        mass -= 1.0


@internal
def set_gradient(work: Workspace, n: int, gamma: float) -> None:
    columns, alpha, gradient, rows, slots, _, _ = work
    for start in range(0, n, WIDTH):
        store(gradient, start, full(0.0))
    for i in range(n):
        if alpha[i] > 0:
            _reserve_rows(rows, slots, n, False)
            row = _row(columns, rows, slots, n, i, gamma)
            for start in range(0, n, WIDTH):
                store(gradient, start, load(gradient, start) + load(rows, row + start) * alpha[i])


@inlined
def _best_donor(alpha: np.ndarray, gradient: np.ndarray, rows: np.ndarray, n: int, row: int, depth: float) -> int:
    """The point whose weight lowers the objective most by moving to the point with this `row` and gradient −`depth`."""
    best, starts = full(-1.0), full(0.0)
    for start in range(0, n, WIDTH):
        excess = where(load(alpha, start) > 0.0, load(gradient, start) + depth, 0.0)
        gain = excess * excess / (_LEAST_CURVATURE - load(rows, row + start))
        best, starts = keep_larger(best, starts, where(excess > 0.0, gain, -1.0), start)
    return argmax(best, starts)[0]


@inlined
def descend(
    work: Workspace, alpha: np.ndarray, unit: float, n: int, gamma: float, tolerance: float, steps: int, plain: int
) -> tuple[float, int]:
    """Make pairwise updates to `alpha` until the relative gap is within `tolerance` or the steps run out.

    `alpha` enters `work.gradient` multiplied by `unit`. Steps are counted on from `steps`, and those up to `plain` take
    the most violating pair. Returns the gap and the new count.
    """
    columns, _, gradient, rows, slots, _, max_steps = work
    step, row_i, row_j = 0.0, 0, 0  # an empty step, on a row that `set_gradient` has filled
    while True:
        # One pass brings the gradient up to date and finds the pair that violates the optimality conditions most:
        # i lies farthest outside of the points that can gain weight, and j farthest inside of those that can lose it.
        outer, outer_starts, inner, inner_starts = full(-math.inf), full(0.0), full(-math.inf), full(0.0)
        for start in range(0, n, WIDTH):
            slopes = load(gradient, start) + (load(rows, row_i + start) - load(rows, row_j + start)) * step
            store(gradient, start, slopes)
            can_gain, can_lose = load(alpha, start) < 1.0, load(alpha, start) > 0.0
            outer, outer_starts = keep_larger(outer, outer_starts, where(can_gain, 0.0 - slopes, -math.inf), start)
            inner, inner_starts = keep_larger(inner, inner_starts, where(can_lose, slopes, -math.inf), start)
        i, depth = argmax(outer, outer_starts)
        j, height = argmax(inner, inner_starts)
        gap = height + depth
        if not (gap > 0 and depth > 0):
            return 0.0, steps
        if gap <= tolerance * depth or steps == max_steps:
            return gap / depth, steps
        steps += 1

        _reserve_rows(rows, slots, n, False)
        row_i = _row(columns, rows, slots, n, i, gamma)
        if steps > plain:
            j = _best_donor(alpha, gradient, rows, n, row_i, depth)
        row_j = _row(columns, rows, slots, n, j, gamma)
        curvature = _LEAST_CURVATURE - 2 * rows[slots[i], j]
        step = min(_OVERSHOOT * (gradient[j] + depth) / (curvature * unit), 1 - alpha[i], alpha[j])
        alpha[i] += step
        alpha[j] -= step
        step *= unit


@internal
def _boundary(alpha: np.ndarray, gradient: np.ndarray, n: int, shares: np.ndarray) -> float:
    """The gradient's value on the boundary, as a mean whose weights are written to `shares`."""
    free, outside, inside = 0, -1, -1
    for i in range(n):
        shares[i] = 1.0 if ON_BOUND < alpha[i] < 1 - ON_BOUND else 0.0
        free += int(shares[i])
    if free == 0:
        for i in range(n):
            if alpha[i] > 0.5 and (outside < 0 or gradient[i] > gradient[outside]):
                outside = i
            if alpha[i] < 0.5 and (inside < 0 or gradient[i] < gradient[inside]):
                inside = i
        shares[outside] = 1.0
        shares[outside if inside < 0 else inside] = 1.0
    each, level = 1 / (free if free else 1 if inside < 0 else 2), 0.0
    for i in range(n):
        shares[i] *= each
        level += shares[i] * gradient[i]
    return level


@internal
def solve(
    work: Workspace, gamma: float, nu: float, tolerance: float, weights: np.ndarray, shares: np.ndarray
) -> tuple[float, float, bool]:
    """Solve the problem in `work.columns`, which must be finite, and write α to `weights` `[n]`.

    ρ is the mean of Kα over the free support vectors. Without any, it is the middle of its feasible interval, or that
    interval's finite end if ν = 1. Either way ρ = sᵀKα, and s is written to `shares` `[n]`.

    Returns ρ − 1; the largest violation of the optimality conditions, relative to 1 − ρ; and whether any α is free.
    """
    n, alpha = len(weights), work.alpha
    mass = max(nu * n, 1.0)  # below 1 the upper bound is out of reach, so the problem stays the same
    begin(work, n)
    give_to_farthest(alpha, work.gradient, n, mass)
    set_gradient(work, n, gamma)
    gap, _ = descend(work, alpha, 1.0, n, gamma, tolerance, 0, _PLAIN_STEPS_PER_POINT * n)
    level = _boundary(alpha, work.gradient, n, shares)
    any_free = False
    for i in range(n):
        weights[i] = alpha[i] / mass if alpha[i] > ON_BOUND else 0.0
        any_free |= (alpha[i] > ON_BOUND) & (alpha[i] < 1 - ON_BOUND)
    return level / mass, gap, any_free
