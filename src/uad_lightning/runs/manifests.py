"""Reading the manifests of a run and of its detectors. A damaged one gets a message, whatever the damage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from uad_lightning.cohort.scans import scan_digest
from uad_lightning.config import sources
from uad_lightning.config.migrations import upgrade_config
from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.checksums import RESTORE
from uad_lightning.io.files import digest
from uad_lightning.io.stored import CONFIG, DETECTOR_MANIFEST, MANIFEST, read_versioned
from uad_lightning.processes.threads import thread_map

USED = ("used_participants", "used_files", "used_voxels")
"""The entries of the manifest by which a run knows its subjects again."""


class _Grid(BaseModel):
    shape: tuple[int, int, int]
    affine: list[list[float]]
    space: int


class _Run(BaseModel):
    id: str
    finished: bool
    channels: list[str]
    grid: _Grid
    recipe: dict[str, Any]


class _Splits(BaseModel):
    train: str
    val: str
    calibration: str


class _RunWithSubjects(_Run):
    subjects: str
    controls: _Splits
    used_participants: list[str]
    used_files: list[str]


class _Method(BaseModel):
    detector: dict[str, Any]
    postprocess: dict[str, Any]


class _Calibration(BaseModel):
    statistics: list[Any]
    scale: tuple[float, float]


class _Detector(BaseModel):
    weights: str
    preprocessing: str
    grid: str
    method: _Method
    shards: list[dict[str, int]]
    calibration: _Calibration


def read_run_manifest(run: Path) -> dict[str, Any]:
    manifest = read_versioned(run / MANIFEST)
    return _checked(manifest, _Run if manifest.get("exported") else _RunWithSubjects, run / MANIFEST)


def read_detector_manifest(detector: Path) -> dict[str, Any]:
    """A detector's manifest, in the format of the version that fitted it."""
    if not (detector / DETECTOR_MANIFEST).exists():
        raise UserError(f"The detector {detector} is missing. Fit it with `uad fit RUN --detector {detector.name}`.")
    return _checked(read_versioned(detector / DETECTOR_MANIFEST), _Detector, detector / DETECTOR_MANIFEST)


def read_stored_config(folder: Path, manifest: dict[str, Any]) -> sources.Tree:
    """A run's settings, in today's format."""
    return upgrade_config(sources.read_yaml(folder / CONFIG), manifest["format"])


def subjects_digest(records: Sequence[ScanRecord]) -> str:
    """Test scans count by name alone, since training never reads them."""
    scans = thread_map(lambda record: None if record.split == "test" else scan_digest(record), records)
    return digest(
        [[record.name, record.split, record.group, scan] for record, scan in zip(records, scans, strict=True)]
    )


def _checked(manifest: dict[str, Any], schema: type[BaseModel], path: Path) -> dict[str, Any]:
    """Refuse a manifest with a missing or wrong entry. Format 1 has no checksum that would show the damage."""
    try:
        schema.model_validate(manifest)
    except ValidationError as error:
        entry = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged: its entry {entry} is missing or wrong. {RESTORE}") from error
    return manifest
