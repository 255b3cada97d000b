"""`uad fuse`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from uad_lightning.config.run import Overrides
from uad_lightning.core.errors import UserError
from uad_lightning.io.files import write_json
from uad_lightning.io.stored import FORMAT, FUSION, SUBJECTS, WORK
from uad_lightning.reports.cohort import score_and_report
from uad_lightning.runs.folder import Run
from uad_lightning.runs.sharing import exclusive, launch
from uad_lightning.scoring.fusion import Fusion, Member
from uad_lightning.scoring.fusion_checks import check_runs, checked_visits, earlier_scans
from uad_lightning.scoring.results import Results, ResultsFolder

Paths = str | Path | Sequence[str | Path]


def fuse(
    runs: Sequence[str | Path],
    out: str | Path,
    detector: str | Sequence[str] | None = None,
    subjects: Paths | None = None,
    split: Literal["test", "val"] = "test",
    overrides: Overrides | None = None,
    trust: bool = False,
) -> Results:
    """Evaluate the mean of several runs' calibrated maps, with a threshold from the calibration controls they share.

    Args:
        runs: Finished run folders on one grid. One may be listed again, with another detector. The first gives the
            images that are shown, the brain and lesion masks, and the false-alarm rate.
        out: The folder to write to.
        detector: One name for all the runs, or one for each. By default, a run's `default` if that is calibrated, or
            else its only detector that is.
        subjects: One table with all the runs' channels, or one for each run. By default, their own.
        split: The rows to score, if the tables have splits. `val` is for choosing settings, and is no fair test.
        overrides: Settings of this machine or these masks, such as `trainer.devices` or `data.lesion_labels`.
        trust: Allow class paths from outside this package, whose code is then run.

    Raises:
        UserError: If a scan cannot be scored, once all the others are. Its `results` are then what would be returned.
    """
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise UserError("A fusion needs two runs or more. To fuse two detectors of one run, give that run twice.")
    if tracking := [name for name in overrides or {} if name.startswith("tracker.")]:
        raise UserError(f"A fusion logs nothing to wandb. Leave out {tracking[0]}.")
    names, given = _for_each(runs, detector, "--detector"), _for_each(runs, subjects, "--subjects")
    opened = [Run.open_finished(Path(run), overrides, trust) for run in runs]
    check_runs(opened)
    first = opened[0]
    first.config.trainer.hardware()
    members = [Member.of(run, name, trust) for run, name in zip(opened, names, strict=True)]
    tables = [Path(table or run.path / SUBJECTS) for run, table in zip(opened, given, strict=True)]
    visits, refusals = checked_visits(opened, tables, split)

    fusion, records = Fusion(members, visits, refusals, trust), [visit[0] for visit in visits]
    earlier = earlier_scans(Path(out), fusion, refusals)
    weights = replace(fusion.weights, digest=fusion.identity)
    folder = ResultsFolder.claim(Path(out), "evaluation", first, weights, records, refusals)
    with exclusive(folder.path):
        worker = launch(first.config.trainer)
        write_json(folder.path / FUSION, _record(fusion) | {"scans": earlier | fusion.scans})
        # Each format keeps its own measures, as those of format 1 lack the extent.
        fusion.calibrate(folder.path / WORK / f"calibration-{FORMAT}", worker)
        results = score_and_report(fusion, records, folder, worker, refusals=refusals)
    return results.complete(len(records))


def _for_each(runs: Sequence[str | Path], given: Paths | None, flag: str) -> list[str | None]:
    values = [given] if given is None or isinstance(given, str | Path) else list(given)
    if len(values) not in (1, len(runs)):
        raise UserError(f"{flag} has {len(values)} values for {len(runs)} runs. Give one for all, or one for each.")
    return [None if value is None else str(value) for value in values] * (len(runs) // len(values))


def _record(fusion: Fusion) -> dict[str, Any]:
    members = [
        {"run": run.path.resolve().name, "id": run.manifest["id"], "channels": run.channels, "detector": detector}
        for run, detector in ((member.scorer.run, member.detector) for member in fusion.members)
    ]
    return {"format": FORMAT, "identity": fusion.identity, "members": members}
