"""The subjects table, the one way that data comes in: a row per scan, with paths relative to the table."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

from uad_lightning.cohort.columns import AGE, group_of, is_blank, is_mask_name, is_scan_path, split_of, stand_ins
from uad_lightning.core.channels import channel_kind
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import Group, ScanRecord, Split
from uad_lightning.core.wording import when_training
from uad_lightning.io.delimited import Row, Sheet, column_key, is_missing, read_delimited
from uad_lightning.io.dicom import Series, holds_dicom
from uad_lightning.io.files import atomic
from uad_lightning.io.images import IMAGE_FORMATS, is_image_path
from uad_lightning.io.progress import log
from uad_lightning.io.pseudonyms import files_of, hidden, patients_in, revealed
from uad_lightning.io.stored import IDENTITY, MANIFEST, SCANS, SUBJECTS
from uad_lightning.io.tsv import write_tsv

Columns = Mapping[str, str]
"""The header's spelling of each name."""

FACT_COLUMNS = ("participant_id", "session_id", "split", "group", "site", "age", "sex")
PATH_COLUMNS = ("brain_mask", "lesion", "tissue", "healthy")
RESERVED_COLUMNS = FACT_COLUMNS + PATH_COLUMNS
MAX_STEM_BYTES = 200
"""File systems allow 255 bytes in a name, and endings such as `_anomaly.nii.gz` need some."""

_SEXES = {"m": "M", "male": "M", "f": "F", "female": "F", "o": "O", "other": "O"}
_PATH_MARK = re.compile(r"[/\\]|#[\d.]+$|\.dcm$")
_SCAN_COLUMN = re.compile(r"image|scan|dicom|dcm|mri|path|folder|series", re.IGNORECASE)
_STORED = {SUBJECTS: MANIFEST, SCANS: IDENTITY}
"""The tables that runs and results keep, each with the file that marks such a folder."""


class CellError(Exception):
    """What is wrong with one cell, worded to follow the name of its column."""


def read_table(
    path: Path, channels: Sequence[str] | None = None, ignored: Sequence[str] = (), optional: Sequence[str] = ()
) -> list[ScanRecord]:
    """Read a subjects table without opening its images, and raise all of its faults together.

    `channels` picks columns, in order and in any letter case. The default is every column of image paths that is not
    reserved. The remaining columns go to `others`, less their missing cells. `ignored` ones of ours are not read.
    A row may lack the `optional` channels.
    """
    records, faults = salvage_table(path, channels, ignored, optional)
    raise_faults(path, faults)
    return records


def salvage_table(
    path: Path, channels: Sequence[str] | None = None, ignored: Sequence[str] = (), optional: Sequence[str] = ()
) -> tuple[list[ScanRecord], list[str]]:
    """The records of a table less its faulty cells, and the faults. A row without an id goes by its line."""
    faults: list[str] = []
    sheet, reserved = _read(path, channels or (), ignored, faults)
    picked = _pick_channels(sheet, reserved, channels, _absolute(path).parent, faults) if sheet.rows else {}
    return _records(path, sheet, reserved, picked, faults, optional), faults


def read_unsplit(path: Path, ignored: Sequence[str] = ("split",)) -> list[ScanRecord]:
    """Read a table for its people, less `ignored` columns. The scans, which may have gaps, go to `others`."""
    faults: list[str] = []
    records = _records(path, *_read(path, (), ignored, faults), {}, faults)
    raise_faults(path, faults)
    return records


def _read(path: Path, channels: Sequence[str], ignored: Sequence[str], faults: list[str]) -> tuple[Sheet, Columns]:
    """The table less its `ignored` columns, and the column that holds each of ours.

    A stored table is read as it was written, since what was computed from it must not change.
    """
    sheet = read_delimited(path, faults=faults)
    stored = path.name in _STORED and path.with_name(_STORED[path.name]).is_file()
    found = {name: [column] for name in RESERVED_COLUMNS if (column := sheet.column(name))}
    found |= {} if stored else stand_ins(sheet, channels)
    dropped = [column for name in ignored for column in found.pop(name, [])]
    for name, columns in found.items():
        if len(columns) > 1 and name in ("split", *PATH_COLUMNS):
            faults.append(f"the columns {' and '.join(columns)} could each be the {name}. Rename the right one {name}.")
        elif column_key(columns[0]) != name:
            _say(logging.INFO, f"{path}: the column {columns[0]!r} is read as {name}.")
    sheet = Sheet(tuple(column for column in sheet.header if column not in dropped), sheet.rows)
    reserved = {name: columns[0] for name, columns in found.items()}
    if channels and not stored:
        lacking = [name for name in ("lesion", "brain_mask") if name not in (*reserved, *ignored)]
        taken = {*reserved.values(), *map(sheet.column, channels)}
        masks = [column for column in sheet.header if column not in taken and is_mask_name(column)]
        for column in _columns_of(sheet, masks, is_scan_path) if lacking else ():
            remedy = f"To use it, rename it {' or '.join(lacking)}."
            _say(logging.WARNING, f"{path}: the column {column!r} is not used, as it may be any mask. {remedy}")
    return sheet, reserved


