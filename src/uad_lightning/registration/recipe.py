"""The settings that a new scan must go through to be like a run's controls."""

import base64
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np

from uad_lightning.cohort.prepared import frame_minutes, marker_of
from uad_lightning.core.errors import UserError, suggest
from uad_lightning.core.extras import require
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.files import read_json
from uad_lightning.io.frames import Window
from uad_lightning.io.images import MAX_VOXELS
from uad_lightning.io.progress import log
from uad_lightning.registration.sampling import Image

Method = Literal["affine", "nonlinear"]
SAME_MINUTES = 5
"""Scans of one protocol start and end within this of its times."""


@dataclass(frozen=True)
class ReferenceRegion:
    """The mask that PET is divided by, in the target's space. `bits` packs it into a few kilobytes of text."""

    shape: tuple[int, ...]
    affine: tuple[float, ...]
    bits: str

    @classmethod
    def of(cls, mask: Image) -> Self:
        bits = base64.b64encode(zlib.compress(np.packbits(mask.data).tobytes())).decode()
        return cls(mask.grid.shape, tuple(mask.grid.affine.ravel().tolist()), bits)

    def mask(self) -> Image:
        count = math.prod(self.shape)
        if len(self.shape) != 3 or not 0 < count <= MAX_VOXELS:
            raise ValueError(f"a mask cannot have the shape {self.shape}")
        packed = zlib.decompressobj().decompress(base64.b64decode(self.bits), count // 8 + 1)
        data = np.unpackbits(np.frombuffer(packed, np.uint8))[:count].reshape(self.shape)
        return Image(data > 0, Grid(self.shape, np.reshape(self.affine, (4, 4))))


@dataclass(frozen=True)
class Recipe:
    """The defaults are for a cohort that was prepared elsewhere.

    A PET channel's mean in `suvr_region` becomes 1, or what `suvr_levels` says for its name.
    """

    registration: Method = "affine"
    bias_correction: bool = False
    suvr_region: ReferenceRegion | None = None
    time_window: Window | None = None
    suvr_levels: tuple[tuple[str, float], ...] = ()

    def __post_init__(self) -> None:
        if self.registration not in get_args(Method):
            hint = suggest(str(self.registration), get_args(Method))
            raise UserError(f"There is no registration called {self.registration!r}. {hint}")
        if (window := self.time_window) is not None and not (
            len(window) == 2 and 0 <= window[0] < window[1] < math.inf
        ):
            raise UserError(
                f"time_window is {list(window)}. Give a start and a later end, in minutes after the injection."
            )

    def require_packages(self) -> None:
        """Refuse to start work that would stop for lack of a package."""
        if self.registration == "nonlinear":
            require("ants")

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self)
        if region := stored["suvr_region"]:
            region.update(shape=list(region["shape"]), affine=list(region["affine"]))
        window, levels = stored.pop("time_window"), stored.pop("suvr_levels")
        return (
            stored
            | ({"time_window": list(window)} if window else {})
            | ({"suvr_levels": dict(levels)} if levels else {})
        )

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        try:
            if (region := stored["suvr_region"]) is not None:
                region = ReferenceRegion(tuple(region["shape"]), tuple(region["affine"]), region["bits"])
                region.mask()
            window = tuple(stored.get("time_window", ())) or None
            levels = tuple((name, float(level)) for name, level in stored.get("suvr_levels", {}).items())
            return cls(**{**stored, "suvr_region": region, "time_window": window, "suvr_levels": levels})
        except (AttributeError, KeyError, TypeError, ValueError, zlib.error) as error:
            raise UserError(
                f"The stored preprocessing recipe is damaged or from a newer version ({error}). "
                "Restore it from a copy, or upgrade uad_lightning."
            ) from error

    @classmethod
    def of(cls, records: Iterable[ScanRecord]) -> Self:
        """The recipe that `uad preprocess` made the records' files with, or the default. Of several, the commonest.

        Dynamic scans that needed no time window, and that share one protocol, give it theirs.
        """
        images = [next(iter(record.channels.values())) for record in records]
        markers = Counter(map(marker_of, images))
        recipes: Counter[Self] = Counter()
        for marker, count in markers.items():
            stored = None if marker is None else read_json(marker)
            recipes[cls.from_json(stored["recipe"]) if isinstance(stored, dict) and "recipe" in stored else cls()] += (
                count
            )
        if len(recipes) > 1:
            log.warning("The scans were preprocessed in %d ways. New scans will follow the commonest.", len(recipes))
        recipe = recipes.most_common(1)[0][0] if recipes else cls()
        return replace(recipe, time_window=recipe.time_window or _shared_window(images))


def _shared_window(images: Sequence[Path]) -> Window | None:
    """The minutes over which most of these prepared `images` were averaged."""
    if not (spans := list(filter(None, map(frame_minutes, images)))):
        return None
    start, end = usual = np.median(spans, axis=0).round(1).tolist()
    alike = np.count_nonzero(np.abs(np.subtract(spans, usual)).max(axis=1) <= SAME_MINUTES)
    return (start, end) if alike >= 0.8 * len(images) else None
