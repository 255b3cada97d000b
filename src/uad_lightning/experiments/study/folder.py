"""The study folder: the frozen split, each run's task and log, and the table of how the runs stand."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from uad_lightning.cohort.columns import without_unused_columns
from uad_lightning.cohort.splits import assign_folds, split_if_needed
from uad_lightning.cohort.table import read_table, read_unsplit, write_table
from uad_lightning.config.run import Config, resolve_config
from uad_lightning.config.schema import dump
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord, Split
from uad_lightning.core.wording import using_trained_run
from uad_lightning.experiments.entries import EVALUATION, cohort_folder
from uad_lightning.experiments.study.cohorts import Scoring, Timings, check_cohort_table, files_key
from uad_lightning.experiments.study.plan import Plan, PlannedRun
from uad_lightning.io.files import digest, read_json, write_json
from uad_lightning.io.outputs import OutputFolder
from uad_lightning.io.progress import log
from uad_lightning.io.stored import CONFIG, MANIFEST, SUBJECTS, read_versioned
from uad_lightning.io.tsv import write_tsv
from uad_lightning.runs.starting import earlier_run
from uad_lightning.scoring.evaluations import is_evaluated

Status = Literal["pending", "queued", "running", "interrupted", "failed", "finished"]

IDENTITY, TABLE, COMPARISON, TASKS, CACHE = "study.json", "runs.tsv", "comparison", ".tasks", ".cache"
RESULTS, REGISTERED = "results.md", "registered"
STUDY_FORMAT = 1
"""The format of the study's own files. Each of its runs states its own."""
START = "Starting the run"
"""Opens each try in a run's log."""
ERROR_LINE = re.compile(r"(\[rank\d+\]: )?(error|[\w.]*(Error|Exception)): ")
LOG_TAIL_BYTES, MAX_NOTE = 2**14, 300


@dataclass(frozen=True)
class Attempt:
    """The latest try at a run. `place` is the name of its SLURM array and its index there, while it may be queued."""

    status: Status = "pending"
    note: str | None = None
    job: str | None = None
    place: str | None = None


def read_task(study: Path, key: str, trust: bool) -> tuple[Config, Grid | None, Path, list[Scoring]]:
    """A run's config, the grid of its scans if the study has checked them, its folder, and what it is to score."""
    task = read_json(study / TASKS / f"{key}.json")
    grid = Grid.from_json(task["grid"]) if task["grid"] else None
    scorings = [Scoring(**one) for one in task.get("scorings", [])]
    return resolve_config(task["config"], None, trust), grid, study / "runs" / key, scorings


