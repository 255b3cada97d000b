"""A raw scan's registration, kept in a folder so that all the runs of a study use the same one."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.disk import write_array
from uad_lightning.io.files import digest, flush, read_json, write_json
from uad_lightning.io.images import image_digest
from uad_lightning.io.locks import lock
from uad_lightning.registration.new_scan import Registration
from uad_lightning.registration.outputs import image_paths, placed_in
from uad_lightning.registration.transforms import Transforms


def register_once(
    folder: Path, record: ScanRecord, target: Any, register: Callable[[Path], Registration]
) -> Registration:
    """The registration of `record`, or its failure. The first process to ask calls `register` with a folder to fill.

    `target` is anything that JSON can hold, and that tells one target and recipe from another.
    """
    files = {column: image_digest(path) for column, path in image_paths(record).items()}
    key = digest([version("uad_lightning"), target, record.name, list(files.items())])[:24]
    own = folder.absolute() / key
    marker, acquired = own / "registration.json", own / "acquired.npy"
    with lock(folder, key):
        if not marker.exists():
            try:
                made = register(own)
            except UserError as error:
                write_json(marker, {"failure": str(error)})
            else:
                write_array(acquired, made.acquired)
                flush(own)
                grids = [grid.to_json() for grid in (made.target_grid, made.native_grid)]
                write_json(marker, {"quality": float(made.quality), "poor": bool(made.poor), "grids": grids})
    if "failure" in (stored := read_json(marker)):
        raise UserError(stored["failure"])
    return Registration(
        placed_in(own / "registered", record),
        placed_in(own / "native", record),
        stored["quality"],
        stored["poor"],
        np.load(acquired),
        Transforms.load(own / "transforms" / f"scan-{record.file_stem}"),
        *map(Grid.from_json, stored["grids"]),
    )
