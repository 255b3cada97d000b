"""Keeping the names of files and folders out of outputs, where DICOM headers show that they identify a patient.

A stored table must still lead to its files, so there such a name becomes `hidden-CODE`, and reading finds it again.
The code depends on the file's first bytes, so that a guess of the name cannot be checked without the file.
"""

import glob
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from uad_lightning.core.errors import UserError
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.dicom import Series, find_series, first_dicom, series_among, series_in, split_choice
from uad_lightning.io.files import digest
from uad_lightning.io.images import is_dicom_path, is_image_path
from uad_lightning.io.sidecars import stem

KEY_BYTES = 4096

_HIDDEN = re.compile(r"hidden-([0-9a-f]{12})(?:\.[A-Za-z.]+)?")
_FOUND: dict[tuple[str, str], Path] = {}
"""By pattern and code, so that a table of many patients searches their folder once."""


def source_name(path: Path) -> str:
    """What results may call a scan's file. A DICOM folder that may be named after the patient gets a pseudonym."""
    if not is_dicom_path(path):
        return path.name
    source, choice = split_choice(Path(os.path.normpath(path.absolute())))
    name = source.name if choice is None else f"{source.name}_series-{choice}"
    with suppress(UserError, OSError):
        return series.pseudonym() if (series := find_series(path)).identifies(source.name) else name
    if (found := patients_in([path])) and not _identifies(source.name, found):
        return name
    return f"dicom-{digest([str(source), choice, _key(source)])[:8]}"


def files_of(record: ScanRecord) -> list[Path]:
    """Its channels, its masks, and the scans in its other columns."""
    others = (path for path in map(Path, record.others.values()) if path.is_absolute())
    return [*record.channels.values(), *(one for one in vars(record).values() if isinstance(one, Path)), *others]


def patients_in(paths: Iterable[Path]) -> list[Series]:
    """The series of those `paths` that are DICOM."""
    found: list[Series] = []
    for source in (split_choice(path)[0] for path in paths if is_dicom_path(path)):
        with suppress(OSError):
            found += series_in(source) if source.is_dir() else series_among([source])
    return found


def without_identity(text: str, record: ScanRecord) -> str:
    """`text`, such as a fault, with no path of `record` that could identify its patient."""
    files = files_of(record)
    if named := [path for path in files if str(path) in text]:
        patients = patients_in(files)
        for path in sorted(named, key=lambda path: -len(str(path))):
            text = text.replace(str(path), source_name(path) if is_dicom_path(path) else str(hidden(path, patients)))
    return text


def hidden(path: Path, patients: Sequence[Series], folder: Path = Path()) -> Path:
    """`path`, which may be relative to `folder`, with a code for each name that identifies one of the `patients`."""
    if not patients:
        return path
    whole, choice = split_choice(folder / path)
    parts = Path(str(path).removesuffix(f"#{choice}")).parts
    secret = {part for part in parts if _identifies(part, patients)}
    if not secret:
        return path
    code = _code(whole, [part for part in parts if part in secret])
    shown = Path(*(f"hidden-{code}{_ending(part)}" if part in secret else part for part in parts))
    return Path(f"{shown}#{choice}") if choice else shown


def revealed(path: Path) -> Path:
    """The absolute path that `hidden` made this one of. If that file is gone or has changed, `path` itself."""
    if not (mark := _HIDDEN.search(str(path))) or os.path.lexists(path):
        return path
    source, choice = split_choice(path)
    places = [index for index, part in enumerate(source.parts) if _HIDDEN.fullmatch(part)]
    pattern = str(Path(*("*" if index in places else glob.escape(part) for index, part in enumerate(source.parts))))
    if not ((known := _FOUND.get((pattern, mark[1]))) and known.exists()):
        for one in map(Path, glob.iglob(pattern, include_hidden=True)):  # noqa: PTH207, as the pattern is absolute
            _FOUND[pattern, _code(one, [one.parts[index] for index in places])] = one
    if (found := _FOUND.get((pattern, mark[1]))) is None:
        return path
    return Path(f"{found}#{choice}") if choice else found


def _identifies(name: str, patients: Iterable[Series]) -> bool:
    return any(series.identifies(name) for series in patients)


def _ending(name: str) -> str:
    return name.removeprefix(stem(Path(name))) if is_image_path(name) else ""


def _code(source: Path, names: Sequence[str]) -> str:
    return digest([names, _key(source)])[:12]


def _key(source: Path) -> str:
    """The start of the file, or of a folder's first DICOM file, which holds identifiers that no output has."""
    with suppress(OSError):
        if (file := source if source.is_file() else first_dicom(source)) is not None:
            with file.open("rb") as stream:
                return stream.read(KEY_BYTES).hex()
    return ""