class StudyFolder:
    """The folder of a study's `plan`. Whether a run is finished is read from the run itself, not stored here."""

    split_table = SUBJECTS
    remedy_for_change = "Undo the change, give the changed method a new name, or delete the run to train it anew."
    own_names: tuple[str, ...] = (
        TABLE,
        SUBJECTS,
        COMPARISON,
        TASKS,
        CACHE,
        "runs",
        "logs",
        "folds",
        "slurm",
        REGISTERED,
    )

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path, self.plan = path.absolute(), plan
        self._outputs = OutputFolder(self.path / IDENTITY, self.own_names)
        self.attempts: dict[str, Attempt] = {}
        self._tables: dict[Any, list[ScanRecord]] = {}
        self._cohorts: dict[Any, tuple[list[ScanRecord], str]] = {}
        self._finished: set[str] = set()
        self._runs = {run.key: run for run in plan.runs}

    def log(self, key: str) -> Path:
        return self.path / "logs" / f"{key}.log"

    def config(self, run: PlannedRun) -> Config:
        """The run's config on the frozen split. All runs share one cache of normalised scans."""
        data = run.config.data
        paths = {"subjects": self._table(run.fold), "cache_dir": data.settings["cache_dir"] or self.path / CACHE}
        return replace(run.config, data=replace(data, settings=data.settings | paths))

    def records(self, run: PlannedRun) -> list[ScanRecord]:
        """What the run will read from its table, which need not be written yet."""
        return self._with_splits(self._read(run), run.fold)

    def has_begun(self, key: str) -> bool:
        return (self.path / "runs" / key / MANIFEST).exists()

    def status(self, key: str) -> Status:
        if key in self._finished or self.is_finished(key):
            self._finished.add(key)
            return "finished"
        return self.attempts.get(key, Attempt()).status

    def is_trained(self, key: str) -> bool:
        return self.has_begun(key) and read_versioned(self.path / "runs" / key / MANIFEST)["finished"]

    def is_finished(self, key: str) -> bool:
        """Whether the run is trained, and has been through its `scorings`, even if it had to refuse some scans."""
        if not self.is_trained(key):
            return False
        run = self.path / "runs" / key
        scored, wanted = Timings.read(run).scored, self.scorings(self._runs[key]) if key in self._runs else []
        return all(scored.get(one.folder) == one.key and is_evaluated(run / one.folder) for one in wanted)

    def scorings(self, run: PlannedRun) -> list[Scoring]:
        """What a run scores once it is trained. Outside a benchmark, training itself scores the test split."""
        design = self.plan.design
        pages = design.benchmark is None or design.benchmark.pages
        found = [Scoring(str(self._table(run.fold)), EVALUATION, str(pages), pages=pages)] if design.benchmark else []
        for name, table in design.tables.items():
            shared = str(self.path / REGISTERED) if name in design.raw_cohorts else None
            key = digest([self._cohort(run, table)[1], bool(shared), pages])
            found.append(Scoring(str(table), cohort_folder(name), key, shared, pages))
        return found

    def check_cohorts(self, runs: Sequence[PlannedRun]) -> None:
        """Read the further cohorts' files, once for each way in which `runs` read them."""
        for run in {(tuple(self._read(run)[0].channels), run.fold): run for run in runs}.values():
            used = [record for record in self.records(run) if record.split != "test"]
            for table in self.plan.design.tables.values():
                check_cohort_table(table, self._cohort(run, table)[0], used, run.config.data.build().reader)

    def controls_by_split(self) -> Counter[str | None]:
        """In the first run."""
        return Counter(record.split for record in self.records(self.plan.runs[0]) if record.group == "control")

    def counts(self) -> Counter[Status]:
        return Counter(self.status(run.key) for run in self.plan.runs)

    def refuse_changes(self, trust: bool) -> None:
        """Refuse a folder with other files or another split, or whose runs were begun with other settings or scans."""
        if (marker := self.path / IDENTITY).exists() and read_versioned(marker) != self._identity:
            raise UserError(
                f"{self.path} holds a study on other subjects, splits or folds, and its split is frozen. "
                "Choose another --out."
            )
        self._outputs.check(self._identity)
        faults: list[str] = []
        grids: dict[Any, Grid] = {}
        for run in self.plan.runs:
            config, folder = self.config(run).for_table(self.records(run)), self.path / "runs" / run.key
            scans, stored = (run.fold, config.data.settings["channels"]), folder / CONFIG
            # Comparing scans reads them all, so one run stands for those on the same ones.
            if (
                scans in grids
                and stored.is_file()
                and stored.read_bytes() == config.on(grids[scans]).to_yaml().encode()
            ):
                continue
            try:
                if earlier := earlier_run(folder, config, self.records(run), trust):
                    grids[scans] = earlier.grid
            except UserError as error:
                faults.append(str(error).replace("Choose another --out.", self.remedy_for_change))
        raise_faults(f"The study in {self.path}", faults)

    def freeze(self) -> None:
        """Take the folder, and write the split. The paths in it follow the user's table, as scans may move."""
        self._outputs.reserve(self._identity)
        channels = {name for run in self.plan.runs for name in self._read(run)[0].channels}
        people = [without_unused_columns(record, channels) for record in self._people]
        for fold in self._splits:
            write_table(self._table(fold), self._with_splits(people, fold))

    def load(self) -> None:
        """Read what earlier commands noted. The caller holds the folder, so nothing that they started here is alive."""
        path = self.path / TASKS / ".attempts.json"
        self.attempts = {key: Attempt(**one) for key, one in (read_json(path) if path.exists() else {}).items()}
        self.note_interruptions()

    def note_interruptions(self) -> None:
        for key, attempt in self.attempts.items():
            if attempt.status == "running" and not attempt.place:
                self.attempts[key] = Attempt("interrupted")

    def note_end(self, key: str, cause: str, job: str | None = None) -> None:
        """The run's process is gone. Unless the run is finished, it failed of `cause` or of what its log says."""
        if self.status(key) == "finished":
            self.attempts[key] = Attempt(job=job)
            log.info("%s is finished (%d of %d).", key, len(self._finished), len(self.plan.runs))
        else:
            self.attempts[key] = Attempt("failed", ": ".join(filter(None, [cause, self._last_error(key)])), job)
            log.warning("%s failed (%s). See %s", key, self.attempts[key].note, self.log(key))

    def write_task(self, run: PlannedRun, grid: Grid | None) -> None:
        self.log(run.key).parent.mkdir(parents=True, exist_ok=True)
        task = {"config": dump(self.config(run)), "grid": grid.to_json() if grid else None}
        write_json(self.path / TASKS / f"{run.key}.json", task | {"scorings": list(map(asdict, self.scorings(run)))})

    def task_differs(self, run: PlannedRun) -> bool:
        return digest(read_json(self.path / TASKS / f"{run.key}.json")["config"]) != digest(dump(self.config(run)))

    def save(self) -> None:
        write_json(self.path / TASKS / ".attempts.json", {key: asdict(one) for key, one in self.attempts.items()})
        order = {method: index for index, method in enumerate(dict.fromkeys(run.method for run in self.plan.runs))}
        write_tsv(self.path / TABLE, [self._row(run) for run in sorted(self.plan.runs, key=lambda r: order[r.method])])

    def drop_cache(self) -> None:
        shutil.rmtree(self.path / CACHE, ignore_errors=True)

    def _row(self, run: PlannedRun) -> dict[str, object]:
        status, attempt = self.status(run.key), self.attempts.get(run.key, Attempt())
        return {
            "method": run.method,
            "seed": run.config.seed,
            "fold": run.fold,
            "status": status,
            "folder": f"runs/{run.key}",
            "log": self.log(run.key).relative_to(self.path).as_posix(),
            "job": attempt.job,
            "note": None if status == "finished" else attempt.note,
        }

    def _last_error(self, key: str) -> str:
        """The last line of the latest try's log that reads like a message of ours or an exception."""
        if not self.log(key).exists():
            return ""
        with self.log(key).open("rb") as file:
            file.seek(max(0, self.log(key).stat().st_size - LOG_TAIL_BYTES))
            latest = file.read().decode(errors="replace").rpartition(START)[2]
        found = [line for line in latest.splitlines() if ERROR_LINE.match(line)]
        return found[-1].removeprefix("error: ")[:MAX_NOTE] if found else ""

    def _table(self, fold: int | None) -> Path:
        return self.path / "folds" / f"fold-{fold}.tsv" if fold else self.path / self.split_table

    def _read(self, run: PlannedRun) -> list[ScanRecord]:
        channels = run.config.data.settings["channels"]
        if channels not in self._tables:
            self._tables[channels] = read_table(self.plan.table, channels)
        return self._tables[channels]

    def _cohort(self, run: PlannedRun, table: Path) -> tuple[list[ScanRecord], str]:
        """The rows of a further table that the run scores, and their `files_key`."""
        channels = tuple(self._read(run)[0].channels)
        if (table, channels) not in self._cohorts:
            with using_trained_run():
                records = [record for record in read_table(table, channels) if record.split in ("test", None)]
            if not records:
                raise UserError(f"{table} has no row in the test split. Remove its split column to score every row.")
            self._cohorts[table, channels] = records, files_key(records)
        return self._cohorts[table, channels]

    def _with_splits(self, records: list[ScanRecord], fold: int | None) -> list[ScanRecord]:
        return [replace(record, split=split) for record, split in zip(records, self._splits[fold], strict=True)]

    @cached_property
    def _people(self) -> list[ScanRecord]:
        """The table with all its columns, whichever of them the methods take as channels."""
        return read_unsplit(self.plan.table)

    @cached_property
    def _splits(self) -> dict[int | None, list[Split | None]]:
        """Each row's split, by fold. The runs' seeds have no part in it."""
        design, records = self.plan.design, self._read(self.plan.runs[0])
        tables: dict[int | None, list[ScanRecord]] = {None: records}
        choice = design.split_seed, design.shares, design.patient_shares
        if design.folds:
            if records[0].split:
                log.info("The %d folds replace the split that %s has.", design.folds, self.plan.table)
            tables = dict(enumerate(assign_folds(records, design.folds, *choice), start=1))
        elif records[0].split is None:
            tables = {None: split_if_needed(self.plan.table, records, *choice)}
        elif any(choice):
            log.warning(
                "%s has its own split, which is kept: the study's split_seed, shares and patient_shares are not used. "
                "To use them, remove its split column.",
                self.plan.table,
            )
        return {fold: [record.split for record in table] for fold, table in tables.items()}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        people = [[record.name, record.group] for record in self._people]
        return {"format": STUDY_FORMAT, "split": digest([people, list(self._splits.values())])}
