"""PatchCore (Roth et al. 2022)."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Count, PositiveShare, Weight
from uad_lightning.detectors.base import Arrays, Detector, ScanView
from uad_lightning.detectors.padim import FeatureMapper, features_at, positions_under
from uad_lightning.detectors.standardised import moments, z_scores
from uad_lightning.solvers.coreset import greedy_coreset, nearest_distances


class PatchCore(Detector):
    """The distance from each position's features to the nearest in a coreset of the controls' features.

    The coreset is chosen greedily: each member is the candidate that lies farthest from those before it. Distances
    are interpolated at the voxels. See https://arxiv.org/abs/2106.08265.

    Args:
        coreset_share: The share of the candidates that is kept.
        candidates: The most positions to choose from, drawn evenly from the controls. It bounds memory and time.
        place_weight: A position's coordinates join its features, with this weight for each millimetre. Registered
            brains are then compared with controls near the same place. The paper has none.
        held_out: This share of the controls, and at least two, stays out of the coreset. Scores are then z-scores
            against theirs at the same place. With 0 they are plain distances, as in the paper.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.models import ResNetFeatures
        >>> scan, *controls = np.random.default_rng(0).uniform(0.1, 1, (5, 1, 1, 16, 16))
        >>> model = ResNetFeatures((1, 16, 16), pretrained=False, layers=(1,), features=None, pooled=True).eval()
        >>> PatchCore().map_of(scan, controls, model).shape
        (1, 16, 16)
    """

    needs = FeatureMapper

    def __init__(
        self,
        coreset_share: PositiveShare = 0.1,
        candidates: Count = 200_000,
        place_weight: Weight = 0.0,
        held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.0,
    ) -> None:
        self.coreset_share, self.candidates = coreset_share, candidates
        self.place_weight, self.held_out = place_weight, held_out
        if held_out:
            self.min_controls, self.remedy = 3, "Set its held_out to 0"

    def shards(self, model: FeatureMapper, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        return [partial(self._fit, model, controls, seed)]

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,), scan = shards, view.scan
        scores = self._distances(view.model, fitted["vectors"], scan.image, scan.mask, scan.grid)[scan.mask]
        return z_scores(scores, scan.mask, scan.grid, fitted) if self.held_out else scores

    def _fit(self, model: FeatureMapper, controls: Cohort, seed: int) -> Arrays:
        brain, grid, rng = controls.coverage > 0, controls.grid, np.random.default_rng(seed)
        apart = max(round(self.held_out * len(controls)), 2) if self.held_out else 0
        held_out, sources = np.split(rng.permutation(len(controls)), [apart])
        positions = positions_under(model, brain)
        each = min(max(self.candidates // len(sources), 1), len(positions))
        drawn = (positions[np.sort(rng.choice(len(positions), each, replace=False))] for _ in sources)
        points = torch.cat([self._points(model, controls.images[i], next(drawn), grid) for i in sorted(sources)])
        chosen = greedy_coreset(points.to(model.device), max(int(self.coreset_share * len(points)), 1), seed)
        vectors = points[chosen.cpu()].numpy()
        maps = (self._distances(model, vectors, controls.images[index], brain, grid) for index in held_out)
        return {"vectors": vectors, **(moments(maps, brain) if apart else {})}

    def _distances(
        self, model: FeatureMapper, vectors: np.ndarray, image: np.ndarray, mask: np.ndarray, grid: Grid
    ) -> np.ndarray:
        """`[z, y, x]`, which holds within `mask`."""
        positions, (rows, columns) = positions_under(model, mask), map(torch.from_numpy, model.to_pixels())
        queries = self._points(model, image, positions, grid).to(model.device)
        found = nearest_distances(queries, torch.tensor(vectors, device=model.device))
        distances = torch.zeros(len(mask), rows.shape[1], columns.shape[1])
        distances[*torch.from_numpy(positions).T] = found.cpu()
        return (rows @ distances @ columns.T).numpy()

    def _points(self, model: FeatureMapper, image: np.ndarray, positions: np.ndarray, grid: Grid) -> Tensor:
        features = features_at(model, image[None], positions)[:, 0]
        if not self.place_weight:
            return features
        strides = [1, *(len(matrix) / matrix.shape[1] for matrix in model.to_pixels())]
        places = (positions * strides - np.array(grid.shape) / 2) * grid.voxel_size
        return torch.cat([features, self.place_weight * torch.from_numpy(places).float()], dim=1)