@cache
def _say(level: int, message: str) -> None:
    """Once, however often a command reads its table."""
    log.log(level, "%s", message)


def _records(
    path: Path, sheet: Sheet, reserved: Columns, picked: Columns, faults: list[str], optional: Sequence[str] = ()
) -> list[ScanRecord]:
    if not sheet.rows and not faults:
        faults.append("there is a header but no rows. Add a row for each scan.")
    folder = _absolute(path).parent
    taken = {*reserved.values(), *picked.values()}
    if column_key(reserved.get("group", "group")) != "group":
        taken.remove(reserved["group"])  # A diagnosis says more than the group does.
    others = [column for column in sheet.header if column not in taken]

    def values(row: Row, columns: Columns) -> dict[str, Any]:
        parsed = {}
        for name, column in columns.items():
            if name in optional and is_blank(row.cells[column]):
                continue
            try:
                parsed[name] = parse_cell(name, row.cells[column], folder)
            except CellError as error:
                faults.append(f"line {row.line}: {column} {error}")
        return parsed

    records = {}
    for row in sheet.rows:
        fields, images = values(row, reserved), values(row, picked)
        fields.setdefault("participant_id", f"line {row.line}")
        records[row.line] = ScanRecord(**fields, channels=images, others=_other_cells(row, others, folder))
    faults += _name_faults(records)
    return list(records.values())


def write_table(path: Path, records: Sequence[ScanRecord], hide_names: bool = True) -> None:
    """Write a table that `read_table` reads back as `records`. Paths inside its folder are relative to it.

    With `hide_names`, a file or folder whose name identifies the patient of a DICOM series goes by a code.
    """
    folder = _absolute(path).parent
    roots = (folder, folder.resolve())
    used = {name for name in RESERVED_COLUMNS if any(getattr(record, name) is not None for record in records)}

    is_scan = partial(_names_scan, column="", folder=folder)

    def cell(value: object, patients: Sequence[Series]) -> str | None:
        if isinstance(value, Path) or (isinstance(value, str) and Path(value).is_absolute() and is_scan(value)):
            file = _absolute(Path(value))
            short = next((file.relative_to(root) for root in roots if file.is_relative_to(root)), file)
            text = hidden(short, patients, folder).as_posix()
            return text if is_scan_path(text) or _PATH_MARK.search(text) else f"./{text}"
        return None if value is None else str(value)

    def row(record: ScanRecord) -> dict[str, str | None]:
        facts, paths = (
            {name: getattr(record, name) for name in names if name in used} for names in (FACT_COLUMNS, PATH_COLUMNS)
        )
        values = {**facts, **record.channels, **paths, **record.others}
        patients = patients_in(files_of(record)) if hide_names else []
        return {name: cell(value, patients) for name, value in values.items()}

    with atomic(path, durable=True) as draft:
        write_tsv(draft, [row(record) for record in records])


def write_new_tables(tables: Mapping[Path, Sequence[ScanRecord]]) -> None:
    """Write all of the user's own `tables`, or none if one would replace a file with other contents."""
    try:
        with ExitStack() as drafts:
            for path, records in tables.items():
                if path.suffix.lower() not in (".tsv", ".csv") or path.is_dir():
                    raise UserError(f"{path} cannot be a table. Give --out the name of a .tsv or .csv file.")
                draft = drafts.enter_context(atomic(path, durable=True))
                write_table(draft, records, hide_names=False)
                if path.exists() and path.read_bytes() != draft.read_bytes():
                    raise UserError(f"{path} already exists, with other contents. Choose another --out, or delete it.")
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}). Choose another --out.") from error


def _pick_channels(
    sheet: Sheet, reserved: Columns, names: Sequence[str] | None, folder: Path, faults: list[str]
) -> Columns:
    """The column of each channel."""
    free = [column for column in sheet.header if column not in reserved.values()]
    # Beside volumes, a column of pictures holds thumbnails.
    images = _columns_of(sheet, free, is_image_path) or _columns_of(sheet, free, is_scan_path)
    # Beside files, a column of DICOM folders says where they came from, unless it is named as a channel.
    rest = [column for column in free if column not in images and not (images and channel_kind(column) == "unknown")]
    images += [c for c in rest if _columns_of(sheet, [c], partial(_names_scan, column=c, folder=folder))]
    images.sort(key=free.index)
    candidates = [column for column in images if not is_mask_name(column)]
    if names is None:
        faults += [
            f"the column {column!r} is named like a mask, but would become a channel and show the model the truth. "
            "Rename it lesion or brain_mask, or list the columns that are channels in data.channels."
            for column in images
            if column not in candidates
        ]
        if not candidates:
            faults.append(
                f"no column holds the scans: the columns are {', '.join(sheet.header)}. "
                f"Add one, called T1w for instance, with paths of {IMAGE_FORMATS} files, DICOM folders or pictures."
            )
        return {column: column for column in candidates}
    offered = ", ".join(candidates) or "it has none"
    remedy = f"Set data.channels to some of the table's columns of scans ({offered})."
    if not names:
        faults.append(f"no channel was asked for. {remedy}")
    picked: dict[str, str] = {}
    for name in names:
        column = sheet.column(name)
        if column_key(name) in RESERVED_COLUMNS:
            faults.append(f"{name!r} cannot be a channel, as that column is never a model's input. {remedy}")
        elif column is None:
            faults.append(
                f"there is no column for the channel {name!r}. Add one, or rename one of the table's columns of scans "
                f"({offered}) if it holds that channel.{when_training('set data.channels to some of those')}"
            )
        elif column in picked.values():
            faults.append(f"the channel {name!r} was asked for twice. Name it once in data.channels.")
        else:
            picked[name] = column
    return picked


