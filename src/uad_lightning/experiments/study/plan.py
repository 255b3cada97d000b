"""From a study file to its runs: methods × settings × seeds × folds."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from uad_lightning.cohort.table import MAX_STEM_BYTES
from uad_lightning.config import sources
from uad_lightning.config.run import Config, Overrides, resolve_config
from uad_lightning.config.schema import NULLS, resolve
from uad_lightning.config.sources import Tree
from uad_lightning.core.errors import UserError, raise_faults, suggest
from uad_lightning.core.records import file_stem
from uad_lightning.core.settings import Count, Seed, Weight
from uad_lightning.experiments.study.slurm import SlurmSettings

MAX_RUNS = 1000
"""It catches a mistyped grid, and is what SLURM allows in one array by default."""
FIXED = {
    "seed": "List the seeds under seeds, or after --seeds.",
    "evaluation.after_training": "A study scores the test split. `uad evaluate RUN --split val` scores the other.",
    "tracker.name": "Each run is named after its method, seed and fold.",
    "tracker.method": "Give the method a name instead.",
}
METHODS_FORM = "Write a list, such as 'methods: [sae, {name: compactor, extends: jeanzad, model.expander: 0}]'."


@dataclass(frozen=True)
class Benchmark:
    """What a study that writes `results.md` says there, in Markdown.

    Args:
        text: What comes first, such as where the data are from.
        test_cohort: The name of the test split of the study's own table.
        published: Others' figures, each under the name of the cohort that it is a guide to.
        sources: What comes last.
        pages: Write a page for each scan and method too.
    """

    title: str = "Results"
    text: str = ""
    test_cohort: str = "Test split"
    published: dict[str, str] = field(default_factory=dict)
    sources: str = ""
    pages: bool = False


@dataclass(frozen=True)
class Design:
    """What a study's methods share besides their settings.

    Args:
        name: The runs' group in wandb. By default, the file's name.
        seeds: Each method is trained once with each.
        folds: Split the table this many times, so that each control is tested once.
        split_seed: Chooses the split, or the folds.
        shares: The controls' proportions in the splits, as for `uad split`.
        patient_shares: The patients' proportions in train, val and test, for the supervised classifiers.
        cohorts: Further tables that every run scores, by name. Their scans are prepared as the study's own are.
        raw_cohorts: The same for raw scans. Each is registered once, and measured in its own space.
        benchmark: With this section, the study also times its runs' scoring, and writes `results.md`.
    """

    name: str
    seeds: tuple[Seed, ...] = (0,)
    folds: Count | None = None
    split_seed: Seed = 0
    shares: tuple[Weight, ...] | None = None
    patient_shares: tuple[Weight, ...] | None = None
    cohorts: dict[str, Path] = field(default_factory=dict)
    raw_cohorts: dict[str, Path] = field(default_factory=dict)
    benchmark: Benchmark | None = None

    def __post_init__(self) -> None:
        names = [name.lower() for name in (*self.cohorts, *self.raw_cohorts)]
        for name in names:
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name) or names.count(name) > 1:
                raise UserError(
                    f"The cohort {name!r} becomes a folder. Give each a name of its own, of up to 64 letters, digits, "
                    "- and _."
                )

    @property
    def tables(self) -> dict[str, Path]:
        return self.cohorts | self.raw_cohorts


@dataclass(frozen=True)
class PlannedRun:
    """One run. `key` is its path below the study's `runs`. Its config names the user's table, not the frozen split."""

    key: str
    method: str
    fold: int | None
    config: Config
    slurm: SlurmSettings


@dataclass(frozen=True)
class Plan:
    """A study's runs, in the order that gives every method a result soonest. `only` names a chosen subset."""

    design: Design
    table: Path
    runs: list[PlannedRun]
    only: Sequence[str] = ()


