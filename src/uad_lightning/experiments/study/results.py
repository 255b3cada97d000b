"""`results.md`: a benchmark's figures on one Markdown page, which names no person and no file."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from uad_lightning.experiments.compare.tables import MEASURES, Comparison
from uad_lightning.experiments.entries import Entry, Trial, find_trials, line_up
from uad_lightning.experiments.study.cohorts import Timings
from uad_lightning.experiments.study.folder import RESULTS, StudyFolder
from uad_lightning.experiments.study.plan import Benchmark, Plan
from uad_lightning.io.files import write_text
from uad_lightning.io.outputs import OutputFolder
from uad_lightning.metrics.statistics import defined, nan_mean
from uad_lightning.reports.pages import render
from uad_lightning.scoring.evaluations import read_unscored

ACCURACY = {
    "dice": "Mask Dice",
    "aupr": "AU PR",
    "dataset_dice": "Oracle Dice",
    "lesion_f1": "Lesion F1",
    "hd95_mm": "HD95 (mm)",
    "patients_flagged": "Patients flagged",
    "controls_flagged": "Controls flagged",
}
COSTS = ("Method", "Training (s)", "Steps", "Until calibrated (s)", "Seconds a scan")


def write_results(folder: StudyFolder, benchmark: Benchmark) -> Path:
    design = folder.plan.design
    titles = {None: benchmark.test_cohort} | {name: name for name in design.tables}
    timings: dict[str, list[Timings]] = {}
    for run in folder.plan.runs:
        if folder.status(run.key) == "finished":
            timings.setdefault(run.method, []).append(Timings.read(folder.path / "runs" / run.key))
    published = {name.casefold(): text for name, text in benchmark.published.items()}
    page = render(
        "study/results.md",
        benchmark=benchmark,
        version=version("uad_lightning"),
        command=" \\\n    ".join(_command(folder.plan)),
        budgets=sorted({_duration(run.config.trainer.max_time) for run in folder.plan.runs}),
        seeds=len(design.seeds),
        rates=sorted({f"{100 * run.config.evaluation.false_alarm_rate:g}%" for run in folder.plan.runs}),
        controls=folder.controls_by_split(),
        hardware=sorted({one.hardware for own in timings.values() for one in own if one.hardware}),
        failed=[_text(run.key) for run in folder.plan.runs if folder.status(run.key) != "finished"],
        cohorts=[
            {"title": _text(title), "raw": name in design.raw_cohorts, "published": published.get(title.casefold())}
            | _cohort(find_trials([folder.path], name))
            for name, title in titles.items()
        ],
        costs=_table(COSTS, [[_text(method), *_costs(own)] for method, own in timings.items()]),
    )
    with OutputFolder(folder.path / ".results.json", [RESULTS]).replacing() as draft:
        write_text(draft / RESULTS, re.sub(r"\n{3,}", "\n\n", page).strip() + "\n")
    return folder.path / RESULTS


def _cohort(trials: Sequence[Trial]) -> dict[str, object]:
    """A cohort's table, with the best mask Dice first and the baselines last, and how many scans are in it."""
    unscored = {trial.method: len(read_unscored(trial.folder)) for trial in trials}
    counts = sorted(set(unscored.values()))
    about: dict[str, object] = {"unscored": counts[0] if len(counts) == 1 else 0}
    about["unscored_by"] = [f"{_text(name)} {count}" for name, count in unscored.items() if count and counts[1:]]
    if not (entries := line_up(trials)[0]):
        return about | {"table": None}
    comparison = Comparison(entries)
    metrics = [metric for metric in ACCURACY if comparison.having(metric)]

    def place(row: Entry) -> tuple[bool, list[float]]:
        means = [nan_mean(comparison.values(row, metric)) for metric in ("dice", "aupr")]
        return row.is_baseline, (-np.nan_to_num(means)).tolist()

    rows = [
        [_text(row.name), *(_cell(comparison, row, name) for name in metrics)] for row in sorted(entries, key=place)
    ]
    lesioned = max(defined(comparison.values(row, "aupr")).size for row in entries)
    table = _table(["Method", *(ACCURACY[metric] for metric in metrics)], rows)
    return about | {"table": table, "people": len(comparison.participants), "lesioned": lesioned}


def _cell(comparison: Comparison, row: Entry, metric: str) -> str:
    values = defined(comparison.values(row, metric))
    if not values.size:
        return "n/a"
    if MEASURES[metric].share:
        return f"{round(values.sum(), 1):g} of {values.size}"
    if metric == "hd95_mm":
        return f"{values.mean():.0f} (n = {values.size})"
    text = f"{values.mean():.3f}"
    text = f"**{text}**" if values.mean() > 0 and row.name in comparison.best(metric) else text
    estimate = comparison.estimate(row, metric) if metric == "dice" else {}
    if not math.isnan(estimate.get("ci_low", math.nan)):
        text += f" [{estimate['ci_low']:.2f}, {estimate['ci_high']:.2f}]"
    return text


def _costs(runs: Sequence[Timings]) -> Iterator[str]:
    """The means over a method's runs, and the median over all their scans."""
    for name in ("training", "steps", "preparing"):
        values = [value for run in runs if (value := getattr(run, name)) is not None]
        yield f"{np.mean(values):,.0f}" if values else "n/a"
    seconds = [one for run in runs for scans in run.scans.values() for one in scans]
    yield f"{np.median(seconds):.2f}" if seconds else "n/a"


def _command(plan: Plan) -> Iterator[str]:
    """What decides the study, with a word in place of each path."""
    yield f"uad study {shlex.quote(plan.design.name)} --out DIR --data.subjects TABLE"
    for section in ("cohorts", "raw_cohorts"):
        yield from (f"--{section}.{name} TABLE" for name in getattr(plan.design, section))
    if len(times := {run.config.trainer.max_time for run in plan.runs}) == 1 and None not in times:
        yield f"--trainer.max_time {times.pop()}"
    if plan.only:
        yield f"--methods {shlex.join(plan.only)}"
    yield f"--seeds {' '.join(map(str, plan.design.seeds))}"


def _duration(limit: str | None) -> str:
    if limit is None:
        return "its own schedule"
    parts = zip(map(int, limit.split(":")), ("day", "hour", "minute", "second"), strict=True)
    return " and ".join(f"{count} {unit}{'s' * (count > 1)}" for count, unit in parts if count)


def _text(name: str) -> str:
    """A user's name for something, as text in Markdown."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(name.split()))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
