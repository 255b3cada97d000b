"""Finding a package's components, so that a new one is one file and is registered nowhere."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from uad_lightning.core.settings import Component


@cache
def components(package: str) -> dict[str, type]:
    """The public subclasses of `Component` in the modules of `package`, by name. This imports them all."""
    found: dict[str, type] = {}
    for listed in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        for name, kind in inspect.getmembers(import_module(listed.name), inspect.isclass):
            own = kind.__module__ == listed.name and not name.startswith("_") and issubclass(kind, Component)
            if own and found.setdefault(name, kind) is not kind:
                raise TypeError(f"{package} has two components called {name}.")
    return found


def finder(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package` that gives its components by the short paths that configs use."""

    def find(name: str) -> Any:
        # An import asks for a submodule here first, and must not load all the others.
        if not name[0].isupper() or name not in components(package):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return components(package)[name]

    return find
