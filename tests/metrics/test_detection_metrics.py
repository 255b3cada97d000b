import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from uad_lightning.metrics import DETECTION_METRICS, Truth


def line(text):
    return np.array([[int(digit) for digit in text]])


def test_a_case_worked_by_hand():
    truth = Truth(line("110101100000000") > 0, ignore=line("000000000001100") > 0)
    found = truth.detection(line("011100002203304"))
    assert tuple(found) == DETECTION_METRICS
    assert list(found.values())[:4] == pytest.approx([2 * 2 / (5 + 6), 2 / 3, 1 / 3, 2])


def test_f1_leaves_out_tiny_lesions_and_sizes_divide_the_sensitivity():
    # At 25 mm³ a voxel, the lesions have 25, 50, 100 and 1,000 mm³. The second and the last are found.
    truth = Truth(line("10110111100" + "1" * 40 + "000") > 0)
    found = truth.detection(line("00100000000" + "2" * 40 + "003"), voxel_mm3=25)
    assert found["lesion_f1"] == pytest.approx(2 / 3)
    assert [found[f"{size}_found"] for size in ("small", "medium", "large")] == [1 / 2, 0, 1]
    assert math.isnan(Truth(line("0100") > 0).detection(line("0100"), voxel_mm3=25)["lesion_f1"])


def test_a_cluster_that_swallows_half_the_brain_is_no_precise_detection():
    truth = Truth(line("0011" + "0" * 26 + "11" + "0" * 8) > 0)
    found = truth.detection(line("1" * 20 + "0" * 20), voxel_mm3=100)
    assert (found["lesion_precision"], found["false_clusters"], found["lesion_f1"]) == (0, 1, 0)
    # Beside a true cluster, it adds nothing to the recall either.
    found = truth.detection(line("1" * 20 + "0" * 10 + "22" + "0" * 8), voxel_mm3=100)
    assert (found["lesion_sensitivity"], found["lesion_f1"]) == (1, 1 / 2)


def test_outlines_worked_by_hand():
    lesion, labels, ignore = np.zeros((3, 3, 4, 30), int)
    lesion[1, 1, 2:4], labels[1, 1, 8:13], ignore[1, 1, 12] = 1, 1, 1
    # The cluster's four voxels that count lie 5 to 8 voxels of 2 mm from the lesion.
    found = Truth(lesion > 0, ignore=ignore > 0).outline(labels, (7, 5, 2))
    assert found == pytest.approx({"hd95_mm": 2 * (5 + 0.95 * 3), "volume_error": 1})
    np.testing.assert_equal(Truth(lesion > 0).outline(0 * labels, (1, 1, 1)), {"hd95_mm": math.nan, "volume_error": 1})
    assert all(map(math.isnan, Truth(0 * lesion > 0).outline(labels, (1, 1, 1)).values()))


@pytest.mark.filterwarnings("error:.*always_return_as_numpy")
@given(st.integers(0, 9999), st.sampled_from([1, 6]))
def test_the_hausdorff_distance_against_scipy(seed, slices):
    rng = np.random.default_rng(seed)
    fields = (ndimage.gaussian_filter(rng.normal(size=(slices, 12, 14)), 2) for _ in range(2))
    masks, voxel_mm = [field > np.quantile(field, rng.uniform(0.4, 0.95)) for field in fields], rng.uniform(0.5, 3, 3)
    edges = [mask ^ ndimage.binary_erosion(mask.squeeze()) for mask in masks]
    distances = [ndimage.distance_transform_edt(~to, voxel_mm)[start] for start, to in (edges, edges[::-1])]
    assert Truth(masks[0]).outline(masks[1], voxel_mm) == pytest.approx(
        {
            "hd95_mm": max(np.percentile(one, 95) for one in distances),
            "volume_error": abs(masks[1].sum() - masks[0].sum()) / masks[0].sum(),
        },
        rel=1e-5,
    )


def test_what_is_undefined():
    healthy = Truth(line("0000") > 0).detection(line("1020"))
    np.testing.assert_array_equal(list(healthy.values()), [math.nan] * 3 + [2] + [math.nan] * 4)
    missed = Truth(line("0100") > 0).detection(line("0000"), voxel_mm3=50)
    np.testing.assert_array_equal(list(missed.values()), [0, 0, math.nan, 0, 0, 0, math.nan, math.nan])


@given(st.integers(0, 9999))
def test_against_loops(seed):
    rng = np.random.default_rng(seed)
    lesion, marked, outside, ignore = (rng.random((5, 7, 9)) < share for share in (0.08, 0.1, 0.1, 0.1))
    labels, _ = ndimage.label(marked & ~outside, np.ones((3, 3, 3)))
    found = Truth(lesion, ~outside, ignore).detection(labels, voxel_mm3=20)
    lesion, marked = lesion & ~ignore, marked & ~outside & ~ignore
    lesions, count = ndimage.label(lesion, np.ones((3, 3, 3)))
    ranks = list(set(labels[marked]))
    true = [lesion[(labels == rank) & marked].mean() >= 0.3 for rank in ranks]
    in_true = np.isin(labels, np.compress(true, ranks))
    recall = np.mean([in_true[lesions == n].any() for n in range(1, count + 1) if (lesions == n).sum() > 1])
    assert found["lesion_f1"] == pytest.approx(2 / (1 / recall + 1 / np.mean(true)) if recall else 0)
    assert dict(list(found.items())[:4]) == pytest.approx(
        {
            "dice": 2 * (lesion & marked).sum() / (lesion.sum() + marked.sum()),
            "lesion_sensitivity": np.mean([marked[lesions == number + 1].any() for number in range(count)]),
            "lesion_precision": np.mean(true),
            "false_clusters": len(true) - sum(true),
        }
    )
