import math
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Scan
from uad_lightning.postprocess import Calibration, Postprocess, describe_clusters

AFFINE = np.array([[0, 0, 1.0, -10], [0, 2, 0, -20], [3, 0, 0, 5], [0, 0, 0, 1]])  # 6 mm³


def grid_of(array):
    return Grid(array.shape, AFFINE)


def scan_of(mask):
    return Scan("s", mask[None].astype(np.float32), mask, grid_of(mask), grid_of(mask))


def find(steps, scores, mask, threshold=None):
    """Against one control, whose score is then the threshold. A cluster may fill these small maps."""
    controls = Calibration(() if threshold is None else (threshold,), (0, 1))
    with patch("uad_lightning.postprocess.steps.MAX_LESION_SHARE", 1):
        return steps.find(scores, mask, grid_of(scores), controls, 0.5)


def label(scores, threshold, **settings):
    return find(Postprocess(**settings), scores, np.ones(scores.shape, bool), threshold).labels


def large_components(chosen, size):
    labels, count = ndimage.label(chosen, np.ones((3, 3, 3)))
    parts = (np.flatnonzero(labels == number) for number in range(1, count + 1))
    return {frozenset(part) for part in parts if len(part) >= size}


@st.composite
def maps(draw):
    shape = draw(array_shapes(min_dims=3, max_dims=3, max_side=9))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    levels = draw(st.sampled_from([1, 2, 5, 1000]))
    scores = (rng.integers(0, levels, shape) / 7 - 3).astype(np.float32)
    mask = rng.random(shape) < draw(st.sampled_from([0.1, 0.3, 1]))
    mask.flat[rng.integers(mask.size)] = True  # A scan with an empty mask is refused when it is read.
    return scores, mask, draw(st.integers(1, 8))


@given(maps())
def test_the_statistic_is_the_highest_level_with_a_cluster(case):
    scores, mask, size = case
    levels = [t for t in np.unique(scores[mask]) if large_components(mask & (scores >= t), size)]
    found = find(Postprocess(min_cluster_mm3=6 * size), scores, mask).verdict.scan_score
    assert found == max(levels, default=-math.inf)


def test_the_statistic_lies_below_many_scattered_peaks():
    scores = np.random.default_rng(0).random((20, 24, 22), np.float32)
    scores[::2, ::2, ::2] += 5
    scores[1::2] = scores[:, 1::2] = 0
    scores[4, 6, 3] = 2
    assert find(Postprocess(min_cluster_mm3=18), scores, scores >= 0).verdict.scan_score == 2


@given(maps(), st.floats(0, 1))
def test_labels_are_the_large_components(case, quantile):
    scores, mask, size = case
    threshold = float(np.quantile(scores, quantile, method="nearest"))
    labels = find(Postprocess(min_cluster_mm3=6 * size - 1), scores, mask, threshold).labels
    found = {frozenset(np.flatnonzero(labels == rank)) for rank in range(1, labels.max() + 1)}
    assert found == large_components(mask & (scores > threshold), size)


@given(maps(), st.sampled_from([0, 2.5]))
def test_there_are_clusters_exactly_below_the_statistic(case, merge_mm):
    scores, mask, size = case
    steps = Postprocess(min_cluster_mm3=6 * size, merge_mm=merge_mm)
    statistic = find(steps, scores, mask).verdict.scan_score
    for threshold in (statistic, math.nextafter(statistic, -math.inf), -math.inf):
        labels = find(steps, scores, mask, threshold).labels
        assert labels.any() == (statistic > threshold)
        assert not labels[~mask].any()
    assert not find(steps, scores, mask).labels[~mask].any()


def test_size_and_score_both_raise_a_rank():
    scores = np.full((1, 7, 10), -9, np.float32)
    # Sizes 10, 2, 8 and 3, at 1, 10, 8 and 2 above the threshold: merits 1.1, 1.2, 1.6 and 0.5.
    scores[0, 0], scores[0, 2, :2], scores[0, 4, :8], scores[0, 6, :3] = -4, 5, 3, -3
    assert label(scores, -5, min_cluster_mm3=0)[0, ::2, 0].tolist() == [3, 2, 1, 4]


