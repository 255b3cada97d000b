"""Mahalanobis distances from packed whitening matrices.

A covariance LLᵀ is kept as the lower triangle of L⁻¹, row by row, in 16-bit steps of its largest entry. That is a
quarter of the bytes of its float32 inverse, and reading those bytes is most of the time that scoring takes.
"""

import numpy as np
import torch
from torch import Tensor

from uad_lightning.compiled.jit import compiled, reduction, run_all, spans

STEPS = np.iinfo(np.int16).max
ENTRIES_PER_PIECE = 2**23


def pack(covariance: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For positive definite `[problems, d, d]`: int16 `[problems, d(d+1)/2]`, and the size of a step `[problems]`."""
    size = covariance.shape[-1]
    inverse = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), torch.eye(size), upper=False)
    rows, columns = torch.tril_indices(size, size)
    triangle = inverse.mT.flatten(1).index_select(1, columns * size + rows)  # LAPACK's result is in column order
    step = triangle.abs().amax(dim=1, keepdim=True) / STEPS
    return triangle.div_(step).round_().short().numpy(), step[:, 0].numpy()


def distances(mean: np.ndarray, whitening: np.ndarray, step: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """‖L⁻¹(query − mean)‖ `[problems, m]` for `queries` `[problems, m, d]`. Each query is computed alone."""
    (problems, count, size), entries = queries.shape, whitening.shape[1]
    if mean.shape != (problems, size) or whitening.shape != (problems, size * (size + 1) // 2) or len(step) != problems:
        raise ValueError(f"Queries {queries.shape} do not fit Gaussians with means {mean.shape}.")
    flat, found = np.ascontiguousarray(queries, np.float32).reshape(-1, size), np.empty(problems * count, np.float32)

    def score(part: slice) -> None:
        _distances(mean, whitening, step, flat, count, part.start, part.stop, np.empty(size, np.float32), found)

    run_all(score, spans(len(flat), ENTRIES_PER_PIECE // entries))
    return found.reshape(problems, count)


@reduction
def _dot(row: np.ndarray, centred: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(len(row)):
        total += np.float32(row[k]) * centred[k]
    return total


@compiled
def _distances(
    mean: np.ndarray,
    whitening: np.ndarray,
    step: np.ndarray,
    queries: np.ndarray,
    count: int,
    start: int,
    stop: int,
    centred: np.ndarray,
    found: np.ndarray,
) -> None:
    """Fill `found[start:stop]`. `queries` is `[problems · count, d]`, and `centred` `[d]` is scratch."""
    for q in range(start, stop):
        p, first, total = q // count, 0, 0.0
        for k in range(len(centred)):
            centred[k] = queries[q, k] - mean[p, k]
        for length in range(1, len(centred) + 1):
            total += np.float64(_dot(whitening[p, first : first + length], centred)) ** 2
            first += length
        found[q] = np.sqrt(total) * step[p]
