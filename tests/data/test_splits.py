from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from uad_lightning.core.records import ScanRecord
from uad_lightning.data.splits import assign_splits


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
