"""The three sets of latents that an estimator can learn from (Pinon 2024, II.3.2, III.1 and IV.1)."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from uad_lightning.core.geometry import Region
from uad_lightning.core.protocols import SpatialEncoder
from uad_lightning.core.records import Cohort
from uad_lightning.detectors.base import UNSCORED, Arrays, Detector, Estimator, ScanView

LATENT_BYTES_PER_SHARD = 2**27
Samples = Annotated[int, Field(ge=2, le=10_000)]


class PerVoxel(Detector):
    """One estimator for each voxel, fitted on that voxel's latents in all the training controls (*loc*).

    It covers every voxel that is in some control's brain mask, and is fitted slab by slab in bounded memory.
    """

    needs = SpatialEncoder
    min_controls = 2

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator

    def shards(self, model: SpatialEncoder, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        voxels = LATENT_BYTES_PER_SHARD // (len(controls) * model.latent_size * 4)
        return [partial(self._fit, model, controls, slab) for slab in Region.of(controls.coverage > 0).slabs(voxels)]

    def _fit(self, model: SpatialEncoder, controls: Cohort, slab: Region) -> Arrays:
        voxels = slab.flat_indices(controls.grid.shape).astype(np.int32)
        # Copies here go through numpy: after a torch operation, its idle threads spin on the cores that kernels need.
        points = np.empty((len(voxels), len(controls), model.latent_size), np.float32)
        for index, image in enumerate(controls.images):
            points[:, index] = model.encode(image, slab).cpu().numpy()
        return {"voxels": voxels, **self.estimator.fit(torch.from_numpy(points))}

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        scores = np.full(len(view.voxels), UNSCORED, dtype=np.float32)
        for shard in shards:
            rows, inside = view.rows(shard["voxels"])
            queries = torch.from_numpy(view.latents.numpy().take(rows, axis=0))
            scores[rows[inside]] = self.estimator.score(shard, queries[:, None]).numpy()[inside, 0]
        return scores


class PerScan(Detector):
    """One estimator for each scan, fitted on a sample of that scan's own latents (*ps*).

    Args:
        samples: How many of the scan's voxels to fit on. The draw depends only on the brain mask and the run's seed.
    """

    needs = SpatialEncoder

    def __init__(self, estimator: Estimator, samples: Samples = 500) -> None:
        self.estimator, self.samples = estimator, samples

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        count = len(view.voxels)
        drawn = np.random.default_rng(view.seed).choice(count, min(self.samples, count), replace=False)
        fitted = self.estimator.fit(view.latents[torch.from_numpy(drawn)][None])
        return self.estimator.score(fitted, view.latents[None])[0].numpy()


class Pooled(Detector):
    """One estimator for all places, fitted on latents drawn from all the training controls.

    Args:
        samples: How many latents to fit on.
    """

    needs = SpatialEncoder

    def __init__(self, estimator: Estimator, samples: Samples = 1000) -> None:
        self.estimator, self.samples = estimator, samples

    def shards(self, model: SpatialEncoder, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        return [partial(self._fit, model, controls, seed)]

    def _fit(self, model: SpatialEncoder, controls: Cohort, seed: int) -> Arrays:
        rng = np.random.default_rng(seed)
        brain = controls.common_voxels
        drawn = rng.choice(brain, min(self.samples, len(brain)), replace=False)
        latents = []
        for image, voxels in zip(controls.images, np.array_split(drawn, len(controls)), strict=True):
            if len(voxels):
                mask = np.zeros(controls.grid.shape, dtype=bool)
                mask.flat[voxels] = True
                latents.append(model.encode(image, Region.of(mask)).cpu())
        return self.estimator.fit(torch.cat(latents)[None])

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,) = shards
        return self.estimator.score(fitted, view.latents[None])[0].numpy()
