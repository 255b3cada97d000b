"""Finding a package's components, so that a new one is one file and is registered nowhere."""

import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from uad_lightning.core.settings import Component

_PUBLIC_CLASS = re.compile(r"^class ([A-Z]\w*)", re.MULTILINE)


def components(package: str) -> dict[str, type]:
    """The public subclasses of `Component` in the modules of `package`, by name. This imports them all."""
    return {name: kind for name in _homes(package) if (kind := component(package, name))}


@cache
def component(package: str, name: str) -> type | None:
    """One of `components`. Only its own module is imported, as the others' libraries take a second to load."""
    kinds = [getattr(import_module(module), name) for module in _homes(package).get(name, ())]
    found = [kind for kind in kinds if issubclass(kind, Component)]
    if len(found) > 1:
        raise TypeError(f"{package} has two components called {name}.")
    return found[0] if found else None


def finder(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package` that gives its components by the short paths that configs use."""

    def find(name: str) -> Any:
        if (kind := component(package, name)) is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return kind

    return find


@cache
def _homes(package: str) -> dict[str, list[str]]:
    """The modules that define each public class, read from their source."""
    homes: dict[str, list[str]] = {}
    folder = Path(import_module(package).__path__[0])
    for path in sorted(folder.rglob("*.py")):
        module = ".".join([package, *path.relative_to(folder).with_suffix("").parts]).removesuffix(".__init__")
        if all(map(str.isidentifier, module.split("."))):
            for name in _PUBLIC_CLASS.findall(path.read_text("utf-8")):
                homes.setdefault(name, []).append(module)
    return homes
