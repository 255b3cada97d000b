"""What commands print on standard output."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uad_lightning.scoring.results import Results

VOXELS = ("auroc", "auroc30", "aupr", "prevalence", "aupro", "aupro30", "best_dice")
METRICS = (*VOXELS, "dice", "lesion_f1", "controls_flagged", "scan_auroc")
POOLED = (*VOXELS, "scan_auroc")
VERDICT = ("flagged", "p_value", "clusters", "volume_ml", "scan_score")


def show(result: Any) -> None:
    if isinstance(result, Path | list):
        print(*(result if isinstance(result, list) else [result]), sep="\n")
    elif isinstance(result, dict):
        _show_table(list(result.items()))
    else:
        _show_results(result)


def _show_results(results: "Results") -> None:
    if results.rows and METRICS[0] in results.rows[0]:
        _show_scope(results, "overall", "detector", METRICS)
        _show_scope(results, "pooled", "all pixels pooled", POOLED)
    elif results.rows:
        main = [row for row in results.rows if row["detector"] == results.rows[0]["detector"]]
        _show_table(
            [
                ("scan", *VERDICT),
                *(
                    [
                        " ".join(filter(None, (row["participant_id"], row["session_id"]))),
                        *(row.get(name) for name in VERDICT),
                    ]
                    for row in main
                ),
            ]
        )
    print(results.folder / "report.html")


def _show_scope(results: "Results", scope: str, title: str, metrics: Sequence[str]) -> None:
    if rows := [row for row in results.summary if row["scope"] == scope]:
        _show_table([(title, *metrics), *([row["detector"], *(row[f"{m}_mean"] for m in metrics)] for row in rows)])


def _show_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[_text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _text(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "n/a"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.3f}" if isinstance(value, float) else str(value)
