"""`uad compare`."""

from collections.abc import Sequence
from pathlib import Path

from uad_lightning.core.errors import UserError, raise_faults, suggest
from uad_lightning.experiments.compare.cautions import cautions
from uad_lightning.experiments.compare.maps import Evidence, gather
from uad_lightning.experiments.compare.report import OUTPUTS, write_comparison
from uad_lightning.experiments.compare.tables import MEASURES, Comparison
from uad_lightning.experiments.entries import cohort_folder, find_trials, line_up
from uad_lightning.experiments.pairing import require_paired
from uad_lightning.io.outputs import OutputFolder
from uad_lightning.io.progress import log
from uad_lightning.reports.pages import PAGE

USUAL_METRICS = ("aupr", "patients_flagged", "psnr", "controls_flagged")


def compare(
    runs: Sequence[str | Path],
    out: str | Path,
    metric: str | None = None,
    reference: str | None = None,
    show: Sequence[str] | None = None,
    maps: bool = True,
    cohort: str | None = None,
) -> Path:
    """Compare evaluated runs, with tables, intervals, tests, curves and maps. Returns the page that shows them.

    Args:
        runs: Folders of runs, evaluations or studies. Runs that differ only in their seed are one method.
        out: The folder to write to. An earlier comparison there is replaced.
        metric: The metric whose tests the page shows. By default `aupr`, if there are lesion masks.
        reference: The name of a row. Only the pairs with it are tested, so the correction costs less.
        show: The scans whose maps are shown. By default three, with a high, a middle and a low lesion load.
        maps: Read the images, for the curves and the maps. The tables do not need them.
        cohort: The name of one of a study's further cohorts, to compare on in place of its test split.
    """
    paths = [Path(path) for path in ([runs] if isinstance(runs, str | Path) else runs)]
    if not paths:
        raise UserError("There is nothing to compare. Give the folders of runs, evaluations or a study.")
    outputs = OutputFolder(Path(out) / "comparison.json", OUTPUTS)
    outputs.check_unedited()
    trials = find_trials(paths, cohort)
    if cohort and not any(trial.folder.match(cohort_folder(cohort)) and trial.folder.is_dir() for trial in trials):
        raise UserError(
            f"No study here has scored a cohort called {cohort}. Give a name from its cohorts or raw_cohorts."
        )
    require_paired(trials)
    entries, baseline_copies = line_up(trials)
    comparison = Comparison(entries, reference)
    show = None if show is None else list(dict.fromkeys([show] if isinstance(show, str) else show))
    _require("--metric", [metric], comparison.metrics if entries else list(MEASURES))
    _require("--reference", [reference], [row.name for row in entries])
    _require("--show", show or [], list({name for one in comparison.evaluations for name in one.scans}))
    metric = metric or next((name for name in USUAL_METRICS if name in comparison.metrics), USUAL_METRICS[0])

    evidence = gather(comparison, show) if maps and entries else Evidence({}, [], [])
    notes = [*cautions(comparison, trials, baseline_copies, metric), *evidence.notes]
    with outputs.replacing() as draft:
        write_comparison(draft, comparison, trials, evidence, metric, notes)
    for note in notes:
        log.warning("%s", note)
    return Path(out) / PAGE


def _require(flag: str, names: Sequence[str | None], known: Sequence[str]) -> None:
    unknown = (name for name in names if name is not None and name not in known)
    raise_faults(flag, (f"these runs have no {name}. {suggest(name, known)}" for name in unknown))