def test_merging_joins_neighbours_and_revives_no_speck():
    scores = np.zeros((5, 9, 40), np.float32)
    scores[2, 4, 3:7] = scores[2, 4, 11:15] = scores[2, 4, 25:29] = scores[2, 4, 37] = 1
    assert label(scores, 0.5, min_cluster_mm3=24).max() == 3
    merged = label(scores, 0.5, min_cluster_mm3=24, merge_mm=2)
    assert merged[2, 4, [3, 9, 16, 17, 25, 37]].tolist() == [1, 1, 1, 0, 2, 0]
    assert (merged[2, 5, 4], merged[3, 4, 4]) == (1, 0)


def test_the_search_finds_ten_clusters_or_all_that_there_are():
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(40, 44, 48)), 1).astype(np.float32)
    assert label(noise, None).max() == 10
    flat = np.zeros_like(noise)
    assert not label(flat, None).any()
    flat[2:5, 2:5, 2:5], flat[9:13, 9:12, 9:12] = 1, 2
    np.testing.assert_array_equal(label(flat, None), (3 - flat) % 3)


def test_clusters_are_described_in_world_space_even_if_a_rank_is_missing():
    labels, scores = np.zeros((4, 5, 6), np.int32), np.zeros((4, 5, 6), np.float32)
    labels[1, 2, 3:5], scores[1, 2, 3:5] = 3, (1, 4)
    labels[3, 0, :3], scores[3, 0, :3] = 1, 7
    first, third = describe_clusters(labels, scores, grid_of(labels), {2: "gone", 3: "here"})
    assert (first.rank, first.peak_zyx, first.region) == (1, (3, 0, 1), None)
    assert (third.rank, third.volume_ml, third.peak_score, third.mean_score) == (3, 0.012, 4, 2.5)
    assert (third.peak_zyx, third.peak_xyz_mm, third.region) == ((1, 2, 4), (-6, -16, 8), "here")
    assert describe_clusters(labels * 0, scores, grid_of(labels)) == []


@given(arrays(np.float32, (3, 4, 5), elements=st.floats(-9, 9, width=32)), arrays(bool, (3, 4, 5)))
def test_the_default_filter_only_lowers_the_background(scores, mask):
    mask[1, 1, 1] = True
    given_scores = np.where(mask, scores, np.nan)
    found = Postprocess().filter(given_scores, scan_of(mask), ["pet"], None)
    np.testing.assert_array_equal(found, np.where(mask, scores, scores[mask].min()), strict=True)
    assert np.isnan(given_scores[~mask]).all()


def test_smoothing_is_a_weighted_mean_of_brain_voxels_in_millimetres():
    rng = np.random.default_rng(2)
    scores, mask = rng.normal(size=(4, 5, 6)), rng.random((4, 5, 6)) < 0.6
    points = np.argwhere(mask) * [3, 2, 1]
    weights = np.exp(-np.square(points - points[:, None]).sum(2) / (2 * 2.0**2))
    found = Postprocess(smoothing_mm=2).filter(np.where(mask, scores, 1e6), scan_of(mask), ["pet"], None)
    np.testing.assert_allclose(found[mask], weights @ scores[mask] / weights.sum(1), atol=1e-3)


def test_the_median_ignores_what_lies_outside_the_mask():
    scores, mask = np.random.default_rng(3).random((6, 7, 8), np.float32), np.zeros((6, 7, 8), bool)
    mask[1:5, 1:6, 1:7] = True
    mask[1, 1, 1] = False
    found, other = (
        Postprocess(median_size=3).filter(np.where(mask, scores, fill), scan_of(mask), ["pet"], None)
        for fill in (-99, 99)
    )
    np.testing.assert_array_equal(found, other)
    for z, y, x in product((2, 3), (3, 4), (2, 5)):
        assert found[z, y, x] == np.median(scores[z - 1 : z + 2, y - 1 : y + 2, x - 1 : x + 2])


@pytest.mark.parametrize("size", [2, 101])
def test_a_median_needs_a_small_odd_size(size):
    with pytest.raises(UserError, match=f"median_size is {size}"):
        Postprocess(median_size=size)


@given(st.integers(0, 999), st.floats(0.2, 1))
def test_clusters_grow_as_a_propagation_from_their_cores_would(seed, share):
    scores = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(7, 9, 11)), 0.8).astype(np.float32)
    cores, grown = (label(scores, 0.3, min_cluster_mm3=12, grow_to=one) > 0 for one in (1, share))
    expected = ndimage.binary_propagation(cores, np.ones((3, 3, 3)), scores > np.float64(share * 0.3))
    np.testing.assert_array_equal(grown, expected)
