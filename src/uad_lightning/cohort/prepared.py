"""Telling the scans that `uad preprocess` made, and what to advise when a scan does not fit a run or its cohort."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.files import read_json

MARKER = "preprocessing.json"
SCANS = "scans"
"""`uad preprocess` writes `DIR/preprocessing.json`, and each scan's images in `DIR/scans/scan-<name>/`."""
RECEIPT = "done.json"
"""Written there last, with a fingerprint of the inputs. The settings are the same throughout a folder.
A scan that failed has the reason there instead."""
OWN_MASK, ACQUIRED = "own_mask.nii.gz", "acquired.nii.gz"
"""With `--like`, also the scan's own brain and its field of view, which show the gaps that a shared mask would hide."""

POORLY_REGISTERED = "The registration is poor. Check the scan before trusting its map."
LIKE = "`uad preprocess TABLE --like RUN --out DIR`"
REGISTER = f"Give the raw scan to `uad predict --register` or `uad evaluate --register`, or prepare it with {LIKE}."
INSPECT = (
    "Look at the original in a viewer, and if its skull was badly removed, give it a better brain_mask. "
    "To train on it or score it as it is, add `--evaluation.allow_unlike true`."
)
"""For a scan that has been registered already."""


def marker_of(image: Path) -> Path | None:
    """The settings that `uad preprocess` made `image` with, if it did."""
    scans = image.resolve().parent.parent
    marker = scans.parent / MARKER
    return marker if scans.name == SCANS and marker.is_file() else None


def registration_warnings(image: Path) -> list[str]:
    """For a scan's page, if `uad preprocess` found its registration poor."""
    return [POORLY_REGISTERED] if _receipt(image).get("poor") else []


def preparation_faults(record: ScanRecord) -> list[str]:
    """Why `uad preprocess` could not make the images of `record`, if it could not."""
    reason = record.channels and _receipt(next(iter(record.channels.values()))).get("failure")
    return [f"`uad preprocess` failed on this scan: {reason}"] if reason else []


def is_only_scored(record: ScanRecord) -> bool:
    """Whether training and simulation can do without its images. Its row then stays even if they could not be made."""
    return record.group != "control" and record.split in ("test", None)


def frame_minutes(image: Path) -> list[float] | None:
    """The start and the end, after the injection, of the frames that `uad preprocess` had for `image`, if any."""
    return _receipt(image).get("minutes")


def _receipt(image: Path) -> dict[str, Any]:
    with suppress(OSError, UserError):
        if marker_of(image):
            return dict(read_json(image.resolve().with_name(RECEIPT)))
    return {}


def other_grid_remedy(image: Path) -> str:
    """For an image that is not on a run's grid."""
    if marker_of(image):
        return f"It was prepared for another grid. Add --like, which takes the run's: {LIKE}, on the raw scans."
    return REGISTER


def unlike_remedy(image: Path, has_run: bool) -> str:
    """For an image that is on the controls' grid, but unlike them."""
    if marker_of(image):
        return INSPECT
    return REGISTER if has_run else "Prepare all the raw scans with `uad preprocess`, or remove its row."
