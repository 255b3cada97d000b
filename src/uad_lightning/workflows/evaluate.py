"""`uad evaluate`."""

from pathlib import Path
from typing import Literal

from uad_lightning.callbacks.detection import evaluate_and_publish
from uad_lightning.callbacks.tracker import Tracker
from uad_lightning.core.errors import UserError
from uad_lightning.core.files import digest
from uad_lightning.core.records import ScanRecord
from uad_lightning.data.checks import check_scans, reuse_faults
from uad_lightning.data.table import read_table
from uad_lightning.pipeline.evaluation import WORK, Evaluation, claim
from uad_lightning.pipeline.fitting import cohort_loader, fit_detectors
from uad_lightning.pipeline.scoring import Scorer
from uad_lightning.runs.config import Overrides
from uad_lightning.runs.folder import EVALUATION_FOLDERS, SUBJECTS, Run
from uad_lightning.runs.sharing import exclusive, launch
from uad_lightning.runs.store import DetectorStore, stored_names
from uad_lightning.runs.weights import Weights


def evaluate(
    run: str | Path,
    subjects: str | Path | None = None,
    out: str | Path | None = None,
    split: Literal["test", "val"] = "test",
    overrides: Overrides | None = None,
    trust: bool = False,
) -> Evaluation:
    """Score scans with every detector of a run, and write their maps, metrics and report.

    Args:
        run: A run folder, for its best weights, or a checkpoint in one. For other weights than the best, the
            detectors are fitted anew into `out`.
        subjects: A subjects table. By default, the run's own.
        out: The folder to write to. By default, `evaluation` in the run (`validation` for the `val` split).
        split: The rows to score, if the table has splits. `val` is for choosing settings, and is no fair test.
        overrides: Settings of this machine or these masks, such as `trainer.devices` or `data.lesion_labels`.
        trust: Allow class paths from outside this package, whose code is then run.
    """
    opened, given = Run.open(Path(run), overrides, trust), Path(run)
    if given.is_dir():
        opened.require_finished()
    opened.config.trainer.hardware()
    weights = Weights.load(opened, opened.best_checkpoint if given.is_dir() else given)
    is_best = opened.finished and weights.digest == Weights.load(opened, opened.best_checkpoint).digest
    scorer = Scorer(opened, weights, opened.detectors, trust) if is_best else None
    records = _checked_records(opened, Path(subjects) if subjects else opened.path / SUBJECTS, split)

    section, run_id = EVALUATION_FOLDERS[split], opened.manifest["id"]
    folder = Path(out) if out else opened.path / section
    if folder.resolve() == (opened.path / section).resolve():
        tracker = Tracker(opened.config, opened.path, run_id, run_id)
    else:
        tracker = Tracker(opened.config, folder, digest([run_id, str(folder.resolve())])[:12], run_id)
    claim(folder, weights, records)
    with exclusive(folder), tracker:
        worker = launch(opened.config.trainer)
        if scorer is None:
            stored = {
                name: DetectorStore(opened.detectors / name, {}).part(trust) for name in stored_names(opened.detectors)
            }
            with cohort_loader(opened, folder / WORK) as load:
                fit_detectors(opened, weights, opened.config.detectors | stored, folder / "detectors", load, worker)
            scorer = Scorer(opened, weights, folder / "detectors", trust)
        return evaluate_and_publish(scorer, records, folder, worker, tracker, section)


def _checked_records(run: Run, table: Path, split: str) -> list[ScanRecord]:
    records = [record for record in read_table(table, run.channels) if record.split in (split, None)]
    if not records:
        raise UserError(f"{table} has no row in the {split} split. Give a table that has, with --subjects.")
    own_validation = {record.name for record in run.records() if record.split == "val"} if split == "val" else set()
    strangers = [record for record in records if record.name not in own_validation]
    faults = reuse_faults(strangers, run.manifest["used_participants"], run.manifest["used_files"])
    check_scans(table, records, run.config.data.build().reader, run.grid, faults)
    return records
