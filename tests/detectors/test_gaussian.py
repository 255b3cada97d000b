import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.covariance import OAS, ShrunkCovariance

from uad_lightning.core.errors import UserError
from uad_lightning.detectors.gaussian import Gaussian


def sample(seed, problems, samples, size):
    """Correlated points far from the origin, and a few queries."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(problems, samples + 3, size)) @ rng.normal(size=(problems, size, size))
    return torch.from_numpy(points + 20 * rng.normal(size=(problems, 1, size))).float().split([samples, 3], dim=1)


@given(st.integers(0, 99), st.integers(2, 60), st.integers(1, 40), st.sampled_from([None, 0.1, 1.0]))
def test_distances_are_scikit_learns(seed, samples, size, shrinkage):
    points, queries = sample(seed, 3, samples, size)
    oracle = OAS() if shrinkage is None else ShrunkCovariance(shrinkage=shrinkage)
    squared = [oracle.fit(p).mahalanobis(q) for p, q in zip(points.double().numpy(), queries.numpy(), strict=True)]
    gaussian = Gaussian(shrinkage)
    expected = np.sqrt(np.array(squared) * (samples - 1) / samples)  # scikit-learn divides by n
    np.testing.assert_allclose(gaussian.score(gaussian.fit(points), queries), expected, rtol=5e-4, atol=1e-4)


def test_blocks_batches_and_pieces_do_not_matter(monkeypatch):
    (points, queries), gaussian = sample(0, 7, 30, 5), Gaussian(ridge=0.3)
    fitted = gaussian.fit(points)
    whole = gaussian.score(fitted, queries)
    monkeypatch.setattr("uad_lightning.detectors.gaussian.VALUES_PER_BLOCK", 60)
    monkeypatch.setattr("uad_lightning.solvers.mahalanobis.ENTRIES_PER_PIECE", 60)
    assert torch.equal(gaussian.score(fitted, queries), whole)
    assert torch.equal(gaussian.score(fitted, queries[:, 1:2]), whole[:, 1:2])
    for other in (gaussian.fit(points), gaussian.fit_batches(points.split([1, 9, 20], dim=1))):
        np.testing.assert_allclose(gaussian.score(other, queries), whole, rtol=2e-4)


@pytest.mark.parametrize("shrinkage", [None, 0.0])
@pytest.mark.parametrize(
    "points",
    [torch.zeros(2, 5, 4), torch.full((2, 5, 4), 0.3), sample(0, 50, 3, 100)[0], sample(0, 2, 1, 4)[0]],
    ids=["zero", "constant", "fewer samples than dimensions", "one sample"],
)
def test_degenerate_points_give_finite_scores_that_still_rank(points, shrinkage):
    gaussian = Gaussian(shrinkage)
    scores = gaussian.score(gaussian.fit(points), points[:, :1] + torch.tensor([0.0, 1, 3])[:, None])
    assert scores.isfinite().all()
    assert (scores.diff() > 0).all()


def test_a_problem_of_16_latents_takes_340_bytes():
    assert sum(array.nbytes for array in Gaussian().fit(sample(0, 10, 20, 16)[0]).values()) == 3400


def test_bad_input_is_refused():
    points, queries = sample(0, 2, 5, 4)
    with pytest.raises(ValueError, match="do not fit"):
        Gaussian().score(Gaussian().fit(points), queries[..., :3])
    points[1, 2, 3] = np.nan
    with pytest.raises(UserError, match="NaN"):
        Gaussian().fit(points)
