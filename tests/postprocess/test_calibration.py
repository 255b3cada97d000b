import json
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.postprocess import Calibration, Measure, Postprocess, Profile
from uad_lightning.postprocess.extent import Extent

values = st.sampled_from([-math.inf, *range(-3, 9)])
GRID, MASK = Grid((8, 10, 12), np.diag([3.0, 3, 3, 1])), np.ones((8, 10, 12), bool)


def of_peaks(peaks):
    return Calibration.of([Measure(Profile(peak)) for peak in peaks], 0.33)


def calibrated(maps, steps, mask=MASK, grid=GRID):
    return Calibration.of([steps.measure(each, mask, grid) for each in maps], steps.extent_weight)


def healthy_map(rng):
    return (ndimage.gaussian_filter(rng.normal(size=GRID.shape), 0.7) * rng.lognormal(0, 0.2)).astype(np.float32)


@given(st.lists(values, min_size=1, max_size=60), values, st.integers(1, 99))
def test_p_value_flag_and_threshold_agree_with_exact_fractions(controls, statistic, percent):
    verdict = Calibration(tuple(controls), (0, 1)).verdict(statistic, percent / 100)
    p = Fraction(1 + sum(control >= statistic for control in controls), len(controls) + 1)
    assert verdict.p_value == float(p)
    if Fraction(1, len(controls) + 1) > Fraction(percent, 100):
        assert (verdict.threshold, verdict.flagged) == (None, None)
    else:
        assert verdict.flagged is (p <= Fraction(percent, 100))
        assert verdict.flagged == (statistic > verdict.threshold)
        assert verdict.note is None


def test_rounding_costs_no_rank():
    assert 0.29 * 100 < 29
    assert of_peaks(range(1, 100)).threshold(0.29) == 71


@pytest.mark.parametrize(("rate", "needed"), [(0.05, 19), (0.01, 99), (0.03, 33), (1 / 49, 48)])
def test_too_few_controls_are_counted(rate, needed):
    note = of_peaks(range(needed - 1)).verdict(1e9, rate).note
    assert f"at least {needed} calibration controls, but there are {needed - 1}," in note
    assert of_peaks(range(needed)).verdict(1e9, rate).flagged


def test_no_controls_and_impossible_rates():
    verdict = of_peaks([]).verdict(1, 0.05)
    assert (verdict.controls, verdict.p_value, verdict.flagged) == (0, None, None)
    for rate in (0, 1, 5, math.nan):
        with pytest.raises(UserError, match="between 0 and 1"):
            of_peaks([1]).threshold(rate)


@given(st.lists(values, max_size=5), st.lists(st.tuples(st.integers(-3, 0), st.integers(0, 2)), max_size=3))
def test_it_survives_strict_json_and_its_scale_is_never_empty(controls, levels):
    measures = [
        Measure(Profile(peak, (peak,)) if peak > 0 else Profile(peak), pair)
        for peak, pair in zip(controls, [*levels, *[None] * 5], strict=False)
    ]
    assert [Measure.from_json(json.loads(json.dumps(one.to_json(), allow_nan=False))) for one in measures] == measures
    calibration = Calibration.of(measures, 0.33)
    assert calibration.scale[0] < calibration.scale[1]
    assert Calibration.from_json(json.loads(json.dumps(calibration.to_json(), allow_nan=False))) == calibration


def test_healthy_scans_show_little_colour_and_a_bare_alarm_is_not_saturated():
    rng = np.random.default_rng(0)
    maps = [healthy_map(rng) for _ in range(60)]
    calibration = calibrated(maps[:40], Postprocess())
    start, end = calibration.scale
    assert np.median([np.mean(each > start) for each in maps[40:]]) < 0.02
    assert start < calibration.threshold(0.05) < (start + end) / 2


