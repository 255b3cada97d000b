"""What commands print on standard output."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from uad_lightning.pipeline.evaluation import Evaluation

HEADLINE = ("auroc", "auroc30", "aupr", "prevalence", "aupro", "aupro30", "best_dice")


def show(result: Any) -> None:
    if isinstance(result, Path):
        print(result)
    elif isinstance(result, dict):
        width = max(map(len, result))
        print("\n".join(f"{name:<{width}}  {text}" for name, text in result.items()))
    else:
        _show_evaluation(result)


def _show_evaluation(evaluation: "Evaluation") -> None:
    if rows := [row for row in evaluation.summary if row["scope"] == "overall" and row["scans"]]:
        width = max(len("detector"), *(len(row["detector"]) for row in rows))
        print(f"{'detector':<{width}}  scans", *(f"{name:>10}" for name in HEADLINE))
        for row in rows:
            print(
                f"{row['detector']:<{width}}  {row['scans']:>5}", *(f"{row[f'{name}_mean']:10.3f}" for name in HEADLINE)
            )
    print(evaluation.folder / "report.html")
