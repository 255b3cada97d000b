"""What a detector and an estimator must do. Neither keeps fitted state: that is plain arrays, which the run stores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from uad_lightning.core.geometry import Grid, Region
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.core.settings import Component

Arrays = Mapping[str, np.ndarray]
DIVERGED = "The model gave NaN or infinite latents. Check the scans' intensities, or train with a lower learning_rate."
UNSCORED = -np.inf
"""Marks a voxel about which a detector can say nothing."""


@dataclass(frozen=True, eq=False)
class ScanView:
    """A scan as the model sees it. Its latents and reconstruction are computed once, for all detectors."""

    scan: Scan
    model: Any
    seed: int

    @cached_property
    def region(self) -> Region:
        return Region.of(self.scan.mask)

    @cached_property
    def voxels(self) -> np.ndarray:
        """The flat indices of the brain's voxels, in the order of every per-voxel array."""
        return np.flatnonzero(self.scan.mask)

    @cached_property
    def latents(self) -> Tensor:
        """`[voxels, latent_size]`, on the CPU."""
        return self.model.encode(self.scan.image, self.region).cpu()

    @cached_property
    def reconstruction(self) -> np.ndarray:
        """`[channels, z, y, x]`. Like the scan, it is zero outside the brain."""
        rebuilt = np.zeros_like(self.scan.image)
        rebuilt[:, self.scan.mask] = self.model.reconstruct(self.scan.image, self.region).cpu().numpy().T
        return rebuilt

    def rows(self, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For flat indices: their rows in the per-voxel arrays, and whether each is in this brain at all."""
        rows = self._row_of_voxel[voxels]
        return np.maximum(rows, 0), rows >= 0

    @cached_property
    def _row_of_voxel(self) -> np.ndarray:
        rows = np.full(self.scan.mask.size, -1, dtype=np.int32)
        rows[self.voxels] = np.arange(len(self.voxels), dtype=np.int32)
        return rows


class Detector(Component, ABC):
    """Turns a scan into one score per brain voxel. Higher is more anomalous."""

    needs: ClassVar[type] = object
    """The protocol that the model must offer."""
    fits_on: ClassVar[str] = "train"
    """The split whose controls `shards` is given."""
    or_train: ClassVar[bool] = False
    """Whether the training controls serve where that split has too few."""
    min_controls: int = 1
    remedy: str = ""
    """What a user with too few controls can do, besides finding more."""
    has_model_scale: bool = False
    """Whether scores are on the scale of the model's own."""
    calibrated: bool = False
    """Whether scores are probabilities of being anomalous. Only those may be averaged with other maps."""

    def shards(self, model: Any, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        """The fit, as independent jobs. The list is the same on every rank, and cheap to make."""
        return []

    @abstractmethod
    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        """Scores `[voxels]`, finite or `UNSCORED`, from the results of those jobs."""

    @property
    def val_is_held_out(self) -> bool:
        """Whether `score_val` gives a `val` control the scores that it would get as a new scan."""
        return self.fits_on != "val"

    def score_val(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        """`score` for one of the `val` controls. A detector that is fitted on them takes this one's part out."""
        return self.score(view, shards)

    def expected(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray | None:
        """The healthy image `[channels, z, y, x]` that the scan is compared with, if there is one."""
        return None

    def map_of(self, image: ArrayLike, controls: ArrayLike, model: Any = None) -> np.ndarray:
        """Try it on plain arrays, with no run: fit it on `controls`, and give the map `[z, y, x]` of `image`.

        Each is `[channels, z, y, x]`, with voxels of 1 mm, and zero outside the brain.
        """
        image, controls = np.asarray(image, np.float32), np.asarray(controls, np.float32)
        mask, grid = np.asarray(image.any(axis=0)), Grid(image.shape[1:], np.eye(4))
        cohort = Cohort(controls, controls.any(axis=1).sum(axis=0), grid, ("image",) * len(image))
        shards = [fit() for fit in self.shards(model, cohort, seed=0)]
        scores = self.score(ScanView(Scan("image", image, mask, grid, grid), model, seed=0), shards)
        if scores.ndim == 0:
            return scores
        volume = np.full(mask.shape, UNSCORED, np.float32)
        volume[mask] = scores
        return volume


class Estimator(Component, ABC):
    """Learns what is normal in many independent problems at once."""

    min_samples: int = 2
    max_samples: int = 10_000
    remedy: str = ""
    """What a user with too few samples can do, besides finding more."""
    calibrated: bool = False
    """As for a `Detector`."""
    per_voxel: bool = True
    """Whether it is quick enough, and needs few enough samples, to be fitted at every voxel."""

    @abstractmethod
    def fit(self, points: Tensor) -> Arrays:
        """Fit on `[problems, samples, d]`. Tensors here are on the CPU."""

    def fit_stream(self, chunks: Iterable[Tensor]) -> Arrays:
        """Fit one problem on chunks `[samples, d]`. An estimator that learns online need not hold them all."""
        return self.fit(torch.cat(list(chunks))[None])

    @abstractmethod
    def score(self, fitted: Arrays, queries: Tensor) -> Tensor:
        """Anomaly scores `[problems, m]` for `[problems, m, d]`."""
