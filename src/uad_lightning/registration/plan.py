"""From the options of `uad preprocess` to the scans, target and recipe that it will use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from uad_lightning.cohort.checks import require_volumes
from uad_lightning.cohort.table import read_table
from uad_lightning.core.channels import anchor_channel, channel_kind
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.frames import Window
from uad_lightning.io.images import image_digest
from uad_lightning.io.progress import log
from uad_lightning.registration.recipe import Method, Recipe, ReferenceRegion
from uad_lightning.registration.steps import Target
from uad_lightning.registration.template import load_target, reference_region

VOXEL_SIZE, MIN_VOXEL_SIZE, MAX_VOXEL_SIZE = 2.0, 0.5, 8


@dataclass(frozen=True)
class PreprocessPlan:
    """`space` identifies the target in the output folder's marker. With `one_mask`, all scans get the target's mask."""

    records: list[ScanRecord]
    target: Target
    recipe: Recipe
    space: dict[str, Any]
    one_mask: bool = False


def plan_in_template(
    table: Path,
    channels: Sequence[str] | None,
    template: str | Path | None,
    voxel_size: float | None,
    registration: Method | None,
    bias_correction: bool,
    suvr_region: str | Path | None,
) -> PreprocessPlan:
    voxel_size = VOXEL_SIZE if voxel_size is None else voxel_size
    if not MIN_VOXEL_SIZE <= voxel_size <= MAX_VOXEL_SIZE:
        raise UserError(f"voxel_size is {voxel_size:g}. Choose from {MIN_VOXEL_SIZE} to {MAX_VOXEL_SIZE} mm.")
    recipe, records = Recipe(registration or "affine", bias_correction), raw_records(table, channels)
    names = list(records[0].channels)
    target = load_target(None if template is None else Path(template), float(voxel_size), anchor_channel(names))
    recipe = replace(recipe, suvr_region=_suvr_region(suvr_region, names, target, template is None))
    if unknown := [name for name in names if channel_kind(name) == "unknown"]:
        log.warning(
            "The modality of %s is unknown, so it gets no bias correction or SUVR, and deepbet would take it for a T1. "
            "Name the column T1w, FLAIR, FA, pet or the like.",
            ", ".join(unknown),
        )
    space = {"voxel_size": voxel_size, "template": None if template is None else image_digest(Path(template))}
    if template is None and channel_kind(anchor_channel(names)) == "pet":
        space["template"] = "pet"
    return PreprocessPlan(records, target, recipe, space)


def with_window(recipe: Recipe, minutes: Sequence[float]) -> Recipe:
    window = cast(Window, tuple(map(float, minutes)))
    if recipe.time_window not in (None, window):
        raise UserError(f"The run's controls have the time window {list(recipe.time_window)}. Leave out --time-window.")
    return replace(recipe, time_window=window)


def raw_records(table: Path, channels: Sequence[str] | None) -> list[ScanRecord]:
    records = read_table(table, channels)
    require_volumes(records, "`uad preprocess`")
    return records


def _suvr_region(choice: str | Path | None, names: Sequence[str], target: Target, mni: bool) -> ReferenceRegion | None:
    if not any(channel_kind(name) == "pet" for name in names):
        if choice not in (None, "none"):
            raise UserError(f"suvr_region is for PET, but the channels are {', '.join(names)}. Name its column pet.")
        return None
    if choice is None and not mni:
        raise UserError(
            "PET needs a reference region in the template's space. Set suvr_region to a mask, to brain, to none, "
            "or to cerebellum if the template is in MNI space."
        )
    return reference_region(choice or "cerebellum", target)
