"""The wandb dashboards. Importing this needs wandb-workspaces, and building them needs no server."""

from typing import Any

import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws

from uad_lightning.reports.cohort_page import LESION_TITLES, THRESHOLD_TITLES, VOXEL_TITLES

SVM_TITLES = {
    "hinge": "Hinge cost",
    "outside_share": "Share outside the SVM",
    "support_share": "Share of support vectors",
    "rho": "ρ",
}
CURVE_TITLES = {
    "roc": "ROC: sensitivity against false-positive rate",
    "pr": "PR: precision against recall",
    "pro": "PRO: overlap per lesion against false-positive rate",
}
COMPARED = ("aupr", "auroc", "auroc30", "aupro", "aupro30", "best_dice")
AT_THRESHOLD = ("controls_flagged", "patients_flagged", "dice", "lesion_sensitivity")
MAX_RUNS = 50


def workspaces(entity: str, project: str, group: str | None) -> dict[str, Any]:
    """The views by name. Test results have one of their own, so that settings can be chosen without seeing them."""
    views = {"training": _training(), "validation": _results("validation"), "test": _results("evaluation")}
    return {
        name: ws.Workspace(
            entity=entity,
            project=project,
            name=f"{name.capitalize()}: {_plain(group)}" if group else name.capitalize(),
            sections=[ws.Section(name=title, panels=panels, is_open=True) for title, panels in sections.items()],
            settings=ws.WorkspaceSettings(x_axis="step", max_runs=MAX_RUNS),
            runset_settings=ws.RunsetSettings(
                filters=f"Metric('Group') == '{_escaped(group)}'" if group else "",
                groupby=[ws.Metric("Group"), ws.Metric("JobType"), ws.Config("method")],
            ),
        )
        for name, sections in views.items()
    }


def _training() -> dict[str, list[Any]]:
    """Terms are found by pattern, since each family of models has its own."""
    return {
        "Losses": [
            wr.LinePlot(title="Loss", x="step", y=["train/loss", "val/loss"]),
            wr.LinePlot(title="Terms in training", x="step", metric_regex="^train/[^/]+$"),
            wr.LinePlot(title="Terms in validation", x="step", metric_regex="^val/[^/]+$"),
            wr.LinePlot(title="Gradient norm of each term", x="step", metric_regex="^gradient_norm/.+$", log_y=True),
        ],
        "One-class SVM": [
            wr.LinePlot(title=title, x="step", y=[f"train/svm/{name}", f"val/svm/{name}"])
            for name, title in SVM_TITLES.items()
        ],
        "Reconstructions (with tracker.subject_data)": [
            wr.MediaBrowser(title="Inputs above their reconstructions", media_keys=["reconstructions"], num_columns=1)
        ],
    }


def _results(section: str) -> dict[str, list[Any]]:
    def bars(title: str, metric: str, *others: str) -> Any:
        keys = [f"{section}/default/{metric}", *(f"{section}/{other}" for other in others)]
        return wr.BarPlot(title=title, metrics=[*keys], groupby_aggfunc="mean", groupby_rangefunc="stddev")

    return {
        "By method": [
            bars("AU PR, beside the blind map and chance", "aupr", "blind/aupr", "default/prevalence"),
            *(bars(VOXEL_TITLES[name], name) for name in COMPARED[1:]),
        ],
        "At the calibrated threshold": [bars((THRESHOLD_TITLES | LESION_TITLES)[name], name) for name in AT_THRESHOLD],
        "By site": [
            _chart("bar", f"{section}/sites", VOXEL_TITLES[name], label="site", value=f"{name}_mean")
            for name in COMPARED
        ],
        "Curves": [
            _chart("line", f"{section}/curves", title, x=f"{name}_x", y=f"{name}_y")
            for name, title in CURVE_TITLES.items()
        ],
        "Every detector": [wr.WeavePanelSummaryTable(table_name=f"{section}/summary")],
        "Subjects (with tracker.subject_data)": [
            wr.MediaBrowser(title="Maps", media_keys=[f"{section}/maps"], num_columns=3),
            wr.WeavePanelSummaryTable(table_name=f"{section}/scans"),
        ],
    }


def _chart(kind: str, table: str, title: str, **columns: str) -> Any:
    """One of wandb's built-in charts, on a table that each run logged."""
    return wr.CustomChart(
        query={"summaryTable": {"tableKey": table}},
        chart_name=f"wandb/{kind}/v0",
        chart_fields=columns,
        chart_strings={"title": title},
    )


def _escaped(text: str) -> str:
    """A filter is parsed as Python, after a rewriting of < and = that does not spare its strings."""
    return "".join(f"\\U{ord(character):08x}" for character in text)


def _plain(text: str) -> str:
    """wandb refuses a view whose name has a symbol, such as + or =."""
    return "".join(character if character.isalnum() or character in "-_." else " " for character in text)
