"""A seeded split by participant, for tables that have none."""

from collections.abc import Sequence
from dataclasses import replace

from uad_lightning.core.files import digest
from uad_lightning.core.records import ScanRecord, Split

TRAIN_SHARE = 0.6
HELD_OUT: tuple[Split, ...] = ("val", "calibration", "test")


def assign_splits(records: Sequence[ScanRecord], seed: int) -> list[ScanRecord]:
    """`records` in the same order, each with a split that depends only on the seed and on who is in the table.

    Anyone with a patient row is tested. Of the others, 60% train, and the rest are dealt to `HELD_OUT` in turn.
    """
    patients = {record.participant_id for record in records if record.group == "patient"}
    # Ordering by a hash, unlike a shuffle, gives the same split under every version of numpy and Python.
    controls = sorted({record.participant_id for record in records} - patients, key=lambda name: digest([seed, name]))
    training = round(TRAIN_SHARE * len(controls))
    splits: dict[str, Split] = dict.fromkeys(patients, "test")
    for rank, name in enumerate(controls):
        splits[name] = "train" if rank < training else HELD_OUT[(rank - training) % len(HELD_OUT)]
    return [replace(record, split=splits[record.participant_id]) for record in records]