def _columns_of(sheet: Sheet, columns: Sequence[str], is_path: Callable[[str], bool]) -> list[str]:
    """Those in which half of the filled cells are paths, so that a mistyped one is a fault and a remark no channel."""
    named = {c: [is_path(row.cells[c]) for row in sheet.rows if not is_blank(row.cells[c])] for c in columns}
    return [column for column, paths in named.items() if 2 * sum(paths) >= len(paths) > 0]


def parse_cell(name: str, text: str, folder: Path) -> object:
    """The value of a cell under `name`, which is a reserved column or else a channel."""
    if name == "participant_id" and is_missing(text):
        raise CellError("is missing, but every row needs one. Fill it in or delete the row.")
    if name in ("split", "group", "site", "age", "sex"):
        text = unicodedata.normalize("NFKC", text)  # A no-break space or a decomposed accent makes no other site.
    if name in ("participant_id", "session_id", "site"):
        return None if is_missing(text) else text
    if name in ("split", "group"):
        return _parse_choice(name, text)
    if is_blank(text):
        if name in RESERVED_COLUMNS:
            return None
        raise CellError(
            "is missing, but every row needs each channel. "
            f"Fill it in or delete the row.{when_training('leave the column out of data.channels')}"
        )
    if name == "sex":
        return _SEXES.get(text.casefold(), text)
    if name == "age":
        if number := AGE.fullmatch(text):
            return float(number[1].replace(",", "."))
        raise CellError(f"is {text!r}, but a number such as 41.5 was expected. Correct it or write n/a.")
    if not (is_scan_path(text) or _PATH_MARK.search(text) or os.path.lexists(folder / text)):
        raise CellError(
            f"is {text!r}, but the path of a {IMAGE_FORMATS} file was expected, or of a DICOM folder, a PNG or a JPEG. "
            "Correct it."
        )
    return _locate(text, folder)


def _parse_choice(name: str, text: str) -> str:
    meaning, choices = (split_of, Split) if name == "split" else (group_of, Group)
    if (word := meaning(text)) is None:
        found = "missing" if is_missing(text) else repr(text)
        raise CellError(f"is {found}, but every row needs one of {', '.join(get_args(choices))}. Write one of these.")
    return word


def _other_cells(row: Row, columns: Sequence[str], folder: Path) -> dict[str, str]:
    filled = {column: row.cells[column] for column in columns if not is_missing(row.cells[column])}
    return {
        column: str(_locate(text, folder)) if _names_scan(text, column, folder) else text
        for column, text in filled.items()
    }


def _names_scan(text: str, column: str, folder: Path) -> bool:
    """A bare word, such as a diagnosis, may also be the name of a folder. It counts only in a column of scans."""
    if is_scan_path(text):
        return True
    return bool(_PATH_MARK.search(text) or _is_scan_column(column)) and holds_dicom(_locate(text, folder))


@cache
def _is_scan_column(column: str) -> bool:
    return channel_kind(column) != "unknown" or bool(_SCAN_COLUMN.search(column))


def _locate(text: str, folder: Path) -> Path:
    """The file that a cell names, with Windows separators and a leading `~/` understood."""
    text = text.replace("\\", "/")
    return revealed(_absolute(Path(text).expanduser() if text.startswith("~/") else folder / text))


def _absolute(path: Path) -> Path:
    """Links are followed only to get `..` right: a link's target may lack the name, or the partner, of the image."""
    path = path.absolute()
    return path.parent.resolve() / path.name if ".." in path.parts else path


def _name_faults(records: Mapping[int, ScanRecord]) -> Iterator[str]:
    """Faults that would stop the record on each line from having output files of its own."""
    first_lines: dict[str, int] = {}
    for line, record in records.items():
        if (size := len(record.file_stem.encode())) > MAX_STEM_BYTES:
            yield (
                f"line {line}: the id {record.name[:30]!r}… would take {size} bytes of a file name, "
                f"but the limit is {MAX_STEM_BYTES}. Shorten it."
            )
        first_line = first_lines.setdefault(record.file_stem.casefold(), line)
        first = records[first_line]
        if first_line == line:
            continue
        if (first.participant_id, first.session_id) == (record.participant_id, record.session_id):
            yield (
                f"line {line}: {record.name!r} is a duplicate of the id on line {first_line}, but each scan needs its "
                "own. Delete one row, or tell them apart in a session_id column."
            )
        else:
            yield (
                f"line {line}: {record.name!r} and {first.name!r} on line {first_line} would share their output files, "
                "whose names join participant and session and may ignore letter case. Rename one."
            )
