"""PaDiM (Defard et al. 2021; Pinon 2024, III.1.3)."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from uad_lightning.compiled.jit import spans
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Share, Weight
from uad_lightning.detectors.base import UNSCORED, Arrays, Detector, ScanView
from uad_lightning.detectors.gaussian import Gaussian

COVARIANCE_BYTES_PER_SHARD = 2**28
FEATURE_BYTES_PER_BATCH = 2**26


@runtime_checkable
class FeatureMapper(Protocol):
    """A model whose features lie on a coarser lattice than a slice's pixels."""

    @property
    def device(self) -> torch.device: ...

    @property
    def latent_size(self) -> int: ...

    def feature_maps(self, slices: np.ndarray) -> Tensor:
        """`[n, h, w, latent_size]` for `[n, channels, y, x]`."""

    def to_pixels(self) -> list[np.ndarray]:
        """The matrices `[y, h]` and `[x, w]`, nowhere negative, that interpolate a map at the pixels."""


class PaDiM(Detector):
    """A Gaussian at each position of the feature maps. Their Mahalanobis distances are interpolated at the voxels.

    Only the positions that some control's brain needs are fitted. Controls are read a few at a time, so memory does not
    grow with their number.

    Args:
        ridge: The variance that is added in every direction.
        shrinkage: As for `Gaussian`.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.models import ResNetFeatures
        >>> scan, *controls = np.random.default_rng(0).uniform(0.1, 1, (5, 1, 1, 16, 16))
        >>> model = ResNetFeatures((1, 16, 16), pretrained=False, layers=(1,), features=4).eval()
        >>> PaDiM().map_of(scan, controls, model).shape
        (1, 16, 16)
    """

    needs = FeatureMapper
    min_controls = 2

    def __init__(self, ridge: Weight = 0.01, shrinkage: Share | None = 0.0) -> None:
        self.gaussian = Gaussian(shrinkage, ridge)

    def shards(self, model: FeatureMapper, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        positions = positions_under(model, controls.coverage > 0)
        parts = spans(len(positions), COVARIANCE_BYTES_PER_SHARD // (4 * model.latent_size**2))
        return [partial(self._fit, model, controls, positions[part]) for part in parts]

    def _fit(self, model: FeatureMapper, controls: Cohort, positions: np.ndarray) -> Arrays:
        parts = spans(len(controls), FEATURE_BYTES_PER_BATCH // (4 * model.latent_size * len(positions)))
        batches = (features_at(model, controls.images[part], positions) for part in parts)
        return {"positions": positions, **self.gaussian.fit_batches(batches)}

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        along_y, along_x = view.model.to_pixels()
        distances, unknown = np.zeros((2, len(view.scan.mask), along_y.shape[1], along_x.shape[1]), np.float32)
        unknown += 1
        for shard in shards:
            queries, places = features_at(view.model, view.scan.image[None], shard["positions"]), shard["positions"].T
            distances[*places], unknown[*places] = self.gaussian.score(shard, queries).numpy()[:, 0], 0
        # In torch: after a numpy product, BLAS's idle threads spin on the cores that the next scan's ResNet needs.
        rows, columns, maps = map(torch.from_numpy, (along_y, along_x, np.stack([distances, unknown])))
        scores, lacking = (values[view.scan.mask] for values in (rows @ maps @ columns.T).numpy())
        return np.where(lacking > 0, UNSCORED, scores)


def positions_under(model: FeatureMapper, mask: np.ndarray) -> np.ndarray:
    """`[positions, 3]`: those that the voxels of `mask` are interpolated from."""
    along_y, along_x = map(torch.from_numpy, model.to_pixels())
    return (along_y.T @ torch.tensor(mask, dtype=torch.float32) @ along_x).nonzero().int().numpy()


def features_at(model: FeatureMapper, images: np.ndarray, positions: np.ndarray) -> Tensor:
    """`[positions, scans, latent_size]` on the CPU, for `[scans, channels, z, y, x]` and `[positions, 3]`."""
    heights, slices = np.unique(positions[:, 0], return_inverse=True)
    index = [torch.from_numpy(axis.astype(np.int64)) for axis in (slices, *positions.T[1:])]
    found = torch.empty(len(images), len(positions), model.latent_size)
    for image, features in zip(images, found, strict=True):
        maps = model.feature_maps(image.swapaxes(0, 1)[heights]).cpu()
        rows = (index[0] * maps.shape[1] + index[1]) * maps.shape[2] + index[2]
        torch.index_select(maps.flatten(0, 2), 0, rows, out=features)
    return found.swapaxes(0, 1)
