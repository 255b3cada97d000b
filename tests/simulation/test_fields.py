import numpy as np
import pytest
from scipy import ndimage

from uad_lightning.simulation.fields import random_field, resample


def test_resampling_is_a_gaussian_filter_read_at_the_targets():
    volume = np.random.default_rng(0).random((20, 23, 26))
    source = [2.0 * np.arange(side) - 7 for side in volume.shape]
    inner = slice(6, -6, 3)
    result = resample(volume, source, [axis[inner] for axis in source], sigma=2.4)
    np.testing.assert_allclose(result, ndimage.gaussian_filter(volume, 1.2)[inner, inner, inner], atol=1e-5)


def test_a_random_field_is_standard_with_a_gaussian_correlation():
    field = random_field(np.random.default_rng(0), [2.0 * np.arange(side) for side in (70, 80, 90)], scale=4)
    assert (field.mean(), field.std()) == pytest.approx((0, 1), abs=0.05)
    for axis in range(3):
        along = np.moveaxis(field, axis, 0)
        assert (along[2:] * along[:-2]).mean() == pytest.approx(np.exp(-1 / (4 * 0.7**2)), abs=0.05)
