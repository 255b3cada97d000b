"""Writes that are whole or absent, and fingerprints of contents."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from uad_lightning.core.errors import UserError

DRAFT = ".partial-"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft path to make a file or folder at. It takes the name `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{DRAFT}{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])[-8:]}")
    try:
        yield draft
        draft.replace(path)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error


def file_digest(path: Path) -> str:
    """SHA-256 of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(content: Any) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def reserve(marker: Path, settings: Any, outputs: Iterable[str]) -> None:
    """Make sure that writing `outputs` beside `marker` replaces only what the same `settings` wrote there before."""
    folder = marker.parent
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, not a folder. Choose another --out.")
    if marker.exists():
        if read_json(marker) != settings:
            raise UserError(f"{folder} holds results that were made with other settings. Choose another --out.")
    elif taken := [name for name in outputs if (folder / name).exists()]:
        raise UserError(f"{folder} already holds {taken[0]}, which would be overwritten. Choose another --out.")
    write_json(marker, settings)
