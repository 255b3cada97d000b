"""Which scans a command scores: the rows of a table's split, or the files that the user names."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from uad_lightning.cohort.leaks import repeat_faults
from uad_lightning.cohort.table import read_table
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord
from uad_lightning.core.wording import using_trained_run
from uad_lightning.io.images import first_of_series
from uad_lightning.io.progress import log
from uad_lightning.io.pseudonyms import source_name
from uad_lightning.runs.folder import Run
from uad_lightning.scoring.refusals import Refusals, all_faults, find_refusals, lacks_label_settings


def rows_of_split(run: Run, table: Path, split: str) -> list[ScanRecord]:
    """Every row, if the table has no splits."""
    with using_trained_run():
        records = [record for record in read_table(table, run.channels) if record.split in (split, None)]
    if not records:
        raise UserError(f"{table} has no row in the {split} split. Give a table that has, with --subjects.")
    return records


def own_validation(run: Run, records: Sequence[ScanRecord], split: str) -> set[str]:
    """The names of those of `records` that the run may score although it has seen them: its own `val` scans."""
    own = [record.channels for record in run.records() if record.split == "val"] if split == "val" else []
    return {record.name for record in records if record.channels in own}


def records_to_evaluate(run: Run, table: Path, split: str, register: bool) -> tuple[list[ScanRecord], Refusals]:
    """A fault of one scan only refuses that scan. One of the table or of the settings stops the command."""
    records = rows_of_split(run, table, split)
    known, refusals = own_validation(run, records, split), find_refusals(run, records, register)
    faults = [*run.reuse_faults([record for record in records if record.name not in known]), *repeat_faults(records)]
    if faults or lacks_label_settings(records, refusals):
        raise_faults(table, [*faults, *all_faults(refusals)])
    return records, refusals


def records_of_files(files: Sequence[Path], channels: Sequence[str]) -> list[ScanRecord]:
    """A record for each scan file or DICOM folder, named after it."""
    if len(channels) > 1:
        raise UserError(
            f"This run takes the channels {', '.join(channels)}, so a scan is several files. List them in a table with "
            "those columns and participant_id, and give it with --subjects."
        )
    by_name: dict[str, ScanRecord] = {}
    for path in dict.fromkeys(map(first_of_series, (file.absolute() for file in files))):
        if path.suffix.lower() in (".tsv", ".csv"):
            raise UserError(f"{path} is a table. Give it with --subjects.")
        if path.suffix == ".img" and path.with_suffix(".hdr") in map(Path.absolute, files):
            continue
        name = os.fsencode(source_name(path)).decode(errors="replace")
        name = name if path.is_dir() else re.sub(r"\.[a-z]+(\.gz)?$", "", name, flags=re.IGNORECASE)
        if name.startswith("dicom-") and name not in path.name:
            log.info("Scan %d is called %s, as its own name could identify the patient.", len(by_name) + 1, name)
        if name.lower() in by_name:
            raise UserError(
                f"{by_name[name.lower()].channels[channels[0]]} and {path} would both be called {name}. "
                "Give them ids in a table, with --subjects."
            )
        by_name[name.lower()] = ScanRecord(name, {channels[0]: path})
    return list(by_name.values())
