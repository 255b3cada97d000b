"""What wandb is told of an evaluation."""

import math
from pathlib import Path

from uad_lightning.io.files import digest
from uad_lightning.runs.folder import Run
from uad_lightning.scoring.evaluations import scan_name
from uad_lightning.scoring.mean_curves import mean_curves
from uad_lightning.scoring.results import Results, ResultsFolder
from uad_lightning.tracking.tracker import Tracker

MAX_UPLOADED_SCANS = 12
ALL_SITES = "(all)"
SCALAR_SCOPES = {"overall": "", "pooled": "pooled/"}
"""The rows of the summary that are logged as numbers too, and what goes before their metrics' names."""


def evaluation_tracker(run: Run, folder: Path, section: str) -> Tracker:
    """An evaluation in the run's own folder continues the training's wandb run. One elsewhere gets its own."""
    run_id = run.manifest["id"]
    if folder.resolve() == (run.path / section).resolve():
        return Tracker(run.config, run.path, run_id, run_id)
    return Tracker(run.config, folder, digest([run_id, str(folder.resolve())])[:12], run_id)


def log_results(tracker: Tracker, section: str, results: Results, folder: ResultsFolder) -> None:
    if not results.rows:
        return
    means = {
        f"{section}/{row['detector']}/{SCALAR_SCOPES[row['scope']]}{column.removesuffix('_mean')}": value
        for row in results.summary
        if row["scope"] in SCALAR_SCOPES
        for column, value in row.items()
        if column.endswith(("_mean", "_scans"))
    }
    tracker.log_metrics({key: mean for key, mean in means.items() if not math.isnan(mean)})
    main = [row for row in results.summary if row["detector"] == "default" and row["scope"] in ("overall", "site")]
    sites = [row | {"site": row["site"] or ALL_SITES} for row in main]
    # A stratum may be one person, whose age, sex or lesion load its name would give away.
    summary = [row for row in results.summary if "stratum" not in row]
    tracker.log_tables(lambda: {f"{section}/summary": summary, f"{section}/sites": sites}, about_subjects=False)
    tracker.log_tables(lambda: {f"{section}/scans": results.rows}, about_subjects=True)
    patients_first = sorted(results.rows, key=lambda row: row["group"] == "control")
    names = list(dict.fromkeys(map(scan_name, patients_first)))[:MAX_UPLOADED_SCANS]
    tracker.log_subject_pictures(f"{section}/maps", {name: folder.picture(name) for name in names})
    tracker.log_tables(lambda: {f"{section}/curves": mean_curves(folder.path)}, about_subjects=False)
