"""Where settings come from: presets, YAML files and dotted overrides. They merge into one plain tree."""

import os
import re
from collections.abc import Hashable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from uad_lightning.config.identity import flatten
from uad_lightning.config.schema import NULLS
from uad_lightning.core.errors import UserError, suggest

Tree = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
# The wheel holds `configs` inside the package. In a checkout it is at the top level.
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
DETECTORS, STUDIES = PRESETS / "detectors", PRESETS / "studies"
PATH_SETTINGS = ("subjects", "cache_dir")
MODEL_PATH_SETTINGS = ("weights_file",)
SECTIONS = ("model", "data", "detectors", "trainer")
COHORT_SECTIONS = ("cohorts", "raw_cohorts")
"""In a study, each holds the paths of tables."""
MINUS_ONE = {"max_steps": None, "max_epochs": None, "devices": "auto"}
"""What Lightning means by -1 for these arguments of its `Trainer`."""
MAX_CONFIG_BYTES, MAX_NODES, MAX_DEPTH = 2**20, 20_000, 40
_NOT_TEXT = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
"""What YAML's escapes can make, but no file name or message can hold. The gap is for a path's undecodable bytes."""


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, for the schema to type: YAML itself reads 1e-3 as text and 10:00:00 as a number."""

    nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, self.nodes = self.peek_event(), self.nodes + 1
        for problem, found in {
            "aliases are not supported": isinstance(event, yaml.AliasEvent),
            f"there are over {MAX_NODES:,} names and values": self.nodes > MAX_NODES,
            "this escape is no character": _NOT_TEXT.search(getattr(event, "value", "")),
        }.items():
            if found:
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def preset_files(folder: Path = PRESETS) -> dict[str, Path]:
    """The presets in `folder`, by name."""
    paths = [path for path in folder.rglob("*.yaml") if folder != PRESETS or path.parent not in (DETECTORS, STUDIES)]
    return dict(sorted((path.relative_to(folder).with_suffix("").as_posix(), path) for path in paths))


def load(
    source: str | Path,
    presets: Path = PRESETS,
    inherit: bool = True,
    folder: Path = Path(),
    _chain: tuple[Path, ...] = (),
) -> Tree:
    """The tree of a preset or a YAML file, on top of whatever it `extends`. Its paths are relative to the file.

    A file's name is relative to `folder`.
    """
    known = preset_files(presets)
    path = known.get(str(source)) or Path(os.path.realpath(_locate(source, folder)))
    if not _is_file(path):
        raise UserError(f"{str(source)!r} is neither a preset nor a file. {suggest(Path(source).name, known)}")
    if path in _chain:
        raise UserError(f"{path} extends itself.")
    tree = settle(read_yaml(path), path.parent)
    parent = tree.pop("extends", None)
    return merge(load_layers(str(parent), presets, path.parent, (*_chain, path)) if parent and inherit else {}, tree)


def load_layers(
    source: str | Path, presets: Path = PRESETS, folder: Path = Path(), _chain: tuple[Path, ...] = ()
) -> Tree:
    """In `jeanzad+protocols/wmh-t1`, the second file overrides the first. What the second `extends` is ignored."""
    names = layer_names(source, folder)
    return reduce(merge, (load(name, presets, index == 0, folder, _chain) for index, name in enumerate(names)))


def own_settings(source: str | Path, folder: Path = Path()) -> set[str]:
    """The dotted names that the user's own files set, in a `source` that loads. Those of presets do not count."""
    names: set[str] = set()
    for layer in set(layer_names(source, folder)) - preset_files().keys():
        tree = read_yaml(path := _locate(layer, folder).resolve())
        parent = tree.pop("extends", None)
        names |= flatten(tree).keys() | (own_settings(parent, path.parent) if parent else set())
    return names


def layer_names(source: str | Path, folder: Path) -> list[str]:
    """A file may have a `+` in its own name."""
    return [str(source)] if _is_file(_locate(source, folder)) else str(source).split("+")


def read_yaml(path: Path) -> Tree:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, so it is not a config.")
    content = path.read_bytes()
    try:
        tree = yaml.load(content, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        odd = b"\t" in content or "\N{NO-BREAK SPACE}".encode() in content
        hint = "\nIt holds tabs or no-break spaces, which look like spaces. Type spaces instead." if odd else ""
        raise UserError(f"{path} is not valid YAML: {error}{hint}") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold 'name: value' settings, as the presets do.")
    return nest(tree)


def nest(settings: Mapping[str, Any], _depth: int = 0) -> Tree:
    """Expand dotted names into sections. LightningCLI's `init_args` level is allowed, and dropped."""
    tree: Tree = {}
    for name, value in settings.items():
        if (depth := _depth + 1 + name.count(".")) > MAX_DEPTH:
            raise UserError(f"There is no setting {name[:80]!r}: it lies over {MAX_DEPTH} sections deep.")
        value = nest(value, depth) if isinstance(value, Mapping) else value
        for level in reversed([level for level in name.split(".") if level != "init_args"]):
            value = {level: value}
        if not isinstance(value, dict):
            raise UserError(f"init_args is {value!r}, but must be a section of settings.")
        tree = merge(tree, value)
    return tree


def merge(base: Tree, changes: Tree) -> Tree:
    """`changes` on top of `base`. A section that names another class starts from that class's own defaults."""
    if "class_path" in base and changes.get("class_path", base["class_path"]) != base["class_path"]:
        return changes
    merged = dict(base)
    for name, value in changes.items():
        if isinstance(base.get(name), dict) and value == "":
            continue  # a heading with nothing under it
        both_sections = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = merge(base[name], value) if both_sections else value
    return merged


def settle(tree: Tree, folder: Path) -> Tree:
    """Make one source's tree ready to merge. Its paths are relative to `folder`.

    Paths become absolute, and a detector given by name becomes its section. A source that sets `max_steps` alone
    lifts the limit on epochs that it inherits, which would otherwise stop training before that step.
    """
    sections: list[Tree] = [tree[name] if isinstance(tree.get(name), dict) else {} for name in SECTIONS]
    model, data, detectors, trainer = sections
    for section, names in ((data, PATH_SETTINGS), (model, MODEL_PATH_SETTINGS)):
        for name in names:
            if isinstance(section.get(name), str | Path) and section[name] not in NULLS:
                section[name] = _locate(section[name], folder)
    for tables in (tree[name] for name in COHORT_SECTIONS if isinstance(tree.get(name), dict)):
        tables |= {name: _locate(path, folder) for name, path in tables.items() if isinstance(path, str | Path)}
    for name, entry in detectors.items():
        if isinstance(entry, str) and entry not in NULLS:
            detectors[name] = load(entry if entry in preset_files(DETECTORS) else _locate(entry, folder), DETECTORS)
    trainer |= {name: meaning for name, meaning in MINUS_ONE.items() if str(trainer.get(name)) == "-1"}
    if trainer.get("max_steps") not in NULLS:
        trainer.setdefault("max_epochs", None)
    return tree


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises on a name that is too long


def _locate(path: str | Path, folder: Path) -> Path:
    return folder / os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises on a name such as ~draft
