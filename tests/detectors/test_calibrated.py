"""Calibrated probabilities, on distributions whose level sets are known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from scipy.special import expit, logit
from sklearn import svm

from uad_lightning.core.errors import UserError
from uad_lightning.detectors import Binned, ConcentricSVDD, Estimator, OneClassSVM


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def scored(estimator, points, queries):
    return estimator.score(estimator.fit(points), queries).numpy()


class AsGiven(OneClassSVM):
    """A point's first value is its score."""

    def fit(self, points):
        return {}

    def score(self, fitted, queries):
        return queries[..., 0]


class Radius(Estimator):
    def fit(self, points):
        return {}

    def score(self, fitted, queries):
        return queries.norm(dim=2)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[None, :, None]


@pytest.mark.parametrize("d", [5, 16])
def test_the_sigmoid_gives_a_gaussians_mass_inside_each_level_set(d):
    """The density is higher than at z on a mass of χ²(‖z‖²)."""
    queries = normal(4, 1000, d, seed=1)
    found = scored(ConcentricSVDD(), normal(4, 500, d), queries)
    assert abs(found - stats.chi2.cdf(queries.square().sum(2), d)).mean() < 0.045


def test_the_sigmoid_is_the_least_squares_line_through_the_balls():
    points, estimator = normal(1, 200, 3), ConcentricSVDD(4)
    width, midpoint = np.polyfit(logit([0.8, 0.6, 0.4, 0.2]), estimator.fit(points)["squared_radii"][0], 1)
    distances = scored(ConcentricSVDD(4, "distance"), points, 2 * points)
    assert scored(estimator, points, 2 * points) == pytest.approx(expit((distances - midpoint) / width), abs=1e-5)


def test_balls_that_coincide_still_rank_new_points():
    points = normal(1, 20, 400)
    assert np.ptp(ConcentricSVDD().fit(points)["squared_radii"]) < 0.02
    found = scored(ConcentricSVDD(), points, normal(1, 1, 400, seed=1) * column(0.5, 1, 1.5))[0]
    assert 0 < found[0] < found[1] < found[2] < 1


def test_bins_by_hand():
    """The centres are −8, −4, 0, 1 and 6. The two scores on the boundary belong to neither side."""
    points = column(-8, -4, 1e-8, -1e-8, 1, 6)
    queries = column(-99, -6.1, -5.9, -2.1, 0, 0.4, 0.6, 3.4, 3.6, 99)
    steps = scored(Binned(AsGiven(), 2, interpolate=False), points, queries)[0]
    assert steps.tolist() == [0, 0, 0.25, 0.25, 0.5, 0.5, 0.75, 0.75, 1, 1]
    corrected = scored(Binned(AsGiven(0.2), 2, "nu", interpolate=False), points, queries)[0]
    assert corrected == pytest.approx([0, 0, 0.4, 0.4, 0.8, 0.8, 0.9, 0.9, 1, 1])
    smooth = scored(Binned(AsGiven(), 2), points, column(-99, -6, 0, 0.5, 1, 2, 10))[0]
    assert smooth == pytest.approx([0, 0.125, 0.5, 0.625, 0.75, 0.875, 0.975])


def test_an_empty_side_mirrors_the_other():
    assert scored(Binned(AsGiven(), 2), column(-8, -4, 0), column(-2, 2, 4))[0].tolist() == [0.375, 0.625, 0.75]


def test_centres_are_quantiles_of_scikit_learns_decisions():
    points = normal(1, 300, 2)
    scores = -svm.OneClassSVM(nu=0.3, tol=1e-9).fit(points[0]).decision_function(points[0]) / 90
    inside, outside = (np.quantile([0, *scores[side * scores > 1e-5]], np.linspace(0, 1, 21)) for side in (-1, 1))
    centres = Binned(OneClassSVM(0.3, "margin", False)).fit(points)["bin_centres"][0]
    assert centres == pytest.approx([*inside, *outside[1:]], abs=1e-5)


@pytest.mark.parametrize("interpolate", [False, True])
@pytest.mark.parametrize("nu", [0.1, 0.3])
def test_with_nu_at_the_boundary_new_points_get_uniform_probabilities(nu, interpolate):
    points, fresh = normal(4, 1000, 2), normal(4, 2000, 2, seed=1)
    corrected, plain = (
        scored(Binned(OneClassSVM(nu), boundary=boundary, interpolate=interpolate), points, fresh).ravel()
        for boundary in ("nu", "half")
    )
    assert stats.kstest(corrected, "uniform").statistic < 0.05
    assert (plain >= 0.5).mean() == pytest.approx(nu, abs=0.04)


def test_median_bins_are_the_scores_distribution_function():
    queries = normal(1, 500, 3, seed=1)
    found = scored(Binned(Radius(), boundary="median"), normal(1, 10_000, 3), queries)
    assert found == pytest.approx(stats.chi.cdf(queries.norm(dim=2), 3), abs=0.02)


def test_few_controls_need_held_out_scores():
    points, fresh = normal(200, 60, 16), normal(200, 20, 16, seed=1)
    own, held_out = (scored(Binned(OneClassSVM(), 20, "median", folds), points, fresh).ravel() for folds in (1, 5))
    assert stats.kstest(held_out, "uniform").statistic < 0.1 < 0.2 < stats.kstest(own, "uniform").statistic


def test_far_outliers_tie_only_in_the_thesiss_bins():
    points, queries = normal(1, 500, 2), column(6, 12, 24).expand(1, 3, 2)
    assert scored(Binned(OneClassSVM(), interpolate=False), points, queries)[0].tolist() == [1, 1, 1]
    assert (np.diff(scored(Binned(OneClassSVM(), boundary="nu"), points, queries)) > 0).all()


@pytest.mark.parametrize(
    ("calibrated", "raw"),
    [
        (ConcentricSVDD(3), ConcentricSVDD(3, "distance")),
        (Binned(OneClassSVM()), OneClassSVM()),
        (Binned(OneClassSVM(0.3), 3, "nu", 2, False), OneClassSVM(0.3)),
        (Binned(ConcentricSVDD(2, "distance"), boundary="median", folds=4), ConcentricSVDD(2, "distance")),
    ],
)
@given(points=arrays(np.float32, (2, 9, 2), elements=st.integers(-3, 3)))
def test_probabilities_lie_in_the_unit_interval_in_the_scores_order(calibrated, raw, points):
    points = torch.from_numpy(points)
    queries = torch.cat([points, 4 * normal(2, 30, 2)], 1)
    found, scores = scored(calibrated, points, queries), scored(raw, points, queries)
    assert (calibrated.calibrated, raw.calibrated, found.dtype) == (True, False, np.float32)
    assert 0 <= found.min() <= found.max() <= 1
    assert (found[:, :, None] >= found[:, None] - 1e-6)[scores[:, :, None] > scores[:, None]].all()


def test_only_an_svm_has_a_boundary_to_bin_around():
    with pytest.raises(UserError, match=r"ConcentricSVDD has no boundary\. Set boundary to median"):
        Binned(ConcentricSVDD())
    with pytest.raises(UserError, match="binned already"):
        Binned(Binned(OneClassSVM()), boundary="median")
