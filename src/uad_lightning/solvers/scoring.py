"""The compiled loop that scores queries against stored support vectors.

Every query takes the same path, alone, so its score is the same to the bit however the work is batched or split.
"""

import math

import numpy as np

from uad_lightning.compiled.jit import compiled, inlined
from uad_lightning.compiled.lanes import WIDTH, full, largest, load, maximum, store, total
from uad_lightning.solvers.rbf import exp_minus, squared_distances, transpose

_UNDERFLOW = 1e-200
_LARGEST_SCORE = float(np.finfo(np.float32).max)


@inlined
def _kernel_sum(exponents: np.ndarray, alpha: np.ndarray, count: int, shift: float) -> float:
    sums = full(0.0)
    for start in range(0, count, WIDTH):
        sums = sums + load(alpha, start) * exp_minus(load(exponents, start) - shift, 0.0)
    return total(sums)


@inlined
def _log_ratio(exponents: np.ndarray, alpha: np.ndarray, count: int, rho: float, kernel_sum: float) -> float:
    shift = 0.0
    if kernel_sum < _UNDERFLOW:
        nearest = full(-math.inf)
        for start in range(0, count, WIDTH):
            nearest = maximum(load(exponents, start), nearest)
        shift = largest(nearest)
        kernel_sum = _kernel_sum(exponents, alpha, count, shift)
    return min(math.log(rho / kernel_sum) - shift, _LARGEST_SCORE)


@compiled
def score(
    vectors: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    gamma: np.ndarray,
    rho: np.ndarray,
    queries: np.ndarray,
    logarithmic: bool,
    columns: np.ndarray,
    alpha: np.ndarray,
    exponents: np.ndarray,
    query: np.ndarray,
    scores: np.ndarray,
) -> bool:
    """Fill `scores` `[problems, m]` for `queries` `[problems, m, d]`. Returns whether they were all finite.

    `columns` `[d, s]`, `alpha` `[s]`, `exponents` `[s]` and `query` `[d, 1]` are scratch for s support vectors.
    """
    for p in range(len(queries)):
        first, count = offsets[p], offsets[p + 1] - offsets[p]
        transpose(vectors, first, count, columns)
        store(alpha, (count - 1) // WIDTH * WIDTH, full(0.0))
        for j in range(count):
            alpha[j] = weights[first + j]
        for q in range(queries.shape[1]):
            for k in range(queries.shape[2]):
                query[k, 0] = queries[p, q, k]
            for start in range(0, count, WIDTH):
                store(exponents, start, squared_distances(columns, start, query, 0) * -gamma[p])
            if not exponents[0] > -math.inf:
                return False
            kernel_sum = _kernel_sum(exponents, alpha, count, 0.0)
            if logarithmic:
                scores[p, q] = _log_ratio(exponents, alpha, count, rho[p], kernel_sum)
            else:
                scores[p, q] = kernel_sum - rho[p]
    return True
