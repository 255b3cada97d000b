"""The packages that are loaded only when they are needed, and what to tell a user who lacks one."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from uad_lightning.core.errors import UserError

Package = Literal["ants", "deepbet", "submitit", "umap", "wandb_workspaces"]

_NEEDS: dict[Package, tuple[str, str | None]] = {
    "ants": ("Non-linear registration needs antspyx", "preprocess"),
    "deepbet": ("Finding the brain in a whole head needs deepbet", None),
    "submitit": ("Running a study on SLURM needs submitit", "studies"),
    "umap": ("The plots of latents, which --no-umap leaves out, need umap-learn", "studies"),
    "wandb_workspaces": ("Dashboards need wandb-workspaces", "studies"),
}
"""What each is for, and the extra that installs it, unless it comes with uad_lightning itself."""


def require(name: Package) -> None:
    """Refuse to go on without a package, but do not spend the seconds that importing it takes."""
    if find_spec(name) is None:
        raise _lacking(name, "is not installed")


def load(name: Package) -> Any:
    require(name)
    try:
        return import_module(name)
    except ImportError as error:
        raise _lacking(name, f"cannot be imported ({error})") from error


def _lacking(name: Package, fault: str) -> UserError:
    need, extra = _NEEDS[name]
    target = f'".[{extra}]"' if extra else "."
    return UserError(f"{need}, which {fault}. Install it from a clone of uad_lightning: pip install {target}")
