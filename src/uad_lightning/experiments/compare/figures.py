"""The figures of a comparison, at sizes that fit a paper's page."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from PIL import Image

from uad_lightning.experiments.compare.maps import Evidence, Example
from uad_lightning.experiments.compare.tables import MEASURES, Comparison
from uad_lightning.experiments.entries import Entry
from uad_lightning.experiments.figures import DASHES, DPI, FONTS, WIDTH, save_figures
from uad_lightning.metrics.curves import ABSCISSAS
from uad_lightning.metrics.statistics import defined
from uad_lightning.metrics.truth import CLUSTER_METRICS
from uad_lightning.reports.pictures import HEAT, overlay, thumbnail

FIGURES = ("metrics", "curves", "maps")
MAX_COLUMNS = 7
LABEL_LENGTH = 45
SIDES = ((0.02, "R", "left"), (0.98, "L", "right"))
AXES = (
    ("ROC", "False-positive rate", "True-positive rate"),
    ("PR", "Recall", "Precision"),
    ("PRO", "False-positive rate", "Per-region overlap"),
)


def write_figures(folder: Path, comparison: Comparison, evidence: Evidence, metric: str) -> dict[str, str]:
    """Write a PNG and a PDF of each figure that there is something to draw in, and return their data URIs."""
    return save_figures(folder, _figures(comparison, evidence, metric), DPI, FONTS, pdf=True)


def _figures(comparison: Comparison, evidence: Evidence, metric: str) -> Iterator[tuple[str, Figure]]:
    styles = _styles(comparison.entries)
    if comparison.having(metric):
        yield "metrics", _intervals(comparison, metric, styles)
    if evidence.curves:
        yield "curves", _curves(evidence.curves, comparison.chance("aupr"), styles)
    if evidence.examples:
        yield "maps", _maps(evidence.examples, list(styles))


def _styles(rows: Sequence[Entry]) -> dict[str, dict[str, Any]]:
    """A colour for each method, and black for the baselines. Rows of one colour differ in their dashes."""
    colours = [colormaps["tab20"](index) for start in (0, 1) for index in range(start, 20, 2) if index not in (14, 15)]
    methods = list(dict.fromkeys(row.method for row in rows if not row.is_baseline))
    styles: dict[str, dict[str, Any]] = {}
    for row in rows:
        colour = "black" if row.is_baseline else colours[methods.index(row.method) % len(colours)]
        earlier = sum(style["color"] == colour for style in styles.values())
        styles[row.name] = {"color": colour, "linestyle": DASHES[earlier % len(DASHES)]}
    return styles


def _intervals(comparison: Comparison, metric: str, styles: Mapping[str, Any]) -> Figure:
    """Each row's participants as dots, with their mean and its interval, for `metric` and two others."""
    metrics = [name for name in dict.fromkeys([metric, "aupr", "auroc", "best_dice"]) if comparison.having(name)][:3]
    rows = [row for row in comparison.entries if any(row in comparison.having(name) for name in metrics)]
    lines = {(line["name"], line["metric"]): line for line in comparison.summary if line["scope"] == "overall"}
    labels = [_wrapped(row.name, LABEL_LENGTH) for row in rows]
    height = 0.22 + 0.08 * max(label.count("\n") for label in labels)
    figure = Figure((WIDTH, 0.7 + height * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, metrics, strict=True):
        for place, row in enumerate(rows):
            line, colour = lines[row.name, name], styles[row.name]["color"]
            values = defined(comparison.values(row, name))
            heights = place + np.linspace(-0.27, 0.27, len(values) + 2)[1:-1]
            axes.plot(values, heights, "o", color=colour, alpha=0.3, markersize=2.5, markeredgewidth=0)
            axes.plot([line["ci_low"], line["ci_high"]], [place, place], color=colour, linewidth=1.3)
            axes.plot(line["mean"], place, "D", color=colour, markersize=3.5)
            if name in CLUSTER_METRICS:
                axes.text(
                    1, place - 0.1, f"n = {len(values)}", ha="right", size=6, transform=axes.get_yaxis_transform()
                )
        if not math.isnan(chance := comparison.chance(name)):
            axes.axvline(chance, color="grey", linestyle=":", linewidth=0.8)
        axes.set_xlabel(MEASURES[name].title)
    panels[0].set_yticks(range(len(rows)), labels)
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    return figure


def _curves(curves: Mapping[str, np.ndarray], prevalence: float, styles: Mapping[str, Any]) -> Figure:
    names = [_shortened(name, 2 * LABEL_LENGTH) for name in (*curves, "chance")]
    columns = max(1, min(5, 110 // (max(map(len, names)) + 10)))
    figure = Figure((WIDTH, 2.6 + 0.16 * math.ceil(len(names) / columns)), layout="constrained")
    panels = figure.subplots(1, 3)
    for index, (axes, (title, across, up)) in enumerate(zip(panels, AXES, strict=True)):
        for name, heights in curves.items():
            axes.plot(ABSCISSAS[index], heights[index], linewidth=1, **styles[name])
        axes.plot([0, 1], [prevalence] * 2 if title == "PR" else [0, 1], color="grey", linestyle=":", linewidth=0.8)
        axes.set(title=title, xlabel=across, ylabel=up, xlim=(0, 1), ylim=(0, None if title == "PR" else 1.01))
    figure.legend(panels[0].lines, names, loc="outside lower center", ncols=columns, frameon=False, handlelength=3)
    return figure


def _maps(examples: Sequence[Example], order: Sequence[str]) -> Figure:
    """A line for each example and a column for each row, in several blocks if there are many."""
    names = [name for name in order if any(name in example.maps for example in examples)]
    per_block = math.ceil(len(names) / math.ceil(len(names) / (MAX_COLUMNS - 1)))
    blocks = [names[start : start + per_block] for start in range(0, len(names), per_block)]
    scans = [_panel(example) for example in examples]
    # Placed by hand, in inches: a layout engine takes seconds over so many panels.
    left, heading, foot = 0.2, 0.36, 0.5
    width = min(1.5, (WIDTH - left) / (per_block + 1))
    heights = [width * min(1.6, scan.height / scan.width) for scan in scans]
    size = np.array([left + width * (per_block + 1), len(blocks) * (heading + sum(heights)) + foot])
    figure, top = Figure(tuple(size)), size[1]
    for block in blocks:
        top -= heading
        for example, scan, height in zip(examples, scans, heights, strict=True):
            top -= height
            label = _shortened(example.name, round(height * 19))
            figure.text(
                0.1 / size[0], (top + height / 2) / size[1], label, rotation=90, ha="center", va="center", size=6
            )
            for column, name in enumerate([None, *block]):
                box = np.array([[left + column * width, top], [width - 0.02, height - 0.02]]) / size
                axes = figure.add_axes(tuple(box.ravel()))
                axes.set_axis_off()
                if example is examples[0]:
                    axes.set_title(_wrapped(name or "scan and truth", round(width * 17)), size=6.5, pad=3)
                if name is None:
                    axes.imshow(scan, interpolation="none")
                    for x, side, align in () if example.grid.is_picture else SIDES:
                        axes.text(x, 0.98, side, color="white", ha=align, va="top", transform=axes.transAxes)
                elif name in example.maps:
                    axes.imshow(_panel(example, *example.maps[name]), interpolation="none")
    bar = figure.add_axes((0.3, 0.3 / size[1], 0.4, 0.08 / size[1]))
    ticks = figure.colorbar(ScalarMappable(cmap=HEAT), bar, orientation="horizontal")
    ticks.set_ticks([0, 1], labels=["rare in controls", "far beyond controls"])
    return figure


def _panel(example: Example, scores: np.ndarray | None = None, scale: tuple[float, float] = (0, 1)) -> Image.Image:
    if example.grid.is_picture:
        return thumbnail(example.image, scores, scale, example.lesion)
    scores, lesion = (None if part is None else part[0] for part in (scores, example.lesion))
    return overlay(example.image[0, 0], example.grid.voxel_size[1:], scores, scale, lesion)


def _shortened(text: str, length: int) -> str:
    """Shorten an id, keeping its end, which is where ids differ."""
    return text if len(text) <= length else f"…{text[-max(length - 1, 1) :]}"


def _wrapped(text: str, length: int) -> str:
    lines = textwrap.wrap(text, length)
    return "\n".join(lines if len(lines) <= 3 else [*lines[:2], _shortened(text, length)])
