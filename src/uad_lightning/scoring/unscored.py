"""The scans that were submitted and have no result: their rows of `unscored.tsv`, and what they count as."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from uad_lightning.cohort.scans import ScanReader
from uad_lightning.core.geometry import Grid, voxel_mm3
from uad_lightning.core.records import ScanRecord
from uad_lightning.core.wording import without_folders
from uad_lightning.io.pseudonyms import without_identity
from uad_lightning.metrics import VOXEL_METRICS, Truth
from uad_lightning.metrics.truth import LESION_SIZES

UNSCORED = "unscored.tsv"
COLUMNS = ("participant_id", "session_id", "reason")
"""An evaluation adds the scan's group and the like, and its `missed_lesions`."""
WHOLE_MASK = "all"
NOTHING_FOUND = {"dice": 0.0, "lesion_sensitivity": 0.0, "lesion_f1": 0.0, "volume_error": 1.0}
Row = Mapping[str, Any]


def lesion_ml(voxels: int, grid: Grid) -> float:
    """The volume of a scan's lesions. It is NaN without any, and for a picture."""
    return voxels * voxel_mm3(grid) / 1000 if voxels and not grid.is_picture else math.nan


def missed_lesions(record: ScanRecord, reader: ScanReader) -> dict[str, Any]:
    """The `missed_labels` in a record's mask, as `1,2`, or `all` if labels are not told apart, and their `lesion_ml`.

    `missed_sizes` names the `LESION_SIZES` that it has lesions of. All three are None without a lesion. A mask that
    cannot be read is taken to hold one, unless it is a control's.
    """
    found, volume, sizes = None if record.lesion is None or record.group == "control" else WHOLE_MASK, math.nan, []
    if record.lesion is not None:
        with suppress(Exception):
            labels, grid = reader.read_lesion_mask(record.lesion)
            found = (",".join(map(str, labels.by_label)) or WHOLE_MASK) if labels.lesion.any() else None
            volume = lesion_ml(int(np.count_nonzero(labels.lesion)), grid)
            shares = Truth(labels.lesion).detection(np.zeros_like(labels.lesion), voxel_mm3(grid))
            sizes = [name for name in LESION_SIZES if shares[name] == 0 and not grid.is_picture]
    return {
        "missed_labels": found,
        "missed_sizes": ",".join(sizes) or None,
        "lesion_ml": None if math.isnan(volume) else volume,
    }


def unscored_row(record: ScanRecord, about: Row, faults: Sequence[str]) -> dict[str, Any]:
    return {**about, "reason": without_folders(without_identity(" ".join(faults), record))}


def missed_rows(
    unscored: Iterable[Row], mapped: Mapping[str, bool], outlined: bool, judged: bool
) -> Iterator[dict[str, Any]]:
    """Rows like those of `metrics.tsv`, in which each detector finds nothing in the `unscored` patients and lesions.

    `mapped` says of each detector whether it gives maps. `outlined` says whether there is a threshold, and `judged`
    whether there are verdicts too, which a run that claims no false-alarm rate does not give.
    A patient ranks below every control. A control gets no verdict, as clearing it would reward a refusal.
    """
    for row in unscored:
        about = {name: cell for name, cell in row.items() if name != "reason"}
        for detector, has_map in mapped.items():
            values: dict[str, Any] = {}
            if row.get("group") == "patient" and judged:
                values["flagged"] = False
            if row.get("missed_labels") and has_map:
                values |= dict.fromkeys(VOXEL_METRICS, 0.0) | {"dataset_dice": 0.0, "lesion_outside_mask": 1.0}
                sizes = [name for name in LESION_SIZES if name in (row.get("missed_sizes") or "")]
                values |= NOTHING_FOUND | dict.fromkeys(sizes, 0.0) if outlined else {}
            lowest = -math.inf if row.get("group") == "patient" else None
            yield about | {"detector": detector, "scan_score": lowest} | values


def by_label(missed: Iterable[Row]) -> list[dict[str, Any]]:
    """The `missed_rows` as rows of `label_metrics.tsv`."""
    of_whole_scan = ("scan_score", "flagged", "dataset_dice", "lesion_ml", *LESION_SIZES)
    return [
        {name: value for name, value in row.items() if name not in of_whole_scan} | {"label": int(label)}
        for row in missed
        if "auroc" in row and row["missed_labels"] != WHOLE_MASK
        for label in row["missed_labels"].split(",")
    ]
