"""The concentric SVDD against OSQP, which the thesis used."""

from collections.abc import Iterator, Sequence

import numpy as np
import osqp
from scipy import sparse
from scipy.spatial.distance import cdist
from torch import Tensor

from benchmarks.solver import noise, on_all_cores, voxel_latents
from benchmarks.timing import Row, median_seconds
from uad_lightning.solvers.svdd import even_levels, fit_csvdd

NUS = even_levels(12)
PEER_TOLERANCE = 1e-3
"""OSQP's default. It is timed at that, although our solutions are tighter."""


def osqp_distances(problems: np.ndarray, nus: Sequence[float] = NUS, tolerance: float = PEER_TOLERANCE) -> np.ndarray:
    """Each point's squared distance from the centre, for `problems` `[problems, n, d]`.

    The α are scaled as in equation A.4. Their mean is a variable of its own, so that the quadratic term is n×n and not
    qn×qn, which makes OSQP much quicker. The constraints are built once.
    """
    _, n, d = problems.shape
    q, masses = len(nus), np.array(nus) * n
    mean = sparse.hstack([-sparse.eye(n), sparse.kron(n / (q * masses[None]), sparse.eye(n))])
    own = sparse.vstack([sparse.kron(sparse.eye(q), np.ones((1, n))), sparse.eye(q * n)])
    constraints = sparse.vstack([mean, sparse.hstack([sparse.csc_matrix((own.shape[0], n)), own])], "csc")
    lower, upper = (np.concatenate([np.zeros(n), masses, np.full(q * n, bound)]) for bound in (0, 1))
    distances = []
    for points in problems.astype(np.float64):
        kernel = np.exp(-cdist(points, points, "sqeuclidean") / (d * points.var()))
        quadratic = sparse.csc_matrix(np.triu(kernel))
        quadratic.resize(n + q * n, n + q * n)
        solver, accuracy = osqp.OSQP(), {"eps_abs": tolerance, "eps_rel": tolerance, "max_iter": 10**6}
        solver.setup(quadratic, np.zeros(n + q * n), constraints, lower, upper, verbose=False, **accuracy)
        beta = solver.solve(raise_error=True).x[:n] / n
        distances.append(1 - 2 * kernel @ beta + beta @ kernel @ beta)
    return np.stack(distances)


def fit_row(kind: str, points: Tensor, sample: int = 200) -> Row:
    problems, n, d = points.shape
    few = points[:20]
    found = fit_csvdd(few, NUS).squared_distance(few)
    np.testing.assert_allclose(found, osqp_distances(few.numpy()), rtol=0, atol=10 * PEER_TOLERANCE)
    peer, ours = median_seconds(
        lambda: on_all_cores(osqp_distances, points[:sample].numpy()), lambda: fit_csvdd(points, NUS)
    )
    work = f"per-voxel cSVDD, q = {len(NUS)}: fit {problems:,}, {n}×{d} each, {kind}"
    return Row(work, f"OSQP with joblib, scaled from {sample:,}", peer * problems / sample, ours)


def rows() -> Iterator[Row]:
    yield fit_row("offset latents", voxel_latents(20_000, 60))
    yield fit_row("isotropic noise", noise(20_000, 60))