def test_healthy_scans_are_flagged_at_the_stated_rate():
    rng, steps = np.random.default_rng(1), Postprocess(min_cluster_mm3=27)
    # Peaks vary widely and a few maps are raised all over, so that height decides some verdicts and extent others.
    maps = [healthy_map(rng) + np.float32(0.05 * rng.standard_t(2)) for _ in range(2400)]
    for each in maps:
        each[0, 0, 0] = rng.normal(3, 0.6)
    measures = [steps.measure(each, MASK, GRID) for each in maps]

    calibration = Calibration.of(measures[:1199], steps.extent_weight)
    threshold = calibration.threshold(0.05)
    verdicts, labels, _ = zip(*(steps.find(each, MASK, GRID, calibration, 0.05) for each in maps[1199:]), strict=True)
    flagged = [verdict.flagged for verdict in verdicts]
    # A map that is raised all over may have nothing that stands out.
    assert all(one.flagged == found.any() or one.raised_share for one, found in zip(verdicts, labels, strict=True))
    assert [one.scan_score for one in verdicts] == [calibration.extent.statistic(m.profile) for m in measures[1199:]]
    assert np.mean(flagged) == pytest.approx(0.05, abs=0.025)
    assert sum(flag and m.profile.peak < threshold for flag, m in zip(flagged, measures[1199:], strict=True)) > 10

    # With few controls the rate holds on average over calibration sets, rounded down to a multiple of 1 / (n + 1).
    for n, expected in [(19, 1 / 20), (30, 1 / 31), (40, 2 / 41)]:
        shares = []
        for _ in range(300):
            order = rng.permutation(len(measures))
            drawn = Calibration.of([measures[index] for index in order[:n]], steps.extent_weight)
            scores = [drawn.extent.statistic(measures[index].profile) for index in order[n : n + 200]]
            shares.append(np.mean(np.array(scores) > drawn.threshold(0.05)))
        assert np.mean(shares) == pytest.approx(expected, abs=0.008)


WIDE = Grid((20, 30, 30), np.diag([3.0, 3, 3, 1]))
EVERYWHERE = np.ones(WIDE.shape, bool)


def noise(seed):
    return (ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=WIDE.shape), 1) * 7).astype(np.float32)


def with_block(seed, side, level, corner=2):
    scores = noise(seed)
    scores[(slice(corner, corner + side),) * 3] = level
    return scores


@pytest.fixture(scope="module")
def with_outlier():
    """Nineteen controls that peak between 3 and 5, and one with a focus at 8.6."""
    return [*map(noise, range(19)), with_block(19, 2, 8.6)]


def find(scores, controls, **settings):
    steps = Postprocess(**settings)
    return steps.find(scores, EVERYWHERE, WIDE, calibrated(controls, steps, EVERYWHERE, WIDE), 0.05)


def test_a_wide_level_is_put_on_the_scale_of_the_peaks():
    # Peaks have a median of 10, and wide levels one of 3 with a quarter of their spread.
    extent = Extent.among([Profile(10 + step, (3 + step / 4,)) for step in range(-5, 6)], 0.5)
    assert extent.statistic(Profile(11, (5.0,))) == pytest.approx(10 + 0.5 * 2 * 4)
    assert extent.statistic(Profile(20, (5.0,))) == 20


@pytest.mark.parametrize("count", range(6, 12))
def test_a_new_scans_extent_counts_only_where_the_controls_did(count):
    profiles = [Profile(10 + index / 10, (-float(index),)) for index in range(count)]
    calibration = Calibration.of(list(map(Measure, profiles)), 1.0)
    assert bool(calibration.extent.gains) == (calibration.statistics != tuple(one.peak for one in profiles))


def test_a_wide_lesion_below_every_controls_peak_is_flagged_and_outlined():
    controls = [with_block(seed, 2, 4 + seed / 10) for seed in range(20)]
    scores = with_block(50, 12, 3.9)
    verdict, labels, _ = find(scores, controls)
    assert verdict.flagged and not find(scores, controls, extent_weight=0).verdict.flagged
    assert 2 * (labels[2:14, 2:14, 2:14] > 0).sum() / ((labels > 0).sum() + 12**3) > 0.95


def test_one_outlying_control_clears_neither_a_wide_lesion_nor_a_bright_focus(with_outlier):
    wide, focus = with_block(50, 12, 6), with_block(51, 2, 9)
    assert not find(wide, with_outlier, extent_weight=0).verdict.flagged
    for scores, level in ((wide, 6), (focus, 9)):
        verdict, labels, _ = find(scores, with_outlier)
        assert verdict.flagged
        assert (labels > 0)[scores == level].all()
        assert (labels > 0).sum() <= 1.05 * (scores == level).sum()
    assert sum(find(noise(seed), with_outlier).verdict.flagged for seed in range(60, 70)) <= 1


