"""The three sets of latents that an estimator can learn from (Pinon 2024, II.3.2, III.1 and IV.1)."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.protocols import SpatialEncoder
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Count
from uad_lightning.detectors.base import DIVERGED, UNSCORED, Arrays, Detector, Estimator, ScanView

LATENT_BYTES_PER_SHARD = 2**27
LATENT_BYTES_PER_CHUNK = 2**28


class _Scope(Detector):
    needs = SpatialEncoder

    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self.calibrated = estimator, estimator.calibrated

    def _checked(self, samples: int) -> int:
        least, most = self.estimator.min_samples, self.estimator.max_samples
        if not least <= samples <= most:
            raise UserError(
                f"samples is {samples}, but this {type(self.estimator).__name__} takes from {least:,} to {most:,}."
                + (f" {self.estimator.remedy}." if samples < least and self.estimator.remedy else "")
            )
        return samples

    def _check_voxels(self, count: int, whose: str) -> None:
        if count < self.estimator.min_samples:
            raise UserError(
                f"{whose} {count} voxels, and this {type(self.estimator).__name__} needs at least "
                f"{self.estimator.min_samples}. Check the brain mask, or choose another detector."
            )


class PerVoxel(_Scope):
    """One estimator for each voxel, fitted on that voxel's latents in all the training controls (*loc*).

    It covers every voxel that is in some control's brain mask, and is fitted slab by slab in bounded memory.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.detectors import OneClassSVM
        >>> from uad_lightning.models import PatchAutoEncoder
        >>> scan, *controls = np.random.default_rng(0).uniform(0.1, 1, (9, 1, 2, 16, 16))
        >>> scores = PerVoxel(OneClassSVM()).map_of(scan, controls, PatchAutoEncoder((1, 15, 15)).eval())
        >>> scores.shape
        (2, 16, 16)
    """

    def __init__(self, estimator: Estimator) -> None:
        super().__init__(estimator)
        if not estimator.per_voxel:
            raise UserError(
                f"this {type(estimator).__name__} needs far more latents than one voxel has. "
                "Use it in uad_lightning.detectors.Pooled."
            )
        self.min_controls, self.remedy = estimator.min_samples, estimator.remedy

    def shards(self, model: SpatialEncoder, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        voxel_bytes = len(controls) * model.latent_size * 4
        slabs = Region.of(controls.coverage > 0).slabs(LATENT_BYTES_PER_SHARD // voxel_bytes)
        bands = (band for slab in slabs for band in _bands(slab, LATENT_BYTES_PER_CHUNK // voxel_bytes))
        return [partial(self._fit, model, controls, band) for band in bands]

    def _fit(self, model: SpatialEncoder, controls: Cohort, slab: Region) -> Arrays:
        voxels = slab.flat_indices(controls.grid.shape).astype(np.int32)
        # Copies here go through numpy: after a torch operation, its idle threads spin on the cores that kernels need.
        points = np.empty((len(voxels), len(controls), model.latent_size), np.float32)
        for index, image in enumerate(controls.images):
            points[:, index] = model.encode(image, slab).cpu().numpy()
        return {"voxels": voxels, **self.estimator.fit(_finite(points))}

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        scores = np.full(len(view.voxels), UNSCORED, dtype=np.float32)
        for shard in shards:
            rows, inside = view.rows(shard["voxels"])
            queries = torch.from_numpy(view.latents.numpy().take(rows, axis=0))
            scores[rows[inside]] = self.estimator.score(shard, queries[:, None]).numpy()[inside, 0]
        return scores


def _bands(slab: Region, voxels: int) -> list[Region]:
    """Runs of a slab's rows with at most `voxels` each: with hundreds of controls, even one slice is too much."""

    def turned(region: Region) -> Region:
        z, y, x = region.corner
        return Region((y, z, x), region.mask.swapaxes(0, 1))

    return list(map(turned, turned(slab).slabs(voxels)))


class PerScan(_Scope):
    """One estimator for each scan, fitted on a sample of that scan's own latents (*ps*).

    Args:
        samples: How many of the scan's voxels to fit on. The draw depends only on the brain mask and the run's seed.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.detectors import OneClassSVM
        >>> from uad_lightning.models import PatchAutoEncoder
        >>> scan, *controls = np.random.default_rng(0).uniform(0.1, 1, (9, 1, 2, 16, 16))
        >>> scores = PerScan(OneClassSVM(), samples=100).map_of(scan, controls, PatchAutoEncoder((1, 15, 15)).eval())
        >>> scores.shape
        (2, 16, 16)
    """

    def __init__(self, estimator: Estimator, samples: Count = 500) -> None:
        super().__init__(estimator)
        self.samples = self._checked(samples)

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        return self._score_on_draw(view, np.random.default_rng(view.seed))

    def _score_on_draw(self, view: ScanView, rng: np.random.Generator) -> np.ndarray:
        count = len(view.voxels)
        self._check_voxels(count, f"{view.scan.name}: its brain has")
        drawn = rng.choice(count, min(self.samples, count), replace=False)
        fitted = self.estimator.fit(view.latents[torch.from_numpy(drawn)][None])
        return self.estimator.score(fitted, view.latents[None])[0].numpy()


