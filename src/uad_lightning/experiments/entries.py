"""From the folders that a user names to the rows of a comparison: which runs are one method, and what it is called."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.io.delimited import is_missing
from uad_lightning.io.files import digest, read_json
from uad_lightning.io.pretrained import locate_run
from uad_lightning.io.stored import BY_SCAN, DETECTOR_FOLDER, EVALUATION_FOLDERS, IDENTITY, MANIFEST, TRIVIAL_BASELINES
from uad_lightning.scoring.evaluations import Evaluation, is_evaluated, read_cells

STUDY, EVALUATION, FINISHED = "runs.tsv", EVALUATION_FOLDERS["test"], "finished"
MAIN = ("default", "fused")
"""The detectors that go by their method's name."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One run of a method. It has an `evaluation` unless its `status` says why not."""

    method: str
    seed: str | None
    fold: str | None
    status: str
    folder: Path
    evaluation: Evaluation | None = None


@dataclass(frozen=True, eq=False)
class Entry:
    """One detector of one method: a row of the tables. `runs` holds its evaluations, by seed."""

    name: str
    method: str
    detector: str
    runs: dict[str | None, list[Evaluation]]

    @property
    def is_baseline(self) -> bool:
        return self.detector in TRIVIAL_BASELINES

    @property
    def evaluations(self) -> list[Evaluation]:
        return [one for folds in self.runs.values() for one in folds]


def cohort_folder(name: str | None) -> str:
    """Where in each run a study keeps the evaluation of one of its further cohorts, or else of its test split."""
    return f"cohorts/{name}" if name else EVALUATION


def find_trials(paths: Sequence[Path], cohort: str | None = None) -> list[Trial]:
    """The runs in study, run and evaluation folders. One that is named twice counts once.

    Of a study's runs, the evaluations are those of its further `cohort`, if one is named.
    """
    studies, loose, faults = [], [], []
    for path in {path.resolve(): path for path in paths}.values():
        try:
            if (path / STUDY).is_file():
                studies.append((path, list(_study(path, cohort))))
            else:
                loose.append(_loose(path))
        except UserError as error:
            faults.append(str(error))
    raise_faults("The input", faults)
    if not studies and not any(trial.evaluation for trial in loose):
        raise UserError("None of the runs has finished training. Repeat their train commands, then evaluate them.")
    known = {trial.folder.resolve() for _, trials in studies for trial in trials}
    loose = [one for folder, one in {one.folder.resolve(): one for one in loose}.items() if folder not in known]
    methods = [((*path.resolve().parts, name), runs) for path, trials in studies for name, runs in _methods(trials)]
    methods += [(_place(runs), runs) for runs in _seeds_together(loose)]
    names = _shortest_names([place for place, _ in methods])
    return [replace(trial, method=name) for name, (_, runs) in zip(names, methods, strict=True) for trial in runs]


def line_up(trials: Sequence[Trial]) -> tuple[list[Entry], list[Entry]]:
    """The rows, with each baseline once and last, and the baselines' other copies.

    A detector that was fitted under one name with other settings in some runs is another row.
    """
    found: dict[tuple[str, str, str | None], dict[str | None, list[Evaluation]]] = {}
    for trial in trials:
        if evaluation := trial.evaluation:
            for detector in evaluation.detectors:
                key = (trial.method, detector, evaluation.origin.detectors.get(detector))
                found.setdefault(key, {}).setdefault(trial.seed, []).append(evaluation)
    methods = list(dict.fromkeys(trial.method for trial in trials))
    rows, copies = list[Entry](), list[Entry]()
    for (method, detector, _), runs in sorted(found.items(), key=lambda item: methods.index(item[0][0])):
        row = Entry(method if detector in MAIN else f"{method} + {detector}", method, detector, runs)
        (copies if row.is_baseline else rows).append(row)
    for baseline in TRIVIAL_BASELINES:
        if own := [copy for copy in copies if copy.detector == baseline]:
            widest = max(own, key=lambda copy: len({name for one in copy.evaluations for name in one.scans}))
            copies.remove(widest)
            rows.append(replace(widest, name=baseline))
    # Baselines choose their names first.
    names = _numbered([row.name for row in sorted(rows, key=lambda row: not row.is_baseline)], taken=["chance"])
    own_names = iter(names[sum(row.is_baseline for row in rows) :])
    return [row if row.is_baseline else replace(row, name=next(own_names)) for row in rows], copies


