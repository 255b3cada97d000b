"""A component's constructor arguments as plain values, which a checkpoint or a config can hold, and back."""

import inspect
from collections.abc import Iterator, Mapping
from os import PathLike, fspath
from typing import Any

import numpy as np

from uad_lightning.core.catalogue import component as find_component
from uad_lightning.core.coordinates import ShapeWithCoordinates
from uad_lightning.core.errors import UserError
from uad_lightning.core.foreign import Foreign
from uad_lightning.core.settings import Component

PACKAGES = tuple(f"uad_lightning.{name}" for name in ("models", "networks", "data", "transforms", "detectors"))
"""Those that hold components."""


def parameters(kind: type) -> Iterator[tuple[type, inspect.Parameter]]:
    """Each named parameter, with the class that declares it, following `**kwargs` up to the parents' constructors."""
    seen = {"self"}
    for parent in kind.__mro__[:-1]:
        if (constructor := vars(parent).get("__init__")) is None:
            continue
        own = inspect.signature(constructor).parameters.values()
        for parameter in own:
            if parameter.name not in seen and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                seen.add(parameter.name)
                yield parent, parameter
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in own):
            return


def arguments_of(component: Component) -> dict[str, Any]:
    """The plain values of what its constructor was given, and of the defaults."""
    positional, named = component.given_arguments
    known = [parameter for _, parameter in parameters(type(component))]
    given = dict(zip((parameter.name for parameter in known), positional, strict=False)) | named
    values = {parameter.name: given.get(parameter.name, parameter.default) for parameter in known}
    return {name: describe(value) for name, value in values.items() if value is not inspect.Parameter.empty}


def is_ours(kind: type) -> bool:
    """Whether it is in the catalogue of our components. A subclass of one is not."""
    return _package(kind) in PACKAGES and find_component(_package(kind), kind.__name__) is kind


def class_path(kind: type) -> str:
    """The short path of one of our components, or else the full one."""
    return f"{_package(kind) if is_ours(kind) else kind.__module__}.{kind.__qualname__}"


def _package(kind: type) -> str:
    return ".".join(kind.__module__.split(".")[:2])


def describe(value: Any) -> Any:
    """An object becomes a section with its `class_path`. Only a component knows its arguments too."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Foreign):
        return {"class_path": value.class_path, **value.settings}
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, ShapeWithCoordinates):
        return {"with_coordinates": describe(tuple(value))}
    if isinstance(value, list | tuple):
        return tuple(map(describe, value))
    if isinstance(value, Mapping):
        return {name: describe(item) for name, item in value.items()}
    return {"class_path": class_path(type(value)), **(arguments_of(value) if isinstance(value, Component) else {})}


def rebuild(value: Any, name: str) -> Any:
    """The inverse of `describe`, for the argument `name`. It builds only our own components, and imports no others."""
    if isinstance(value, tuple):
        return tuple(rebuild(item, name) for item in value)
    if isinstance(value, dict) and "with_coordinates" in value:
        return ShapeWithCoordinates(value["with_coordinates"])
    if not isinstance(value, dict) or "class_path" not in value:
        return value
    package, _, kind = value["class_path"].rpartition(".")
    if package not in PACKAGES or (found := find_component(package, kind)) is None:
        raise UserError(
            f"The checkpoint's {name} holds a {value['class_path']}, which is not part of uad_lightning. Build it as "
            f"you did for training, and pass it again: load_from_checkpoint(path, {name}=...)."
        )
    return found(**{key: rebuild(item, name) for key, item in value.items() if key != "class_path"})