class Ensemble(PerScan):
    """The mean of several calibrated per-scan maps, each fitted on a draw of its own (IV.2.2.i).

    Args:
        samples: How many of the scan's voxels each draw has.
        members: How many maps to average.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.detectors import Binned, OneClassSVM
        >>> from uad_lightning.models import PatchAutoEncoder
        >>> scan = np.random.default_rng(0).uniform(0.1, 1, (1, 2, 16, 16))
        >>> detector = Ensemble(Binned(OneClassSVM()), samples=100, members=2)
        >>> scores = detector.map_of(scan, [scan], PatchAutoEncoder((1, 15, 15)).eval())
        >>> bool(0 <= scores.min() < scores.max() <= 1)
        True
    """

    def __init__(self, estimator: Estimator, samples: Count = 500, members: Count = 5) -> None:
        super().__init__(estimator, samples)
        if not estimator.calibrated:
            raise UserError(
                f"the scores of this {type(estimator).__name__} are not probabilities, so its maps cannot be averaged. "
                "Calibrate them, as the detectors ps-ensemble and csvdd-ensemble do."
            )
        self.members = members

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        rng, total = np.random.default_rng(view.seed), np.zeros(len(view.voxels))
        for _ in range(self.members):
            total += self._score_on_draw(view, rng)
        return (total / self.members).astype(np.float32)


class Pooled(_Scope):
    """One estimator for all places, fitted on latents drawn from all the training controls.

    A draw that is too large for memory reaches the estimator in chunks, each with its share of every control.

    Args:
        samples: How many latents to fit on, at most.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.detectors import Gaussian
        >>> from uad_lightning.models import PatchAutoEncoder
        >>> scan, *controls = np.random.default_rng(0).uniform(0.1, 1, (9, 1, 2, 16, 16))
        >>> scores = Pooled(Gaussian(), samples=100).map_of(scan, controls, PatchAutoEncoder((1, 15, 15)).eval())
        >>> scores.shape
        (2, 16, 16)
    """

    def __init__(self, estimator: Estimator, samples: Count = 1000) -> None:
        super().__init__(estimator)
        self.samples = self._checked(samples)

    def shards(self, model: SpatialEncoder, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        return [lambda: self.estimator.fit_stream(self._chunks(model, controls, seed))]

    def _chunks(self, model: SpatialEncoder, controls: Cohort, seed: int) -> Iterator[Tensor]:
        """The controls take turns along one random order of the voxels, so that no place repeats before it must."""
        brain = controls.common_voxels
        total = min(self.samples, len(brain) * len(controls))
        self._check_voxels(total, "The training controls' brains have")
        order = np.random.default_rng(seed).choice(brain, min(total, len(brain)), replace=False)
        counts = total // len(controls) + (np.arange(len(controls)) < total % len(controls))
        chunks = min(math.ceil(total * model.latent_size * 4 / LATENT_BYTES_PER_CHUNK), counts[0])
        for chunk in range(chunks):
            starts, stops = (counts.cumsum() - counts + counts * part // chunks for part in (chunk, chunk + 1))
            points, filled = np.empty(((stops - starts).sum(), model.latent_size), np.float32), 0
            for image, start, stop in zip(controls.images, starts, stops, strict=True):
                if stop > start:
                    mask = np.zeros(controls.grid.shape, dtype=bool)
                    mask.flat[order[np.arange(start, stop) % len(order)]] = True
                    points[filled : filled + stop - start] = model.encode(image, Region.of(mask)).cpu().numpy()
                    filled += stop - start
            yield _finite(points)

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,) = shards
        return self.estimator.score(fitted, view.latents[None])[0].numpy()


def _finite(points: np.ndarray) -> Tensor:
    """Weights can diverge while the loss stays finite, if batch norm hides it."""
    if not np.isfinite([points.min(initial=0), points.max(initial=0)]).all():
        raise UserError(DIVERGED)
    return torch.from_numpy(points)
