"""`data.levelling`: which channels are levelled, and levelling scans on their own grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from io import BytesIO
from pathlib import Path
from typing import Self
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from uad_lightning.cohort.intensity import Intensities, per_channel
from uad_lightning.core.channels import channel_contrast, has_bias_field
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.io.checksums import RESTORE
from uad_lightning.io.files import atomic, digest
from uad_lightning.transforms.levelling import BIAS_DEGREE, Correction, Levels


def levelled_channels(channels: Sequence[str], intensity: Intensities | None, grid: Grid) -> list[int]:
    """Those that are named as weighted MRI and scaled by their median.

    In PET, quantitative maps and pictures, slow changes are signal. Another scaling is one that the user wants kept.
    """
    if grid.is_picture:
        return []
    methods = per_channel(intensity, grid, len(channels))
    return [index for index, name in enumerate(channels) if has_bias_field(name) and methods[index] == "median"]


@dataclass(frozen=True, eq=False)
class Leveller:
    """Levels some `channels` of scans `[channels, z, y, x]`. With none, it leaves scans as they are."""

    channels: Sequence[int] = ()
    levels: Levels | None = None

    @classmethod
    def fit(cls, channels: Sequence[int], controls: Cohort) -> Self:
        images = (torch.from_numpy(image[list(channels)]) for image in controls.images)
        contrasts = [channel_contrast(controls.channels[index]) for index in channels]
        coverage = torch.from_numpy(controls.coverage)
        return cls(channels, Levels.fit(images, coverage, contrasts, [BIAS_DEGREE] * len(channels)))

    @classmethod
    def load(cls, channels: Sequence[int], path: Path) -> Self:
        try:
            with np.load(path) as stored:
                return cls(channels, Levels(**{one.name: torch.from_numpy(stored[one.name]) for one in fields(Levels)}))
        except (OSError, KeyError, ValueError, EOFError, BadZipFile) as error:
            raise UserError(
                f"{path} is missing or damaged, but the run's scans are levelled by it. {RESTORE}"
            ) from error

    def save(self, path: Path) -> None:
        np.savez_compressed(content := BytesIO(), **self._arrays())  # type: ignore[arg-type]
        with atomic(path) as draft:
            draft.write_bytes(content.getvalue())

    @property
    def digest(self) -> str:
        return digest([list(self.channels), {name: array.tolist() for name, array in self._arrays().items()}])

    def level(self, image: np.ndarray) -> np.ndarray:
        return self._corrected(image, image, Correction.apply)

    def level_scan(self, scan: Scan) -> Scan:
        return replace(scan, image=self.level(scan.image))

    def undo(self, levelled: np.ndarray, like: np.ndarray) -> np.ndarray:
        """An image of `levelled` intensities, with the bias field and contrast of the scan `like`."""
        return self._corrected(levelled, like, Correction.undo)

    def _corrected(
        self, image: np.ndarray, scan: np.ndarray, change: Callable[[Correction, Tensor], Tensor]
    ) -> np.ndarray:
        if self.levels is None:
            return image
        result = np.array(image, np.float32)
        corrections = self.levels.corrections(torch.from_numpy(scan[list(self.channels)]).float())
        for channel, correction in zip(self.channels, corrections, strict=True):
            result[channel] = change(correction, torch.from_numpy(result[channel])).nan_to_num().numpy()
        return result

    def _arrays(self) -> dict[str, np.ndarray]:
        return {one.name: getattr(self.levels, one.name).numpy() for one in fields(Levels)}