@pytest.mark.parametrize("rise", [0, 7])
@pytest.mark.parametrize("settings", [{}, {"grow_to": 0.6}, {"outline_at": 4.5}])
def test_the_stated_level_redraws_the_outline(with_outlier, settings, rise):
    scores = np.maximum(noise(50), ndimage.gaussian_filter(with_block(50, 7, 16, corner=5), 1)) + rise
    _, labels, basis = find(scores, with_outlier, **settings)
    parts, _ = ndimage.label(scores > basis.outline_level, np.ones((3, 3, 3)))
    np.testing.assert_array_equal(labels == 1, parts == parts[8, 8, 8])


def test_the_strongest_focus_is_no_single_voxel_and_extent_is_told_from_it(with_outlier):
    scores = with_block(50, 2, 6, corner=15)
    scores[3, 3, 3] = 50
    verdict, _, basis = find(scores, with_outlier)
    assert (verdict.flagged, verdict.scan_score, basis.focus_score, basis.outline_level) == (False, 6, 6, None)
    np.testing.assert_array_equal(Postprocess().strongest(scores, EVERYWHERE, WIDE, basis), scores == 6)
    verdict, _, basis = find(with_block(50, 12, 6), with_outlier)
    assert verdict.scan_score > basis.focus_score == 6


def test_the_main_lesion_ranks_before_a_higher_speck(with_outlier):
    scores = with_block(50, 10, 10)
    scores[16:18, 25:27, 25:27] = 30
    labels = find(scores, with_outlier).labels
    assert (labels[5, 5, 5], labels[16, 25, 25]) == (1, 2)


@pytest.mark.parametrize("settings", [{}, {"grow_to": 0.6}, {"outline_at": 4.5}])
def test_a_map_that_is_raised_all_over_says_so_and_keeps_its_lesion(with_outlier, settings):
    scores = with_block(50, 6, 12) + 7
    verdict, labels, _ = find(scores, with_outlier, **settings)
    assert verdict.flagged and verdict.raised_share > 0.8
    assert labels[2:8, 2:8, 2:8].all() and (labels > 0).sum() < 1.5 * 6**3
    assert find(scores - 7, with_outlier, **settings).verdict.raised_share is None


def test_outlines_at_a_fixed_score_hold_the_lesser_lesions_of_a_flagged_scan_only(with_outlier):
    lesser = with_block(50, 2, 6, corner=15)
    assert not find(lesser, with_outlier, outline_at=4.9).labels.any()
    lesser[2:8, 2:8, 2:8] = 12
    np.testing.assert_array_equal(find(lesser, with_outlier, outline_at=4.9).labels > 0, lesser > 4.9)


@pytest.mark.parametrize("background", [-2.9, -1.0, 4.0])
def test_a_model_that_scores_healthy_tissue_near_the_fixed_score_outlines_only_the_lesion(background):
    def faint(scores):
        return np.float32(background) + scores / 20

    verdict, labels, _ = find(faint(with_block(50, 6, 12)), [faint(noise(seed)) for seed in range(19)], outline_at=-1.5)
    assert verdict.flagged and verdict.raised_share is None
    assert labels[2:8, 2:8, 2:8].all() and (labels > 0).sum() < 1.2 * 6**3


def test_p_values_are_uniform_where_extent_lifts_the_low_peaks():
    rng = np.random.default_rng(0)

    def healthy(count):
        return [Measure(Profile(rng.normal(), tuple(rng.normal(-3, 0.2, 3)))) for _ in range(count)]

    p_values = []
    for _ in range(150):
        calibration = Calibration.of(healthy(24), 0.1)
        p_values += [
            calibration.verdict(calibration.extent.statistic(one.profile), 0.05).p_value for one in healthy(20)
        ]
    for share in (0.2, 0.6, 0.8, 0.96):
        assert np.mean(np.array(p_values) <= share + 1e-9) == pytest.approx(share, abs=0.03)
