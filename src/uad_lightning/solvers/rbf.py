"""The RBF kernel k(x, y) = exp(−γ‖x − y‖²), between one point and a block of others.

Points are held as `columns`, float64 `[d, padded n]`. Distances come from differences, so an offset costs no accuracy.
"""

import math

import numpy as np

from uad_lightning.compiled.jit import inlined, internal, reduction
from uad_lightning.compiled.lanes import WIDTH, Lanes, full, load, maximum, power_of_two, store

_LOG_2 = math.log(2)
_LOWEST_EXPONENT = -600.0
_ROUNDER = 1.5 * 2.0**52 + 1023
"""Adding this rounds a float to an integer, and leaves that integer plus the exponent bias in the lowest bits."""
_TAYLOR = np.array([1 / math.factorial(power) for power in range(11, 0, -1)])


@inlined
def exp_minus(x: Lanes, constant: float) -> Lanes:
    """exp(x) − `constant` for x ≤ 0, to about 1e-14. With a constant of 1 it is as accurate near 0 as `expm1`."""
    x = maximum(x, full(_LOWEST_EXPONENT))
    biased = x * (1 / _LOG_2) + _ROUNDER
    rest = x - (biased - _ROUNDER) * _LOG_2
    series = full(_TAYLOR[0])
    for term in range(1, len(_TAYLOR)):
        series = series * rest + _TAYLOR[term]
    scale = power_of_two(biased)
    return scale * rest * series + (scale - constant)


@reduction
def scale_gamma(points: np.ndarray, n: int) -> float:
    """scikit-learn's γ = "scale" for `points[:n]`: 1 / (d · variance), or 1 without variance. NaN if not finite."""
    values, count = points.reshape(-1), n * points.shape[1]
    origin, mean, variance = np.float64(values[0]), 0.0, 0.0
    for k in range(count):
        mean += values[k] - origin
    mean = origin + mean / count
    for k in range(count):
        variance += (values[k] - mean) * (values[k] - mean)
    if not variance < math.inf:
        return math.nan
    return n / variance if variance > 0 else 1.0


@inlined
def transpose(points: np.ndarray, first: int, n: int, columns: np.ndarray) -> None:
    """Write `points[first : first + n]` to `columns`. Copies of the last point fill up its block."""
    for start in range(0, n, WIDTH):
        for k in range(points.shape[1]):
            for lane in range(WIDTH):
                columns[k, np.uintp(start + lane)] = points[np.uintp(first + min(start + lane, n - 1)), k]


@inlined
def squared_distances(columns: np.ndarray, start: int, others: np.ndarray, i: int) -> Lanes:
    """From the point `others[:, i]` to the block of `columns` at `start`."""
    result = full(0.0)
    for k in range(len(columns)):
        difference = load(columns, k * columns.shape[1] + start) - others[k, np.uintp(i)]
        result = result + difference * difference
    return result


@internal
def fill_row(columns: np.ndarray, n: int, i: int, gamma: float, rows: np.ndarray, row: int) -> None:
    """Write k − 1 between column `i` and the first `n` columns to `rows[row]`. It keeps its digits when k is near 1."""
    at = row * rows.shape[1]
    for start in range(0, n, WIDTH):
        store(rows, at + start, squared_distances(columns, start, columns, i))
    for start in range(at, at + n, WIDTH):
        store(rows, start, exp_minus(load(rows, start) * -gamma, 1.0))