def load_plan(source: str | Path, overrides: Overrides, trust: bool, only: Sequence[str] = ()) -> Plan:
    """The plan of a shipped study or a YAML file, or of `only` some of its methods. Their faults come together."""
    tree, given = sources.load(source, sources.STUDIES), sources.nest(overrides)
    path = sources.preset_files(sources.STUDIES).get(str(source)) or Path(source).expanduser().resolve()
    own = [one.name for one in fields(Design)]
    _check_names(tree, [*own, "methods"])
    in_file, in_flags = ({name: layer.pop(name) for name in own if name in layer} for layer in (tree, given))
    chosen = sources.merge(in_file, sources.settle(in_flags, Path.cwd()))
    design, entries = _design({"name": path.stem} | chosen), tree.pop("methods", None)
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path} lists no methods. {METHODS_FORM}")

    named = _only([_named(entry, path.parent) for entry in entries], only)
    described = [(name, *_describe(preset, settings, tree, path.parent)) for name, preset, settings in named]
    methods = sum(math.prod(map(len, grid.values())) for _, _, grid in described)
    if (count := methods * len(design.seeds) * (design.folds or 1)) > MAX_RUNS:
        raise UserError(
            f"{path} makes {count:,} runs ({methods:,} methods, {len(design.seeds)} seeds and {design.folds or 1} "
            f"folds), and the limit is {MAX_RUNS:,}. Divide it into several studies."
        )
    if both := [name for _, _, grid in described for name in grid if name in _flatten(given)]:
        raise UserError(f"--{both[0]} is given, but the study's grid varies it. Change the grid instead.")
    given = sources.settle(_free(given), Path.cwd())
    variants = [variant for method in described for variant in _variants(*method, path.parent)]
    raise_faults(path, _name_faults([name for name, _ in variants]))
    configs = _resolve({name: sources.merge(settings, given) for name, settings in variants}, path, design, trust)
    tables = {config.data.settings["subjects"] for config, _ in configs.values()}
    if len(tables) > 1:
        raise UserError(f"The methods of {path} name {len(tables)} tables, but a study has one. Give --data.subjects.")
    runs = [
        PlannedRun(_key(name, seed, fold), name, fold, _for_run(config, design.name, name, seed, fold), slurm)
        for seed in design.seeds
        for fold in (range(1, design.folds + 1) if design.folds else [None])
        for name, (config, slurm) in configs.items()
    ]
    return Plan(design, tables.pop(), runs, only)


def _check_names(tree: Tree, extra: list[str]) -> None:
    known = [*extra, "use", "grid", "slurm", *(one.name for one in fields(Config))]
    for name in tree:
        if name not in known:
            raise UserError(f"There is no setting {name} in a study. {suggest(name, set(known) - FIXED.keys())}")


def _design(chosen: Tree) -> Design:
    if not isinstance(seeds := chosen.get("seeds", [0]), list | tuple) or not seeds:
        raise UserError(f"seeds is {seeds!r}, but must list the seeds themselves, such as [0, 1, 2].")
    design: Design = resolve(Design, chosen)
    if len(set(design.seeds)) < len(design.seeds):
        raise UserError(f"seeds is {list(design.seeds)}, but a seed can be listed only once.")
    return design


def _named(entry: Any, folder: Path) -> tuple[str, str, Tree]:
    """A method's name, the preset or file that it extends, and its own settings."""
    own = sources.nest(entry) if isinstance(entry, Mapping) else {"extends": entry}
    _check_names(own, ["name", "extends"])
    preset = own.pop("extends", None)
    if not isinstance(preset, str) or not preset or not isinstance(own.get("name", ""), str):
        raise UserError(f"The method {entry!r} needs a preset or file that it extends, and one name. {METHODS_FORM}")
    parts, known = sources.layer_names(preset, folder), sources.preset_files()
    name = own.pop("name", "+".join(part.replace("/", "-") if part in known else Path(part).stem for part in parts))
    return name.strip(), preset, own


def _only(methods: list[tuple[str, str, Tree]], names: Sequence[str]) -> list[tuple[str, str, Tree]]:
    """The methods of these `names`, in that order. Without names, all."""
    known = [name for name, _, _ in methods]
    unknown = (name for name in names if name not in known)
    raise_faults("--methods", (f"the study has no {name}. {suggest(name, known)}" for name in unknown))
    return [one for name in dict.fromkeys(names) for one in methods if one[0] == name] or methods


def _describe(preset: str, own: Tree, shared: Tree, folder: Path) -> tuple[Tree, dict[str, list[Any]]]:
    """A method's settings and its grid. The study's settings go over its preset, and its own over those."""
    settings = sources.load_layers(preset, folder=folder)
    grid: dict[str, list[Any]] = {}
    for layer in (dict(shared), own):
        grid |= _grid(layer.pop("grid", {}))
        used = layer.pop("use", [])
        for source in used if isinstance(used, list) else [used]:
            settings = sources.merge(settings, sources.load(str(source), inherit=False, folder=folder))
        settings = sources.merge(settings, sources.settle(_free(layer), folder))
    return settings, grid


