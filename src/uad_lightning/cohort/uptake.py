"""Choosing how a cohort's PET channels are scaled: SUVR keeps its scale, and other units do not."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from uad_lightning.cohort.intensity import Intensities, Intensity
from uad_lightning.cohort.scans import holds_picture
from uad_lightning.core.channels import channel_kind
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.core.tracers import rises_in_disease
from uad_lightning.io.images import image_digest, read_finite
from uad_lightning.io.masks import read_brain_mask
from uad_lightning.processes.threads import thread_map

SAMPLED = 16
CONTROL_SUVR = (0.4, 2.5)
"""The medians that a healthy brain can have, with any common tracer and reference region."""
MAX_SPREAD = 0.15
"""The deviation of those medians over their mean. It is larger without a reference region, as the dose then counts."""


def intensity_for(controls: Sequence[ScanRecord], known_suvr: Callable[[], bool] = bool) -> Intensities | None:
    """The default scaling of each channel of these training controls, or `None` if none is PET.

    `known_suvr` tells whether the scans are known to have been divided by a reference region.
    """
    if not controls or holds_picture(controls[0]):
        return None
    if "pet" not in map(channel_kind, channels := controls[0].channels):
        return None
    sample = controls[:: -(-len(controls) // SAMPLED)]
    methods = tuple(_method(name, sample, known_suvr()) for name in channels)
    return methods[0] if len(set(methods)) == 1 else methods


def _method(channel: str, sample: Sequence[ScanRecord], known_suvr: bool) -> Intensity:
    if channel_kind(channel) != "pet":
        return "median"
    found = thread_map(lambda record: _level(record.channels[channel], record.brain_mask), sample)
    levels = np.array([level for level in found if level is not None])
    declared = known_suvr or "suvr" in f"{channel} {sample[0].channels[channel].name}".casefold()
    low, high = CONTROL_SUVR
    if levels.size and low <= np.median(levels) <= high and (declared or _spread(levels) <= MAX_SPREAD):
        return "suvr"
    if levels.size and rises_in_disease(channel):
        raise UserError(
            f"{channel} is not in SUVR: its controls' brains have medians of {levels.min():.3g} to {levels.max():.3g}. "
            "Scaling each scan by its own uptake would hide a widespread rise. Make SUVR with `uad preprocess`. "
            "If the scans are in SUVR after all, add `--data.intensity suvr`. To seek only focal disease, such as a "
            "tumour, add `--data.intensity median`."
        )
    return "upper"


def _spread(levels: np.ndarray) -> float:
    """A few scans in other units do not count, so that they are refused and the others keep their scale."""
    middle = np.median(levels)
    usual = levels[(levels > middle / 3) & (levels < middle * 3)]
    return float(usual.std() / middle) if usual.size else np.inf


def _level(path: Path, mask: Path | None) -> float | None:
    """`None` for files with faults, which the checks of scans report."""
    try:
        return _brain_median(path, mask, (image_digest(path), mask and image_digest(mask)))
    except UserError:
        return None


@cache
def _brain_median(path: Path, mask: Path | None, contents: object) -> float | None:
    """It is remembered for as long as the files keep their `contents`."""
    image = read_finite(path).data
    brain = read_brain_mask(mask)[0] if mask else image != 0
    return float(np.median(image[brain])) if brain.shape == image.shape and brain.any() else None
