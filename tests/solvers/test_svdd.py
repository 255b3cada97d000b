"""The concentric SVDD, against OSQP, the one-class SVM and the primal problem."""

import numpy as np
import osqp
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import sparse
from scipy.spatial.distance import cdist

from uad_lightning.core.errors import UserError
from uad_lightning.solvers import ConcentricBalls, even_levels, fit_csvdd, fit_ocsvm, smo


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def by_osqp(points, queries, nus):
    """Equation A.4 as it stands. Returns the queries' squared distances, and the radii from its multipliers."""
    (n, d), q, masses = points.shape, len(nus), np.array(nus) * len(points)
    kernel, across = (np.exp(-cdist(one, points, "sqeuclidean") / (d * points.var())) for one in (points, queries))
    mean = np.kron(1 / (q * masses), np.eye(n))
    constraints = sparse.vstack([sparse.kron(sparse.eye(q), np.ones(n)), sparse.eye(q * n)], "csc")
    bounds = (np.concatenate([masses, np.full(q * n, bound)]) for bound in (0, 1))
    solver, settings = osqp.OSQP(), {"eps_abs": 1e-7, "eps_rel": 1e-7, "max_iter": 10**5, "verbose": False}
    solver.setup(sparse.csc_matrix(n * n * mean.T @ kernel @ mean), np.zeros(q * n), constraints, *bounds, **settings)
    solution = solver.solve(raise_error=True)
    beta = mean @ solution.x
    constant = 1 + beta @ kernel @ beta
    return constant - 2 * across @ beta, constant + 2 * solution.y[:q] * q * masses / n**2


@pytest.mark.parametrize(
    ("points", "nus"),
    [
        (normal(30, 16), even_levels(12)),
        (normal(47, 2), even_levels(9)),
        (normal(37, 5) * torch.tensor([9, 3, 1, 0.3, 0.1]), [0.05, 0.1, 0.9]),
        (normal(11, 3).repeat(3, 1), even_levels(4)),
        (normal(21, 300), even_levels(9)),
    ],
    ids=["per voxel", "nearly singular", "uneven levels", "duplicates", "wide"],
)
def test_distances_and_radii_agree_with_osqp(points, nus):
    queries = torch.cat([points, points + normal(*points.shape, seed=1)])
    balls = fit_csvdd(points[None], nus)
    distances, radii = by_osqp(points.double().numpy(), queries.numpy(), nus)
    assert balls.squared_distance(queries[None])[0].numpy() == pytest.approx(distances, abs=2e-5)
    assert balls.squared_radii[0] == pytest.approx(radii, abs=2e-5)


@pytest.mark.parametrize("nu", [0.01, 0.25, 0.37, 1])
def test_one_level_is_the_one_class_svm(nu):
    points = normal(5, 40, 3)
    balls = fit_csvdd(points, [nu])
    beyond = balls.squared_distance(2 * points).numpy() - balls.squared_radii
    assert beyond == pytest.approx(-2 * fit_ocsvm(points, nu).decision(2 * points).numpy(), abs=1e-5)


@given(
    arrays(np.float32, array_shapes(min_dims=2, max_dims=2, max_side=30), elements=st.floats(-50, 50, width=32)),
    st.integers(1, 12),
)
def test_balls_are_nested_hold_their_shares_and_leave_no_duality_gap(points, q):
    points, nus = torch.from_numpy(points)[None], np.array(even_levels(q))
    balls, n = fit_csvdd(points, nus), points.shape[1]
    radii = balls.squared_radii[0]
    beyond = balls.squared_distance(points).numpy() - radii[:, None]
    assert (np.diff(radii) <= 0).all()
    assert ((beyond > 1e-5).sum(1) <= nus * n + 1e-9).all()
    assert ((beyond > -1e-5).sum(1) >= nus * n - 1e-9).all()
    centre = balls.centres
    kernel = np.exp(-centre.gamma[0] * cdist(centre.vectors, centre.vectors, "sqeuclidean"))
    primal = np.mean(radii + beyond.clip(min=0).sum(1) / (nus * n))
    assert primal == pytest.approx(1 - centre.weights @ kernel @ centre.weights, abs=2e-5)


def test_each_ball_holds_its_share_of_new_points():
    balls = fit_csvdd(normal(8, 500, 2), even_levels(9))
    outside = balls.squared_distance(normal(8, 2000, 2, seed=1)).numpy()[..., None] > balls.squared_radii[:, None]
    assert outside.mean(axis=(0, 1)) == pytest.approx(even_levels(9), abs=0.025)


def test_a_fit_depends_on_neither_its_batch_nor_the_row_cache(monkeypatch):
    points, nus = normal(1200, 30, 4), even_levels(5)
    together = ConcentricBalls.from_arrays(fit_csvdd(points, nus).to_arrays())
    monkeypatch.setattr(smo, "ROW_CACHE_BYTES", 1)
    alone = fit_csvdd(points[-1:], nus)
    assert np.array_equal(alone.squared_radii[0], together.squared_radii[-1])
    assert torch.equal(alone.squared_distance(points[-1:])[0], together.squared_distance(points)[-1])


@pytest.mark.parametrize("nus", [[], [0.5, 0.2], [0.2, 0.2], [0, 0.5], [0.5, 1.5]])
def test_levels_must_rise_within_the_unit_interval(nus):
    with pytest.raises(ValueError, match=r"nus? must"):
        fit_csvdd(normal(1, 9, 2), nus)


def test_values_that_are_not_finite_are_refused():
    points = normal(3, 9, 2)
    points[1, 4, 0] = torch.nan
    with pytest.raises(ValueError, match="problem 1 has NaN"):
        fit_csvdd(points, [0.3, 0.6])


def test_running_out_of_steps_is_reported(monkeypatch):
    monkeypatch.setattr(smo, "MAX_STEPS_PER_POINT", 0)
    with pytest.raises(UserError, match=r"concentric SVDD did not converge for 3 of 3 problems.*fewer levels"):
        fit_csvdd(normal(3, 40, 8), even_levels(9))
