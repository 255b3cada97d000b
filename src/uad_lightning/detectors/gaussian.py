"""A Gaussian with a shrunk covariance, as an estimator."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from uad_lightning.compiled.jit import spans
from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import Share, Weight
from uad_lightning.detectors.base import DIVERGED, Arrays, Estimator
from uad_lightning.detectors.standardising import SMALLEST_DEVIATION
from uad_lightning.solvers.mahalanobis import distances, pack

VALUES_PER_BLOCK = 2**19
"""Problems are fitted in blocks that stay in the processor's cache."""
SMALLEST_VARIANCE = 2e-6
"""As a share of the summed variances. Below it, a direction's variance is float32's rounding error."""


class Gaussian(Estimator):
    """The Mahalanobis distance from the mean, under the covariance (1 − s)·S + (s·tr(S)/d + ridge)·I.

    S is the sample covariance. A problem takes about d² + 5d bytes on disk.

    Args:
        shrinkage: s. By default each problem gets its own, by the oracle approximating shrinkage of Chen et al. (2010).
        ridge: A variance that is added in every direction, in the latents' own units.

    Example:
        >>> import torch
        >>> estimator = Gaussian()
        >>> fitted = estimator.fit(torch.randn(1, 60, 2))
        >>> ((near, far),) = estimator.score(fitted, torch.tensor([[[0.0, 0.0], [6.0, 6.0]]]))
        >>> near < far
        tensor(True)
    """

    def __init__(self, shrinkage: Share | None = None, ridge: Weight = 0.0) -> None:
        self.shrinkage, self.ridge = shrinkage, ridge

    def fit(self, points: Tensor) -> Arrays:
        problems, samples, size = points.shape
        blocks = spans(problems, VALUES_PER_BLOCK // (max(samples, size) * size))
        return _join([self.fit_batches([points[block]]) for block in blocks])

    def fit_batches(self, batches: Iterable[Tensor]) -> Arrays:
        """`fit` on the samples of all `batches` `[problems, any, d]`, of which only one is held at a time."""
        count = 0
        for batch in batches:
            if not count:
                # Moments about a point near the mean lose no digits when the mean's own share is taken out.
                origin = batch.mean(dim=1, keepdim=True, dtype=torch.float32)
                total, scatter = torch.zeros_like(origin), origin.new_zeros(len(batch), *batch.shape[2:] * 2)
            for block in spans(len(batch), VALUES_PER_BLOCK // batch.shape[1:].numel()):
                centred = batch[block].float() - origin[block]
                total[block] += centred.sum(dim=1, keepdim=True)
                scatter[block].baddbmm_(centred.mT, centred)
            count += batch.shape[1]
        scatter.baddbmm_(total.mT, total, alpha=-1 / count)
        mean = (origin + total / count)[:, 0]
        blocks = spans(len(mean), VALUES_PER_BLOCK // scatter.shape[1:].numel())
        return _join([self._finish(mean[block], scatter[block], count) for block in blocks])

    def score(self, fitted: Arrays, queries: Tensor) -> Tensor:
        return torch.from_numpy(distances(fitted["mean"], fitted["whitening"], fitted["step"], queries.numpy()))

    def _finish(self, mean: Tensor, scatter: Tensor, count: int) -> Arrays:
        size, degrees = mean.shape[1], max(count - 1, 1)
        trace = scatter.diagonal(dim1=1, dim2=2).sum(dim=1).clamp(min=0)
        if not trace.isfinite().all():
            raise UserError(DIVERGED)
        share = _oas(scatter, trace, count) if self.shrinkage is None else torch.full_like(trace, self.shrinkage)
        trace = trace / degrees
        floor = (SMALLEST_VARIANCE * trace).maximum((SMALLEST_DEVIATION * mean.abs().amax(dim=1)).square())
        added = (share * trace / size + self.ridge).maximum(floor)
        added[added < torch.finfo().tiny] = 1
        covariance = scatter.mul_(((1 - share) / degrees)[:, None, None])
        covariance.diagonal(dim1=1, dim2=2).add_(added[:, None])
        whitening, step = pack(covariance)
        return {"mean": mean.numpy(), "whitening": whitening, "step": step}


def _oas(scatter: Tensor, trace: Tensor, count: int) -> Tensor:
    """(tr(S²) + tr²(S)) / ((n + 1)(tr(S²) − tr²(S)/d)), at most 1. As in scikit-learn, terms in 2/d are left out."""
    squares = (scatter / trace[:, None, None]).square_().sum(dim=(1, 2))
    return ((squares + 1) / ((count + 1) * (squares - 1 / scatter.shape[1]).clamp(min=0))).nan_to_num(1).clamp(max=1)


def _join(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
