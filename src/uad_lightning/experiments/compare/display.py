"""A comparison's numbers, arranged once for both the page and LaTeX."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from uad_lightning.experiments.compare.tables import MEASURES, POOLED, THESIS_ALPHA, Comparison, Row
from uad_lightning.experiments.latex import escape, tabular

OVERALL_TABLES = {
    "voxels": "Voxel metrics",
    "threshold": "At the calibrated threshold",
    "lesions": "Lesion by lesion",
    "reconstructions": "Reconstructions",
}
TITLES = OVERALL_TABLES | {
    "pooled": "All pixels pooled",
    "site": "By site",
    "lesion_load": "By the lesions' total volume",
    "site_alarms": "False alarms by site",
    "age_band": "False alarms by age",
    "sex": "False alarms by sex",
    "label": "By lesion label",
    "label_site": "By lesion label and site",
    "defect": "By defect",
    "pooled_defect": "Pixels pooled, by defect",
    "disease": "By disease",
    "disease_severity": "By disease and severity",
}
OWN_METRICS = {
    "lesion_load": ("aupr", "dataset_dice", "dice", "lesion_f1", "hd95_mm", "volume_error", "patients_flagged"),
    "site_alarms": ("controls_flagged",),
    "age_band": ("controls_flagged", "false_clusters"),
    "sex": ("controls_flagged", "false_clusters"),
}


@dataclass(frozen=True)
class Block:
    """The `summary` lines of one stratum: `cells[name][metric]`. `unproven` metrics failed Kruskal-Wallis."""

    name: str | None
    cells: dict[str, dict[str, Row]]
    participants: dict[str, int]
    unproven: set[str]

    def fewer(self, line: Row) -> int:
        """A cell's own number of participants if it is below that of its column, and otherwise 0."""
        count: int = line.get("participants", 0)
        return count if count < self.participants[line["metric"]] else 0


@dataclass(frozen=True)
class Table:
    """A `pooled` table has no participants, so its only spread is over seeds."""

    title: str
    metrics: list[str]
    blocks: list[Block]
    pooled: bool


def arrange(comparison: Comparison) -> dict[str, Table]:
    """The tables that have anything in them. Most strata show the voxel metrics, or without any the verdicts."""
    groups = {key: [metric for metric in comparison.metrics if MEASURES[metric].table == key] for key in OVERALL_TABLES}
    tables = {}
    for key, title in TITLES.items():
        pooled, scope = key.startswith("pooled"), "overall" if key in groups else key.removesuffix("_alarms")
        metrics = list(POOLED) if pooled else groups.get(key, groups["voxels"] or groups["threshold"])
        metrics = (
            [metric for metric in OWN_METRICS[key] if metric in comparison.metrics] if key in OWN_METRICS else metrics
        )
        strata = dict.fromkeys(line["stratum"] for line in comparison.summary if line["scope"] == scope)
        if blocks := [block for name in strata if (block := _block(comparison, scope, name, metrics)).cells]:
            tables[key] = Table(title, metrics, blocks, pooled)
    return tables


def _block(comparison: Comparison, scope: str, name: str | None, metrics: Sequence[str]) -> Block:
    def own(lines: Sequence[Row]) -> list[Row]:
        return [
            line for line in lines if (line["scope"], line["stratum"]) == (scope, name) and line["metric"] in metrics
        ]

    cells: dict[str, dict[str, Row]] = {}
    participants: dict[str, int] = {}
    for line in own(comparison.summary):
        cells.setdefault(line["name"], {})[line["metric"]] = line
        participants[line["metric"]] = max(participants.get(line["metric"], 0), line.get("participants", 0))
    cells = {name: row for name, row in cells.items() if not all(math.isnan(line["mean"]) for line in row.values())}
    unproven = {line["metric"] for line in own(comparison.kruskal_dunn) if line["kruskal_p"] >= THESIS_ALPHA}
    return Block(name, cells, participants, unproven)


def figure(value: float | None) -> str:
    """Three decimals, or two digits of a value so small that it would read as zero."""
    if value is None or math.isnan(value):
        return "n/a"
    decimals = 2 if abs(value) >= 10 else 3
    if 1e-6 <= (size := float(f"{abs(value):.2g}")) < 1e-3:
        decimals = 1 - math.floor(math.log10(size))
    return f"{value:z.{decimals}f}".replace("-", "−")


def interval(line: Row) -> str:
    return "" if math.isnan(line.get("ci_low", math.nan)) else f"[{figure(line['ci_low'])}, {figure(line['ci_high'])}]"


def plus_minus(line: Row) -> str:
    """The deviation over participants, or over seeds where there are none. That of a share says nothing new."""
    std: float = line["std"] if "std" in line else line.get("seed_std", math.nan)
    return "" if math.isnan(std) or MEASURES[line["metric"]].share else f"± {figure(std)}"


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else figure(p)


def latex_table(table: Table, spread: str) -> str:
    """Means with the `spread` "std", as in the thesis, or "ci"."""

    def cell(line: Row | None, block: Block) -> str:
        if line is None:
            return ""
        mean, beside = escape(figure(line["mean"])), interval(line) if spread == "ci" else plus_minus(line)
        marked = rf"\textbf{{{mean}}}" if line.get("best") else mean + r"$^\dagger$" * line.get("leading", False)
        count = f"($n = {fewer}$)" if (fewer := block.fewer(line)) else ""
        return " ".join(filter(None, [marked, escape(beside), count]))

    def rows(block: Block) -> list[list[str]]:
        counts = [
            f"$n = {block.participants[metric]}${'$^*$' * (metric in block.unproven)}"
            if block.participants.get(metric)
            else ""
            for metric in table.metrics
        ]
        heading = "" if block.name is None else rf"\emph{{{escape(block.name)}}}"
        lines = (
            [escape(name), *(cell(own.get(key), block) for key in table.metrics)] for name, own in block.cells.items()
        )
        return [row for row in ([heading, *counts], *lines) if any(row)]

    comment = (
        f"Mean {'[95% interval]' if spread == 'ci' else 'and standard deviation'} over n participants. Bold: the best "
        "mean. Dagger: Dunn's test does not put the row below it at p < 0.01, which does not show them to be equal. "
        "*: Kruskal-Wallis finds no difference, so nothing is marked."
    )
    if table.pooled:
        comment = "Over the pixels of all pictures: the mean and standard deviation over seeds."
    header = ["Method", *(escape(MEASURES[metric].title) for metric in table.metrics)]
    return tabular(header, [rows(block) for block in table.blocks], 1, comment)


def latex_pairs(lines: Sequence[Row], metric: str, tests: int) -> str:
    """`lines` may be only some of the `tests` that Holm's correction covers."""

    def row(line: Row) -> list[str]:
        difference = f"{figure(line['difference'])} {interval(line)}"
        cells = (line["first"], line["second"], line["participants"], difference)
        return [escape(str(cell)) for cell in (*cells, p_value(line["p"]), p_value(line["p_holm"]))]

    header = ["First", "Second", "$n$", f"Difference in {escape(MEASURES[metric].title)}", "$p$", "Holm's $p$"]
    comment = (
        "First minus second [95% interval, not corrected], and Wilcoxon's signed-rank test. "
        f"Holm's correction covers all {tests} pairs of this metric."
    )
    return tabular(header, [list(map(row, lines))], 2, comment)
