"""The optional packages that preprocessing runs on."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from uad_lightning.core.errors import UserError

Extra = Literal["ants", "deepbet"]

_PURPOSES = {"ants": "Registration needs antspyx", "deepbet": "Finding the brain in a whole head needs deepbet"}
_REMEDY = 'Install it from a clone of uad_lightning: pip install ".[preprocess]"'


def require(name: Extra) -> None:
    """Refuse to go on without a package, but do not spend the seconds that importing it takes."""
    if find_spec(name) is None:
        raise UserError(f"{_PURPOSES[name]}, which is not installed. {_REMEDY}")


def load(name: Extra) -> Any:
    # ITK reads this once, on first use. With more threads its sums come in any order, and results differ each time.
    os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"
    require(name)
    try:
        return import_module(name)
    except ImportError as error:
        raise UserError(f"{_PURPOSES[name]}, which cannot be imported ({error}). {_REMEDY}") from error