def _flatten(tree: Tree) -> dict[str, Any]:
    """The inverse of `sources.nest`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        inner = _flatten(value) if isinstance(value, dict) else {"": value}
        flat |= {f"{name}.{rest}".rstrip("."): leaf for rest, leaf in inner.items()}
    return flat


def _free(layer: Tree) -> Tree:
    """`layer`, unless it sets what the study decides."""
    for name in FIXED.keys() & _flatten(layer).keys():
        raise UserError(f"{name} cannot be set in a study. {FIXED[name]}")
    return layer


def _grid(section: Any) -> dict[str, list[Any]]:
    if not isinstance(section, dict) and section not in NULLS:
        raise UserError(f"grid is {section!r}, but must give each setting a list, such as 'model.nu: [0.03, 0.1]'.")
    grid = _flatten(_free(section)) if isinstance(section, dict) else {}
    for name, values in grid.items():
        if not isinstance(values, list) or not values or any(isinstance(value, dict) for value in values):
            raise UserError(
                f"grid.{name} is {values!r}, but must be a list of values. For whole sections, write a method each."
            )
    return grid


def _variants(name: str, settings: Tree, grid: dict[str, list[Any]], folder: Path) -> Iterator[tuple[str, Tree]]:
    """A method for each point of the grid, named as in `jeanzad+nu=0.1+patch_size=21`."""
    short = {setting: setting.removesuffix(".class_path").rpartition(".")[2] for setting in grid}
    labels = [label if [*short.values()].count(label) == 1 else setting for setting, label in short.items()]
    for values in itertools.product(*grid.values()):
        words = [f"{label}={_word(value)}" for label, value in zip(labels, values, strict=True)]
        point = sources.settle(sources.nest(dict(zip(grid, values, strict=True))), folder)
        yield "+".join([name, *words]), sources.merge(settings, point)


def _word(value: Any) -> str:
    text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
    return text.rpartition(".")[2] if text.startswith("uad_lightning.") else text


def _key(method: str, seed: int, fold: int | None) -> str:
    return f"{_folder_name(method)}/seed-{seed}{f'_fold-{fold}' if fold else ''}"


def _folder_name(method: str) -> str:
    return "=".join(map(file_stem, method.split("=")))


def _name_faults(names: list[str]) -> Iterator[str]:
    counts = Counter(name.casefold() for name in names)
    for name in names:
        if counts[name.casefold()] > 1:
            yield f"{counts[name.casefold()]} methods are called {name.casefold()!r}. Give each a name of its own."
        if not name or name.startswith(".") or len(_folder_name(name).encode()) > MAX_STEM_BYTES:
            yield (
                f"the method {name[:40]!r} becomes a folder, whose name must take 1 to {MAX_STEM_BYTES} bytes and not "
                "start with a dot. Give it another name."
            )


def _resolve(
    trees: dict[str, Tree], path: Path, design: Design, trust: bool
) -> dict[str, tuple[Config, SlurmSettings]]:
    configs, faulty = {}, defaultdict(list)
    scored = "none" if design.benchmark else "test"  # A benchmark scores its test split as it does its other cohorts.
    for name, tree in trees.items():
        try:
            slurm = resolve(SlurmSettings, tree.pop("slurm", {}), "slurm")
            configs[name] = resolve_config(tree, {"evaluation.after_training": scored}, trust), slurm
        except UserError as error:
            faulty[str(error)].append(name)
    raise_method_faults(path, faulty)
    return configs


def raise_method_faults(subject: object, methods_by_fault: Mapping[str, list[str]]) -> None:
    """Each fault once, after the methods that have it."""
    raise_faults(subject, (f"{', '.join(dict.fromkeys(names))}: {fault}" for fault, names in methods_by_fault.items()))


def _for_run(config: Config, study: str, method: str, seed: int, fold: int | None) -> Config:
    name = f"{method}/seed-{seed}{f'/fold-{fold}' if fold else ''}"
    tracker = replace(config.tracker, group=config.tracker.group or study, name=name, method=method)
    return replace(config, seed=seed, tracker=tracker)
