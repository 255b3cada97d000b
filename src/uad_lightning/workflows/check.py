"""`uad check`: all that is wrong with a table and its files, and a contact sheet of its scans."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from uad_lightning.cohort.checks import check_scans, own_reference
from uad_lightning.cohort.leaks import training_faults
from uad_lightning.cohort.prepared import preparation_faults
from uad_lightning.cohort.scans import ScanReader, holds_picture
from uad_lightning.cohort.table import salvage_table
from uad_lightning.config.schema import resolve
from uad_lightning.config.sources import nest
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.images import read_volume
from uad_lightning.io.progress import log
from uad_lightning.io.pseudonyms import without_identity
from uad_lightning.reports.contact_sheet import SIGNATURE, ContactSheet, draw_sheet, write_sheet
from uad_lightning.reports.picture_sheet import write_picture_sheet


@dataclass(frozen=True)
class _Reading(ScanReader):
    channels: tuple[str, ...] | None = None
    allow_patients: bool = False


@dataclass(frozen=True)
class _Settings:
    data: _Reading = _Reading()


def check(table: str | Path, out: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Path:
    """List every fault of a table and its files, and draw its scans on a contact sheet, faults or not.

    Args:
        table: The subjects table.
        out: The contact sheet, an HTML file. By default it lies beside the table.
        overrides: data.channels, and the settings by which scans are read, such as data.intensity and
            data.lesion_labels.
    """
    table, reader = Path(table), resolve(_Settings, nest(overrides or {})).data
    records, faults = salvage_table(table, reader.channels)
    out = table.with_name(f"{table.stem}_check.html") if out is None else Path(out)
    _require_replaceable(out)
    if records and all(record.group is None for record in records):
        log.warning("%s does not say who is a control. Training needs a group column.", table)
    # A table of new scans needs no group, and a faulty cell in that column is listed already.
    faults += training_faults(
        [replace(record, group=record.group or "control") for record in records], reader.allow_patients
    )
    scans = [record for record in records if record.channels]
    pictures = 2 * sum(map(holds_picture, scans)) > len(scans)
    sheet = ContactSheet() if pictures else draw_sheet(scans)
    if mirrored := [card.record.name for card in sheet.cards if card.mirrored]:
        log.warning("These scans match the cohort better in a mirror. Check left and right: %s", ", ".join(mirrored))
    faults = [*_grid_faults(table, sheet), *faults, *_original_faults(records)]
    channels = max((len(record.channels) for record in records), default=0)
    reference = own_reference([record for record in scans if len(record.channels) == channels], reader)
    message = None
    try:
        if scans:
            check_scans(table, scans, reader, table_faults=faults.copy, reference=reference)
        raise_faults(table, faults)
    except UserError as error:
        message = str(error)
    try:
        if pictures:
            write_picture_sheet(out, table, scans, reader, message)
        else:
            write_sheet(out, table, sheet, message and reduce(without_identity, scans, message))
    except OSError as error:
        unwritten = f"{out} cannot be written ({error.strerror}). Choose another --out."
        raise UserError("\n".join(filter(None, [message, unwritten]))) from error
    if message:
        raise UserError(f"{message}\nThe contact sheet is {out}")
    sought = "wrong masks and faulty controls" if pictures else "misalignment"
    log.info("%s: no faults in %d scans. Look through the contact sheet for %s.", table, len(records), sought)
    return out


def _require_replaceable(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise UserError(f"{out} cannot be the contact sheet. Give --out the name of an .html file.")
    if out.exists() and SIGNATURE.encode() not in out.read_bytes():
        raise UserError(f"{out} already exists, and is not a contact sheet. Choose another --out.")


def _grid_faults(table: Path, sheet: ContactSheet) -> Iterator[str]:
    if any(not card.grid.matches(sheet.cards[0].grid) for card in sheet.cards):
        yield (
            "the scans lie on different grids, as raw scans do, but a model needs them on one. "
            f"Register them with `uad preprocess {table} --out DIR`."
        )


def _original_faults(records: Sequence[ScanRecord]) -> Iterator[str]:
    """Faults of the `healthy` files, which training does not open."""
    for path in dict.fromkeys(one.healthy for one in records if one.healthy and not preparation_faults(one)):
        try:
            read_volume(path)
        except UserError as error:
            yield str(error)
