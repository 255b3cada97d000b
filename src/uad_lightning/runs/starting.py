"""Starting a run in a folder, or going on with the one that is there, and marking it finished."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from uad_lightning.cohort.columns import without_unused_columns
from uad_lightning.cohort.copies import sketch
from uad_lightning.cohort.table import write_table
from uad_lightning.config import sources
from uad_lightning.config.identity import INCIDENTAL, Settings, flatten, run_settings
from uad_lightning.config.run import Config, resolve_config
from uad_lightning.config.schema import dump
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord, controls_in
from uad_lightning.io.checksums import checksums, with_checksum
from uad_lightning.io.files import flush, write_json, write_text
from uad_lightning.io.images import image_digest
from uad_lightning.io.locks import lock
from uad_lightning.io.outputs import OutputFolder
from uad_lightning.io.stored import CONFIG, DETECTOR_FOLDER, EVALUATION_FOLDERS, FORMAT, MANIFEST, REFERENCE, SUBJECTS
from uad_lightning.processes.threads import thread_map
from uad_lightning.registration import Recipe
from uad_lightning.runs.folder import ADJUSTABLE, Run
from uad_lightning.runs.manifests import USED, read_run_manifest, read_stored_config, subjects_digest

OWN_NAMES = (
    CONFIG,
    SUBJECTS,
    REFERENCE,
    "metrics.csv",
    "checkpoints",
    DETECTOR_FOLDER,
    "pictures",
    *EVALUATION_FOLDERS.values(),
)


def start_run(path: Path, config: Config, records: Sequence[ScanRecord], grid: Grid, source: Run | None = None) -> Run:
    """Make a run in `path`, or go on with the same one there. All ranks may call this at once.

    `source` is the run whose weights it starts from.
    """
    config = config.on(grid)
    with lock(path, "start"):
        if not (path / MANIFEST).exists():
            write_json(path / MANIFEST, with_checksum(_new_manifest(config, records, grid, source)))
        # The same scans may have moved, or gained lesion masks.
        write_subjects(path, records)
        if not (path / CONFIG).exists():
            write_text(path / CONFIG, config.to_yaml(), durable=True)
    return Run(path, config, read_run_manifest(path))


def earlier_run(path: Path, config: Config, records: Sequence[ScanRecord], trust: bool) -> Run | None:
    """The run in `path`, if this same command made one. A folder that holds anything else of value is refused."""
    if not OutputFolder(path / MANIFEST, OWN_NAMES).is_marked():
        return None
    manifest = read_run_manifest(path)
    if Run(path, config, manifest).derived:
        raise UserError(f"{path} holds a run that was exported or calibrated, not trained. Choose another --out.")
    grid = Grid.from_json(manifest["grid"])
    config = config.on(grid)
    stored = config
    if (path / CONFIG).exists():
        upgraded = read_stored_config(path, manifest)
        stored, written = resolve_config(upgraded, None, trust), flatten(sources.read_yaml(path / CONFIG))
        if later := {name: value for name, value in flatten(upgraded).items() if name not in written}:
            config = _with_old_values(config, later, trust)
    old, new = (run_settings(dump(one)) for one in (stored.on(grid), config))
    names = [name for name in old | new if old.get(name) != new.get(name)]
    changes = [f"its {name} is {old.get(name)}, not {new.get(name)}" for name in names]
    if manifest["subjects"] != subjects_digest(records):
        changes.append("its subjects, their splits or their scans are not this table's")
    if changes:
        raise UserError(f"{path} holds a different run: {'; '.join(changes[:5])}. Choose another --out.")
    return Run(path, config, manifest)


def finish_run(run: Run) -> None:
    """Flush the run to the disk and mark it finished, after which nothing in it is made again."""
    for name in OWN_NAMES:
        flush(run.path / name)
    done = {"finished": True, "checksums": checksums(run.path, f"{REFERENCE}/*")}
    write_json(run.path / MANIFEST, with_checksum(run.manifest | done))


def trained_settings(config: Config) -> Settings:
    """The settings that cannot change once training has begun. Each detector's manifest holds its own."""
    return flatten(dump(config), (*INCIDENTAL, *ADJUSTABLE, "evaluation", "detectors", "postprocess"))


def write_subjects(run: Path, records: Sequence[ScanRecord]) -> None:
    """Write the run's table, without unused columns. The `train` and `calibration` rows lose their age and sex."""
    rows = [replace(one, age=None, sex=None) if one.split in ("train", "calibration") else one for one in records]
    write_table(run / SUBJECTS, list(map(without_unused_columns, rows)))


def _with_old_values(config: Config, later: Settings, trust: bool) -> Config:
    """Give the settings that were added `later` their old values, so that an older run resumes as it began."""
    settings = flatten(dump(config))
    return resolve_config(dump(config), {name: value for name, value in later.items() if name in settings}, trust)


def _new_manifest(config: Config, records: Sequence[ScanRecord], grid: Grid, source: Run | None) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": version("uad_lightning"),
        "id": uuid.uuid4().hex[:12],
        "finished": False,
        "channels": list(records[0].channels),
        "grid": grid.to_json(),
        "settings": trained_settings(config),
        "recipe": Recipe.of(controls_in(records, "train")).to_json(),
        **subject_entries(records, source),
    }


def subject_entries(records: Sequence[ScanRecord], source: Run | None = None) -> dict[str, Any]:
    """What a manifest holds about the rows of its table. Those whom the `source` of its weights used stay used."""
    used = [record for record in records if record.split != "test"]
    files = {path for record in used for path in record.channels.values()}
    earlier = source.manifest if source else {}
    ids, digests, sketches = (earlier.get(name, []) for name in USED)
    return {
        "subjects": subjects_digest(records),
        "controls": {split: subjects_digest(controls_in(used, split)) for split in ("train", "val", "calibration")},
        "used_participants": sorted({*ids, *(record.participant_id for record in used)}),
        "used_files": sorted([*digests, *thread_map(image_digest, files)]),
        "used_voxels": sorted([*sketches, *filter(None, thread_map(sketch, files))], key=tuple),
    }
