from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from uad_lightning.core.records import ScanRecord
from uad_lightning.data.splits import assign_folds, assign_splits


def controls(count, session=None):
    return [ScanRecord(f"sub-{number}", {}, session, group="control") for number in range(count)]


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (0, [0, 0, 0, 0]),
        (1, [1, 0, 0, 0]),
        (2, [1, 1, 0, 0]),
        (4, [2, 1, 1, 0]),
        (7, [4, 1, 1, 1]),
        (49, [29, 7, 7, 6]),
        (50, [27, 2, 19, 2]),
        (100, [60, 14, 19, 7]),
        (150, [90, 20, 20, 20]),
    ],
)
def test_shares_of_controls(count, expected):
    counts = Counter(record.split for record in assign_splits(controls(count), seed=0))
    assert [counts[split] for split in ("train", "val", "calibration", "test")] == expected


def test_a_control_who_became_a_patient_is_tested():
    later = [ScanRecord(f"sub-{number}", {}, "2", group="patient") for number in range(10)]
    records = assign_splits(controls(20, "1") + later, seed=0)
    assert {record.split for record in records[:10] + records[20:]} == {"test"}
    assert sum(record.split == "train" for record in records) == 6


@given(st.permutations(controls(12, "1") + controls(5, "2")), st.integers())
def test_splits_follow_participants_not_rows(records, seed):
    expected = {record.participant_id: record.split for record in assign_splits(controls(12), seed)}
    assigned = assign_splits(records, seed)
    assert [(r.name, r.split) for r in assigned] == [(r.name, expected[r.participant_id]) for r in records]


def test_the_seed_matters():
    assert assign_splits(controls(30), seed=0) != assign_splits(controls(30), seed=1)


@pytest.mark.parametrize("seed", range(3))
def test_age_sex_and_site_are_balanced(seed):
    rng = np.random.default_rng(seed)
    ages = [None if number % 15 == 0 else rng.uniform(20, 80) for number in range(150)]
    people = [
        ScanRecord(str(number), {}, age=age, sex=("F", "M", "F", None)[number % 4], site="ab"[number < 45])
        for number, age in enumerate(ages)
    ]
    assigned = assign_splits(people, seed)
    for split in ("train", "val", "calibration", "test"):
        own = [record for record in assigned if record.split == split]
        # By chance, 20 people's mean age would be off by 4 years, and these counts by 2.
        assert np.mean([r.age for r in own if r.age]) == pytest.approx(np.mean([age for age in ages if age]), abs=2)
        assert sum(record.site == "b" for record in own) == pytest.approx(0.3 * len(own), abs=1)
        assert sum(record.sex == "F" for record in own) == pytest.approx(0.5 * len(own), abs=1)


@given(st.integers(5, 70), st.integers(2, 5), st.integers(0, 9))
def test_folds_test_each_control_once(count, folds, seed):
    tables = assign_folds([*controls(count), ScanRecord("ill", {}, group="patient")], folds, seed)
    tested = Counter(record.name for table in tables for record in table if record.split == "test")
    assert tested == {"ill": folds} | {f"sub-{number}": 1 for number in range(count)}
    for table in tables:
        counts = Counter(record.split for record in table)
        assert abs(counts["test"] - 1 - count / folds) < 1
        assert count < 50 or (counts["calibration"] >= 19 and counts["train"] and counts["val"])
