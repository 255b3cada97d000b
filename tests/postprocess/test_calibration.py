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
from uad_lightning.postprocess import Calibration, Postprocess, control_levels

values = st.sampled_from([-math.inf, *range(-3, 9)])
GRID, MASK = Grid((8, 10, 12), np.diag([3.0, 3, 3, 1])), np.ones((8, 10, 12), bool)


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
    assert Calibration.of(range(1, 100), []).threshold(0.29) == 71


@pytest.mark.parametrize(("rate", "needed"), [(0.05, 19), (0.01, 99), (0.03, 33), (1 / 49, 48)])
def test_too_few_controls_are_counted(rate, needed):
    note = Calibration.of(range(needed - 1), []).verdict(1e9, rate).note
    assert f"at least {needed} calibration controls, but there are {needed - 1}," in note
    assert Calibration.of(range(needed), []).verdict(1e9, rate).flagged


def test_no_controls_and_impossible_rates():
    verdict = Calibration.of([], []).verdict(1, 0.05)
    assert (verdict.controls, verdict.p_value, verdict.flagged) == (0, None, None)
    for rate in (0, 1, 5, math.nan):
        with pytest.raises(UserError, match="between 0 and 1"):
            Calibration.of([1], []).threshold(rate)


@given(st.lists(values, max_size=5), st.lists(st.tuples(st.integers(-3, 0), st.integers(0, 2)), max_size=3))
def test_it_survives_strict_json_and_its_scale_is_never_empty(controls, levels):
    calibration = Calibration.of(controls, levels)
    assert calibration.scale[0] < calibration.scale[1]
    assert Calibration.from_json(json.loads(json.dumps(calibration.to_json(), allow_nan=False))) == calibration


def test_healthy_scans_show_little_colour_and_a_bare_alarm_is_not_saturated():
    rng = np.random.default_rng(0)
    maps = [healthy_map(rng) for _ in range(60)]
    statistics = [Postprocess().statistic(each, MASK, GRID) for each in maps[:40]]
    calibration = Calibration.of(statistics, [control_levels(each, MASK) for each in maps[:40]])
    start, end = calibration.scale
    assert np.median([np.mean(each > start) for each in maps[40:]]) < 0.02
    assert start < calibration.threshold(0.05) < (start + end) / 2


def test_healthy_scans_are_flagged_at_the_stated_rate():
    rng, steps = np.random.default_rng(1), Postprocess()
    maps = [healthy_map(rng) for _ in range(1400)]
    statistics = np.array([steps.statistic(each, MASK, GRID) for each in maps])

    calibration = Calibration.of(statistics[:599], [])
    threshold = calibration.threshold(0.05)
    flagged = [calibration.verdict(statistic, 0.05).flagged for statistic in statistics[599:]]
    assert flagged == [steps.label(each, MASK, GRID, threshold).any() for each in maps[599:]]
    assert np.mean(flagged) == pytest.approx(0.05, abs=0.025)

    # With few controls the rate holds on average over calibration sets, rounded down to a multiple of 1 / (n + 1).
    for n, expected in [(19, 1 / 20), (30, 1 / 31), (99, 5 / 100)]:
        draws = (rng.permutation(statistics) for _ in range(1000))
        shares = [np.mean(draw[n:] > Calibration.of(draw[:n], []).threshold(0.05)) for draw in draws]
        assert np.mean(shares) == pytest.approx(expected, abs=0.005)
