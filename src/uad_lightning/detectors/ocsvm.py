"""The one-class SVM as an estimator."""

from typing import Literal

import torch
from torch import Tensor

from uad_lightning.core.settings import PositiveShare
from uad_lightning.detectors.base import Arrays, Estimator
from uad_lightning.solvers import OneClassSVMs, fit_ocsvm

SMALLEST_DEVIATION = 1e-4
"""As a share of the latents' size. Below it, standardising would only magnify rounding errors."""


class OneClassSVM(Estimator):
    """An RBF one-class SVM with γ = 1/(d·variance). Both outputs are zero on its boundary.

    Args:
        nu: The largest share of the training points that may lie outside.
        output: `margin` is the thesis's ρ − Σαk, which saturates at ρ, so that far outliers tie.
            `log` is log ρ − log Σαk, which does not.
        standardize: Standardise each dimension within each problem, as JeanZAD's loss does. Without it, γ depends
            mostly on how the dimensions' means differ, and scores compare poorly between voxels.
    """

    def __init__(
        self, nu: PositiveShare = 0.03, output: Literal["log", "margin"] = "log", standardize: bool = True
    ) -> None:
        self.nu, self.output, self.standardize = nu, output, standardize

    def fit(self, points: Tensor) -> Arrays:
        if not self.standardize:
            return fit_ocsvm(points, self.nu).to_arrays()
        mean = points.mean(dim=1, keepdim=True)
        centred = points - mean
        deviation = centred.square().mean(dim=1, keepdim=True).sqrt()
        deviation = deviation.maximum(SMALLEST_DEVIATION * mean.abs().amax(dim=2, keepdim=True))
        deviation[deviation == 0] = 1
        fitted = fit_ocsvm(centred.div_(deviation), self.nu)
        return {**fitted.to_arrays(), "mean": mean.numpy(), "deviation": deviation.numpy()}

    def score(self, fitted: Arrays, queries: Tensor) -> Tensor:
        if self.standardize:
            centred = queries.numpy() - fitted["mean"]
            centred /= fitted["deviation"]
            queries = torch.from_numpy(centred)
        svms = OneClassSVMs.from_arrays(fitted)
        return svms.log_ratio(queries) if self.output == "log" else -svms.decision(queries)
