"""The mixture of multiple-scale t distributions, against scipy and planted parameters."""

import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp, softmax

from uad_lightning.solvers import StudentMixture, fit_mixture


def planted(components, d, seed=0):
    rng, shares = np.random.default_rng(seed), np.arange(2.0, components + 2)
    axes = np.linalg.qr(rng.normal(size=(components, d, d))).Q
    scales, degrees = np.geomspace(0.2, 3, d) * np.ones((components, 1)), rng.choice([2.5, 4, 8], (components, d))
    return StudentMixture(shares / shares.sum(), 12 * rng.normal(size=(components, d)), axes, scales, degrees)


def draw(mixture, n, seed=0):
    rng = np.random.default_rng(seed)
    k = np.sort(rng.choice(len(mixture.shares), n, p=mixture.shares))
    along = rng.standard_t(mixture.degrees[k]) * np.sqrt(mixture.scales[k])
    return mixture.centres[k] + np.einsum("nm,nmj->nj", along, mixture.axes[k])


def by_scipy(mixture, points):
    """Each point's offsets along the axes `[n, K, d]`, and its joint log densities `[n, K]`."""
    along = np.einsum("kmj,nkj->nkm", mixture.axes, points[:, None] - mixture.centres)
    logs = stats.t.logpdf(along, mixture.degrees, scale=np.sqrt(mixture.scales))
    return along, np.log(mixture.shares) + logs.sum(axis=2)


@given(st.integers(1, 5), st.integers(1, 6), st.integers(0, 99))
def test_the_density_is_scipys_at_any_distance(components, d, seed):
    mixture = planted(components, d, seed)
    points = draw(mixture, 600) * np.geomspace(1, 1e12, 600)[:, None]
    assert mixture.log_density(points) == pytest.approx(logsumexp(by_scipy(mixture, points)[1], axis=1), rel=1e-7)


def test_proximity_is_the_largest_expected_weight():
    mixture = planted(3, 4)
    points = draw(mixture, 50) / 2
    along, joint = by_scipy(mixture, points)
    weights = stats.gamma.mean((mixture.degrees + 1) / 2, scale=2 / (mixture.degrees + along**2 / mixture.scales))
    assert mixture.proximity(points) == pytest.approx((softmax(joint, axis=1)[..., None] * weights).sum(1).max(1))


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e3, 1e-4)])
def test_planted_parameters_are_recovered_from_a_stream(offset, unit):
    truth = planted(3, 3)
    found = fit_mixture((offset + unit * draw(truth, 50_000, seed) for seed in range(3)), 3)
    assert np.sort(found.shares) == pytest.approx(truth.shares, abs=0.01)
    for true, k in enumerate(np.argsort(found.shares)):
        order = np.argsort(found.scales[k])
        assert (found.centres[k] - offset) / unit == pytest.approx(truth.centres[true], abs=0.06)
        assert abs(found.axes[k, order] @ truth.axes[true].T) == pytest.approx(np.eye(3), abs=0.03)
        assert found.axes[k] @ found.axes[k].T == pytest.approx(np.eye(3), abs=1e-10)
        assert found.scales[k, order] / unit**2 == pytest.approx(truth.scales[true], rel=0.08)
        assert found.degrees[k, order] == pytest.approx(truth.degrees[true], rel=0.2)


def test_one_component_in_one_dimension_is_scipys_fit():
    points = stats.t.rvs(3, 5, 2, size=20_000, random_state=0)
    found = fit_mixture([points[:, None]], 1)
    ours = found.degrees.item(), found.centres.item(), found.scales.item() ** 0.5
    assert ours == pytest.approx(stats.t.fit(points), rel=0.04)


def test_gaussian_data_gets_light_tails_and_its_own_density():
    normal = stats.multivariate_normal([1, -2], [[2, 1.2], [1.2, 1]], seed=0)
    found, fresh = fit_mixture([normal.rvs(20_000)], 1), normal.rvs(5000)
    assert found.degrees.min() > 15
    assert found.log_density(fresh).mean() == pytest.approx(normal.logpdf(fresh).mean(), abs=0.01)


def test_earlier_chunks_are_let_go():
    earlier = []

    def chunks():
        for seed in range(5):
            assert sum(chunk() is not None for chunk in earlier) <= 1
            chunk = draw(planted(2, 2), 300, seed)
            earlier.append(weakref.ref(chunk))
            yield chunk

    fit_mixture(chunks(), 2)
    assert len(earlier) == 5


@pytest.mark.parametrize(
    "points",
    [
        np.full((60, 3), 7.0),
        np.eye(3).repeat(20, 0),
        np.arange(60.0)[:, None] * [1, 2, 0],
        np.pad(np.eye(3), [(0, 57), (0, 0)]),
    ],
    ids=["constant", "three values", "a line", "mostly zero"],
)
def test_degenerate_data_gives_a_finite_density_that_falls_away_from_it(points):
    found = fit_mixture([points], 5)
    own, away = found.log_density(points), found.log_density(points + 100)
    assert np.isfinite([own, away]).all()
    assert own.min() > away.max()


@pytest.mark.parametrize("chunks", [[], [np.ones(50)], [np.ones((3, 2))], [np.eye(9), np.full((9, 9), np.nan)]])
def test_bad_chunks_are_refused(chunks):
    with pytest.raises(ValueError, match=r"chunks? must"):
        fit_mixture(chunks, 2)
