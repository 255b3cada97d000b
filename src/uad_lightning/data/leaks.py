"""Guards against learning from patients, and against testing on anyone who was learnt from."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.progress import track
from uad_lightning.core.records import ScanRecord, person_key
from uad_lightning.core.threads import thread_map
from uad_lightning.data.copies import Sketch, copies, originals, sketch
from uad_lightning.data.images import image_digest


def training_faults(records: Sequence[ScanRecord], allow_patients: bool = False) -> list[str]:
    """What would let patients, or held-out data, into a model. Unreadable files are left to `check_scans`."""
    faults = []
    if any(record.group is None for record in records):
        faults.append(
            "there is no group column, but training must know who is healthy. "
            "Add a column called group, with control or patient in every row."
        )
    faults += misplaced_patients(records, allow_patients)
    return [*faults, *_participants_in_two_splits(records), *_files_in_two_splits(records)]


def misplaced_patients(records: Sequence[ScanRecord], allow_patients: bool) -> list[str]:
    """Patients never calibrate, and are in `train` only with `allow_patients`."""
    remedies = {"calibration": "Move it to test."}
    if not allow_patients:
        remedies["train"] = "Move it to test, or if it is there for a supervised rival, set data.allow_patients true."
    return [
        f"{record.name} is a patient in the {record.split} split, which must hold only controls. {remedy}"
        for record in records
        if record.group == "patient" and (remedy := remedies.get(record.split or ""))
    ]


def reuse_faults(
    records: Sequence[ScanRecord],
    used_ids: Collection[str],
    used_digests: Collection[str],
    used_sketches: Sequence[Sketch] = (),
) -> list[str]:
    """Records that cannot be evaluated fairly, as the run used their participant or one of their files."""
    ids, digests = set(map(person_key, used_ids)), set(used_digests)
    used = "was used to train, validate or calibrate this run, but evaluation needs unseen people"
    faults = [
        f"participant {record.participant_id} {used}. Remove their rows, or change the id if this is someone else."
        for record in records
        if person_key(record.participant_id) in ids
    ]
    strangers = [record for record in records if person_key(record.participant_id) not in ids]
    contents, known = _contents(strangers), np.array(used_sketches)
    sketches = dict(zip(contents, thread_map(sketch, contents), strict=True)) if len(known) else {}
    digests |= {contents[path] for path, one in sketches.items() if len(copies(one, known))}
    faults += [
        f"{path} of {record.name} is identical to a file that {used}. Remove the row, or correct its path."
        for record in strangers
        for path in record.channels.values()
        if contents[path] in digests
    ]
    return list(dict.fromkeys(faults))


def _participants_in_two_splits(records: Sequence[ScanRecord]) -> Iterator[str]:
    splits: dict[str, set[str]] = defaultdict(set)
    for record in records:
        if record.split:
            splits[record.participant_id].add(record.split)
    for participant, found in splits.items():
        if len(found) > 1:
            yield (
                f"participant {participant} is in the splits {' and '.join(sorted(found))}, but splits must not share "
                "people. Put all of their rows in one."
            )


def _files_in_two_splits(records: Sequence[ScanRecord]) -> Iterator[str]:
    contents = _contents(records)
    contents = {path: contents[first] for path, first in originals(list(contents)).items()}
    uses: dict[str, dict[str, str]] = defaultdict(dict)
    for record in records:
        for path in record.channels.values():
            if record.split:
                uses[contents[path]].setdefault(record.split, f"{path} ({record.name}, {record.split})")
    for by_split in uses.values():
        if len(by_split) > 1:
            yield (
                f"{' and '.join(by_split.values())} are the same file or identical copies, but splits must not share "
                "scans. Correct the paths, or keep one row."
            )


def _contents(records: Sequence[ScanRecord]) -> dict[Path, str]:
    """The digest of each channel file. One that cannot be read goes by its path."""

    def identify(path: Path) -> str:
        try:
            return image_digest(path)
        except UserError:
            return str(path)

    paths = list(dict.fromkeys(path for record in records for path in record.channels.values()))
    digests = list(track(thread_map(identify, paths), "Comparing files", len(paths)))
    return dict(zip(paths, digests, strict=True))
