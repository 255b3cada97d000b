from math import inf, nan, sqrt

import numpy as np
import pytest

from uad_lightning.metrics import summarise

pytestmark = pytest.mark.filterwarnings("error")


def test_rows_per_detector_and_site():
    scans = [
        ("z", "b", 1.0, None),
        ("a", None, 7.0, 2.0),
        ("z", "b", 3.0, nan),
        ("z", "a", nan, 4.0),
        ("z", "healthy only", nan, None),
        ("z", None, 8.0, 6.0),
    ]
    expected = [
        ("z", "overall", None, 3, 4.0, sqrt(13), 5.0, sqrt(2)),
        ("z", "site", "a", 0, nan, nan, 4.0, nan),
        ("z", "site", "b", 2, 2.0, sqrt(2), nan, nan),
        ("a", "overall", None, 1, 7.0, nan, 2.0, nan),
    ]
    keys = ("detector", "scope", "site", "scans", "x_mean", "x_std", "y_mean", "y_std")
    rows = [dict(zip(("detector", "site", "x", "y"), scan, strict=True)) for scan in scans]
    np.testing.assert_equal(summarise(rows, ["x", "y"]), [dict(zip(keys, row, strict=True)) for row in expected])


def test_a_detector_without_values_keeps_its_overall_row():
    (row,) = summarise([{"detector": "d", "site": "a"}], ["x"])
    np.testing.assert_equal(list(row.values()), ["d", "overall", None, 0, nan, nan])
    assert summarise([], ["x"]) == []


def test_flags_and_infinite_values():
    rows = [{"detector": "d", "flagged": True, "psnr": inf}, {"detector": "d", "flagged": False, "psnr": 20}]
    (row,) = summarise(rows, ["flagged", "psnr"])
    np.testing.assert_equal([row["flagged_mean"], row["psnr_mean"], row["psnr_std"]], [0.5, inf, nan])
