"""The figures that need all of an evaluation's scans: its best threshold, and the rows of `summary.tsv`."""

from collections.abc import Mapping, Sequence
from typing import Any

from uad_lightning.core.records import ScanRecord
from uad_lightning.metrics import DETECTION_METRICS, OUTLINE_METRICS, VOXEL_METRICS, summarise
from uad_lightning.metrics.fidelity import FIDELITY_METRICS
from uad_lightning.metrics.one_threshold import DiceCurve, best_threshold
from uad_lightning.metrics.truth import CLUSTER_METRICS
from uad_lightning.scoring.evaluations import scan_name
from uad_lightning.scoring.strata import STRATA, strata_of

Row = dict[str, Any]
METRICS = (
    *VOXEL_METRICS,
    "prevalence",
    "lesion_outside_mask",
    *DETECTION_METRICS,
    *OUTLINE_METRICS,
    "lesion_ml",
    "dataset_dice",
)
SHARES = ("controls_flagged", "patients_flagged")
SUMMARY_KEYS = ("detector", "scope", "site", "label", "defect", "stratum")
"""The columns that say what a row of the summary is about."""
LABEL_SCOPES = {"overall": "label", "site": "label_site"}


def rows_of(entries: Sequence[Mapping[str, Any]]) -> list[Row]:
    """The rows of the scans' entries. Those with lesions gain their Dice at the detector's `dataset_threshold`."""
    curves: dict[str, dict[str, DiceCurve]] = {}
    for entry in entries:
        for detector, stored in entry.get("dice_curves", {}).items():
            curves.setdefault(detector, {})[entry["name"]] = DiceCurve.from_json(stored)
    gained = {}
    for detector, by_scan in curves.items():
        threshold, values = best_threshold(list(by_scan.values()))
        for name, dice in zip(by_scan, values, strict=True):
            gained[detector, name] = {"dataset_dice": dice, "dataset_threshold": threshold}
    return [row | gained.get((row["detector"], entry["name"]), {}) for entry in entries for row in entry["rows"]]


def summary_of(rows: Sequence[Row], label_rows: Sequence[Row], records: Sequence[ScanRecord]) -> list[Row]:
    """Each detector's means: overall, and by site, lesion label and stratum. `controls` counts those with a verdict."""
    by_name = {record.name: record for record in records}
    rows = [
        row | {f"{row['group']}s_flagged": row.get("flagged")} | strata_of(by_name.get(name), row.get("lesion_ml"))
        for row, name in zip(rows, map(scan_name, rows), strict=True)
    ]
    columns = [*METRICS, *SHARES, *(name for name in FIDELITY_METRICS if any(name in row for row in rows))]

    def lines(own: Sequence[Row]) -> list[Row]:
        judged = [(row["detector"], row["site"]) for row in own if row.get("controls_flagged") is not None]
        return [
            line | {"controls": sum(one == line["detector"] and line["site"] in (None, site) for one, site in judged)}
            for line in summarise(own, columns, CLUSTER_METRICS)
        ]

    summary = lines(rows)
    for label in sorted({row["label"] for row in label_rows}):
        own = lines([row for row in label_rows if row["label"] == label])
        summary += [line | {"scope": LABEL_SCOPES[line["scope"]], "label": label} for line in own]
    for scope in STRATA:
        for stratum in sorted({str(row[scope]) for row in rows if scope in row}):
            own = lines([row | {"site": None} for row in rows if row.get(scope) == stratum])
            summary += [line | {"scope": scope, "stratum": stratum} for line in own]
    return summary
