"""Checks a tree of settings against type annotations. A constructor is its own schema."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from uad_lightning.core.arguments import parameters
from uad_lightning.core.catalogue import component, components
from uad_lightning.core.errors import UserError, suggest
from uad_lightning.core.foreign import AnyClass, Foreign, import_class, plain, without_init_args
from uad_lightning.core.settings import Component

T = TypeVar("T")

OTHERS = "others"
"""A dataclass's field of this name is a `Foreign`. It takes the arguments of its `base` that are no other field."""
NOT_SETTINGS = ("input_shape", OTHERS)
NULLS = (None, "", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class Part(Generic[T]):
    """A component that is chosen and checked, but not yet built. `where` is its dotted name in the config."""

    class_path: str
    kind: type[T]
    settings: dict[str, Any]
    where: str

    def build(self, **given: Any) -> T:
        settings = {name: _built(value) for name, value in self.settings.items()}
        try:
            return self.kind(**settings, **given)
        except UserError as error:
            raise UserError(f"{self.where}: {error}") from error


def _built(value: Any) -> Any:
    """What only training needs is left for it to build."""
    if isinstance(value, Part) or (isinstance(value, Foreign) and not value.training_only):
        return value.build()
    return tuple(map(_built, value)) if isinstance(value, tuple) else value


def resolve(hint: Any, raw: Any, where: str = "", trust: bool = False) -> Any:
    """Turn `raw`, whose leaves may all be text, into the type `hint`, with defaults filled in.

    A dataclass is built, and a component becomes a `Part`. Only with `trust` may a class path name another package.
    """
    if get_origin(hint) is Annotated and isinstance(choice := get_args(hint)[-1], AnyClass):
        return _resolve_any(choice, raw, where, trust)
    options = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    if NoneType in get_args(hint) and raw in NULLS:
        return None
    if get_origin(hint) is Part:
        return _resolve_part(get_args(hint)[0], raw, where, trust)
    if get_origin(options[0]) is None and inspect.isclass(options[0]) and issubclass(options[0], Component):
        return _resolve_part(options[0], raw, where, trust)
    if get_origin(hint) is dict:
        items = _section(raw, where).items()
        return {name: resolve(get_args(hint)[1], value, f"{where}.{name}", trust) for name, value in items}
    if isinstance(options[0], type) and is_dataclass(options[0]) and options[1:] in ((), (NoneType,)):
        return _resolve_dataclass(options[0], _section(raw, where), where, trust)
    return _resolve_value(hint, raw, where)


def dump(value: Any) -> Any:
    """The inverse of `resolve`: plain values that YAML and JSON can hold."""
    if isinstance(value, Part | Foreign):
        return {"class_path": value.class_path, **dump(value.settings)}
    if is_dataclass(value):
        tree = {field.name: dump(getattr(value, field.name)) for field in fields(value) if field.name != OTHERS}
        return tree | (dump(getattr(value, OTHERS).settings) if hasattr(value, OTHERS) else {})
    if isinstance(value, Mapping):
        return {name: dump(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [dump(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _section(raw: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(raw, Mapping) and raw not in NULLS:
        raise UserError(f"{where} is {raw!r}, but must be a section of settings, such as {where}.NAME.")
    return raw if isinstance(raw, Mapping) else {}


def _resolve_dataclass(kind: type, raw: Mapping[str, Any], where: str, trust: bool) -> Any:
    if not isinstance(others := getattr(kind, OTHERS, None), Foreign):
        return kind(**_resolve_arguments(kind, raw, where, trust))
    names = {one.name for _, one in parameters(others.base)} - _parameters(kind).keys()
    own = _resolve_arguments(kind, raw, where, trust, also=names)
    passed = {name: plain(value) for name, value in raw.items() if name in names}
    return kind(**own, others=replace(others, settings=passed, where=where, trusted=trust))


def _resolve_part(base: type, raw: Any, where: str, trust: bool) -> Part[Any]:
    settings = dict(_section(raw, where))
    class_path = str(settings.pop("class_path", ""))
    if not class_path and "." not in where:
        raise UserError(f"{where}.class_path is missing. Give it, or start the config with 'extends: PRESET'.")
    kind = _find_class(base, class_path, where, trust)
    return Part(class_path, kind, _resolve_arguments(kind, settings, where, trust), where)


def _resolve_any(choice: AnyClass, raw: Any, where: str, trust: bool) -> Any:
    """A list may also be given as one item, or typed as class paths with commas between them."""
    if not choice.many:
        return None if raw in NULLS else _resolve_one(choice, raw, where, trust)
    if (items := plain(raw) if isinstance(raw, str) else raw) is None or isinstance(items, bool):
        return ()
    if not isinstance(items, list | tuple):
        items = items.strip("[] ").split(",") if isinstance(items, str) else [items]
    return tuple(_resolve_one(choice, item, f"{where}[{index}]", trust) for index, item in enumerate(items))


def _resolve_one(choice: AnyClass, raw: Any, where: str, trust: bool) -> Part[Any] | Foreign:
    section = {"class_path": raw.strip()} if isinstance(raw, str) else _section(raw, where)
    settings = plain(section)
    class_path = str(settings.pop("class_path", None) or "")
    if class_path.startswith("uad_lightning.") or "." not in class_path:
        if choice.ours:
            return _resolve_part(choice.ours, without_init_args(section), where, trust)
        raise UserError(
            f"{where}.class_path is {class_path!r}, but must be the full path of a {choice.base.__name__} from another "
            "package, such as those of monai and pytorch_lightning."
        )
    if choice.training_only:
        return Foreign(class_path, settings, where, trust, choice.base, training_only=True)
    if choice.ours and issubclass(import_class(class_path, where, trust), choice.ours):
        return _resolve_part(choice.ours, without_init_args(section), where, trust)
    (foreign := Foreign(class_path, settings, where, trust, choice.base)).load()
    return foreign


def _find_class(base: type, class_path: str, where: str, trust: bool) -> type:
    home = ".".join(base.__module__.split(".")[:2])
    module, _, short = class_path.rpartition(".")
    if module == home and (own := component(home, short)) and _can_be(own, base):
        return own
    if not module or module.partition(".")[0] == "uad_lightning":
        ours = [f"{home}.{name}" for name, kind in components(home).items() if _can_be(kind, base)]
        raise UserError(
            f"{where}.class_path is {class_path!r}, which is no {base.__name__}. {suggest(class_path, ours)}"
        )
    kind = import_class(class_path, where, trust)
    if not _can_be(kind, base):
        raise UserError(f"{where}.class_path {class_path!r} is not a complete subclass of {base.__name__}.")
    return kind


def _can_be(kind: object, base: type) -> bool:
    return inspect.isclass(kind) and issubclass(kind, base) and not inspect.isabstract(kind)


def _parameters(kind: type) -> dict[str, tuple[Any, Any]]:
    """Each setting's type and default."""
    settings = [(owner, one) for owner, one in parameters(kind) if one.name not in NOT_SETTINGS]
    hints = {
        owner: get_type_hints(owner if is_dataclass(owner) else vars(owner)["__init__"], include_extras=True)
        for owner in {owner for owner, _ in settings}
    }
    return {one.name: (hints[owner].get(one.name, Any), one.default) for owner, one in settings}


def _resolve_arguments(
    kind: type, raw: Mapping[str, Any], where: str, trust: bool, also: Collection[str] = ()
) -> dict[str, Any]:
    known, prefix = _parameters(kind), f"{where}." if where else ""
    for name in raw:
        if name not in known and name not in also:
            raise UserError(f"There is no setting {prefix}{name}. {suggest(str(name), [*known, *also])}")
    arguments = {}
    for name, (hint, default) in known.items():
        blank = name not in raw or (hint is Path and raw[name] in NULLS)
        if blank and default is inspect.Parameter.empty:
            raise UserError(f"The setting {prefix}{name} is missing. {_remedy(prefix + name)}")
        arguments[name] = resolve(hint, raw[name], prefix + name, trust) if name in raw else default
    return arguments


def _remedy(missing: str) -> str:
    if "." in missing:
        return f"Give it in the config, or as --{missing}."
    return "Add it to the config, or start that with 'extends: PRESET'."


def _resolve_value(hint: Any, raw: Any, where: str) -> Any:
    """A list may also be given as one item, or typed as `a,b` or `[a, b]`."""
    items = (
        [item.strip(" '\"") for item in raw.strip("[] ").split(",") if item.strip()] if isinstance(raw, str) else [raw]
    )
    adapter, problems = TypeAdapter(hint), []
    for form in (raw, items):
        try:
            return adapter.validate_python(form)
        except ValidationError as error:
            problems += [found["msg"] for found in error.errors() if found["type"] != "tuple_type"]
    problem = problems[0].removeprefix("Value error, ").replace("Input should", "it should")
    raise UserError(f"{where} is {raw!r}, but {problem}.")