def _study(path: Path, cohort: str | None) -> Iterator[Trial]:
    for row in read_cells(path / STUDY, "method", "seed", "status", "folder"):
        folder = path / row["folder"]
        # The table is out of date once its command has left, as with --no-wait.
        status = FINISHED if _is_trained(folder) else row["status"]
        folder = folder if (folder / IDENTITY).is_file() else folder / cohort_folder(cohort)
        trial = Trial(row["method"], None if is_missing(row["seed"]) else row["seed"], row.get("fold"), status, folder)
        if status == FINISHED and is_evaluated(folder) and not read_cells(folder / BY_SCAN, "participant_id"):
            yield replace(trial, status="no scan scored")
        elif status == FINISHED and is_evaluated(folder):
            yield replace(trial, evaluation=Evaluation.open(folder))
        else:
            yield replace(trial, status="missing" if status == FINISHED else status)


def _loose(path: Path) -> Trial:
    if (manifest := locate_run(path) / MANIFEST).is_file() and read_json(manifest).get("exported"):
        raise UserError(
            f"{path} was exported, so it holds no results. Run `uad evaluate {path} --subjects TABLE --out DIR`, and "
            "give DIR instead."
        )
    folder = path / EVALUATION if (path / MANIFEST).is_file() else path
    if is_evaluated(folder):
        evaluation = Evaluation.open(folder)
        seed = evaluation.origin.seed
        return Trial("", None if seed is None else str(seed), None, FINISHED, folder, evaluation)
    if (path / MANIFEST).is_file():
        if _is_trained(path):
            raise UserError(f"{path} has not been evaluated. Run `uad evaluate {path}` first.")
        return Trial("", None, None, "unfinished", folder)
    if (path / IDENTITY).is_file():
        raise UserError(f"{path} holds an evaluation that did not end. Repeat its `uad evaluate` command.")
    raise UserError(
        f"{path} {f'has no {MANIFEST}, {IDENTITY} or {STUDY}' if path.is_dir() else 'is not a folder'}. "
        "Give the folder of a run, an evaluation or a study."
    )


def _is_trained(run: Path) -> bool:
    return (run / MANIFEST).is_file() and bool(read_json(run / MANIFEST).get("finished"))


def _methods(trials: Sequence[Trial]) -> Iterator[tuple[str, list[Trial]]]:
    for name in dict.fromkeys(trial.method for trial in trials):
        yield name, [trial for trial in trials if trial.method == name]


def _seeds_together(trials: Sequence[Trial]) -> list[list[Trial]]:
    """Group the runs that differ only in their seed. A second run with the same seed starts another group."""
    groups: dict[tuple[str, int], list[Trial]] = {}
    seen: Counter[tuple[str, str | None]] = Counter()
    for trial in trials:
        recipe = _recipe(trial.evaluation) if trial.evaluation and trial.seed else str(trial.folder)
        groups.setdefault((recipe, seen[recipe, trial.seed]), []).append(trial)
        seen[recipe, trial.seed] += 1
    return list(groups.values())


def _recipe(evaluation: Evaluation) -> str:
    """The run's method, and which weights were scored at which rate."""
    other_weights = (evaluation.folder / DETECTOR_FOLDER).is_dir()
    return digest([evaluation.origin.method, other_weights, evaluation.identity.get("false-alarm rates")])


def _place(trials: Sequence[Trial]) -> tuple[str, ...]:
    """The path that names a loose method: its first run's, less a seed at its end, as in `sae-0` or `sae/seed-0`.

    An evaluation outside its run goes by its own path.
    """
    trial = trials[0]
    folder = trial.folder.resolve()
    run = trial.evaluation.run if trial.evaluation else None
    if run is None or run not in folder.parents:
        run = folder.parent if folder.name == EVALUATION else folder
    parts = list(run.parts)
    if trial.seed:
        seed = re.escape(trial.seed)
        ending = rf"([-_. ]*seed[-_= ]?|[-_. ]+s|[-_. ]*)(?<!\d)0*{seed}$" if trials[1:] else rf"^(seed[-_= ]?)?{seed}$"
        parts[-1] = re.sub(ending, "", parts[-1])
    *above, name = filter(None, parts)
    inside = folder.relative_to(run).parts
    return (*above, name if inside in ((), (EVALUATION,)) else "/".join([name, *inside]))


def _shortest_names(places: Sequence[tuple[str, ...]]) -> list[str]:
    """The last part of each path, with as many before it as set it apart."""

    def name(place: tuple[str, ...]) -> str:
        others = set(places) - {place}
        counts = range(1, len(place) + 1)
        count = next((n for n in counts if all(other[-n:] != place[-n:] for other in others)), len(place))
        return "/".join(place[-count:])

    return _numbered(map(name, places))


def _numbered(names: Iterable[str], taken: Sequence[str] = ()) -> list[str]:
    unique = list(taken)
    for name in names:
        choices = [name, *(f"{name} ({count + 2})" for count in range(len(unique)))]
        unique.append(next(choice for choice in choices if choice not in unique))
    return unique[len(taken) :]
