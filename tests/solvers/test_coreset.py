import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from uad_lightning.solvers import coreset
from uad_lightning.solvers.coreset import greedy_coreset, nearest_distances


@given(st.integers(0, 99), st.integers(1, 120), st.integers(1, 6), st.sampled_from([1, 2, 7, 1024]))
def test_each_member_is_the_farthest_from_those_before_it(seed, size, dimensions, shortlist):
    points = np.random.default_rng(seed).normal(3, 1, (size, dimensions))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coreset, "SHORTLIST", shortlist)
        chosen = greedy_coreset(torch.from_numpy(points), size // 2 + 1, seed).tolist()
    expected = chosen[:1]
    for _ in range(size // 2):
        expected.append(int(cdist(points, points[expected]).min(axis=1).argmax()))
    assert chosen == expected


def test_long_points_in_tight_groups_give_one_member_to_each_group():
    rng = np.random.default_rng(0)
    points = np.repeat(rng.normal(size=(20, 300)), 50, axis=0) + rng.normal(0, 0.05, (1000, 300))
    assert sorted(greedy_coreset(torch.from_numpy(points).float(), 20, seed=0) // 50) == list(range(20))


def test_points_that_are_all_the_same_give_one_member():
    assert len(greedy_coreset(torch.ones(30, 4), 10, seed=0)) == 1


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 40))
def test_nearest_distances_are_scipys_in_blocks_of_any_size(seed, queries, points):
    queries, points = (np.random.default_rng([seed, n]).normal(size=(n, 5)) for n in (queries, points + 50))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(coreset, "QUERIES_AT_ONCE", 7)
        patch.setattr(coreset, "POINTS_AT_ONCE", 16)
        found = nearest_distances(torch.from_numpy(queries), torch.from_numpy(points))
    np.testing.assert_allclose(found, cdist(queries, points).min(axis=1))
