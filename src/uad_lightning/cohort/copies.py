"""Recognising a scan that was saved again, whatever its format, axis order, number type or unit.

A sketch is a few sums of the voxels under fixed random signs, over the image's norm. The distance between two
sketches estimates ‖a/‖a‖ − b/‖b‖‖. No picture can be rebuilt from one.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from uad_lightning.io.images import image_digest
from uad_lightning.io.pictures import read_values
from uad_lightning.processes.threads import thread_map

Sketch = Sequence[float]

SUMS = 8
TOLERANCE = 2e-4
"""Rounding to 16-bit integers moves a sketch by a tenth of this. Another person's lies a hundred times as far."""
_SKETCHES: dict[tuple[Path, str], Sketch | None] = {}
"""By path and digest, so that a file that has changed is read again."""


def sketch(path: Path, image: np.ndarray | None = None) -> Sketch | None:
    """None for a file that cannot be read or is all zero, which the checks of scans report.

    It is remembered, so whoever has just read the file's `image` spares later callers a reading.
    """
    try:
        if (key := (path, image_digest(path))) not in _SKETCHES:
            _SKETCHES[key] = _sketch(read_values(path) if image is None else image)
    except Exception:  # Whatever it is, the checks of scans meet it too.
        return None
    return _SKETCHES[key]


def copies(one: Sketch | None, known: np.ndarray) -> np.ndarray:
    """The indices of those of the `known` sketches `[n, SUMS]` that are of the same image."""
    if one is None or not len(known):
        return np.empty(0, int)
    return np.flatnonzero(np.linalg.norm(known - one, axis=1) < TOLERANCE)


def originals(paths: Sequence[Path]) -> dict[Path, Path]:
    """For each of `paths`, the first of them that holds the same image."""
    sketches = list(thread_map(sketch, paths))
    known = np.array([one or (np.nan,) * SUMS for one in sketches])
    return {path: paths[min(copies(sketches[index], known), default=index)] for index, path in enumerate(paths)}


def _sketch(image: np.ndarray) -> Sketch | None:
    where = np.flatnonzero((image != 0) & np.isfinite(image))
    values = image.ravel()[where].astype(np.float64)
    if not len(values):
        return None
    draws = _draws(image.size)[where]
    sums = np.bincount(draws, values, 2 * SUMS)
    return tuple(((sums[:SUMS] - sums[SUMS:]) / np.sqrt(np.square(values).sum())).round(7).tolist())


@lru_cache(maxsize=1)
def _draws(count: int) -> np.ndarray:
    """Each voxel's sum and sign. Runs store sketches, and numpy's generators may change between versions."""
    return np.frombuffer(hashlib.shake_128().digest(count), np.uint8) % (2 * SUMS)
