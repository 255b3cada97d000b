"""The one-class SVM as an estimator."""

from typing import Literal

from torch import Tensor

from uad_lightning.core.settings import PositiveShare
from uad_lightning.detectors.base import Arrays, Estimator
from uad_lightning.solvers import OneClassSVMs, fit_ocsvm


class OneClassSVM(Estimator):
    """An RBF one-class SVM with γ = 1/(d·variance). Both scores are zero on its boundary.

    Args:
        nu: The largest share of the training points that may lie outside.
        output: `margin` is the thesis's ρ − Σαk, which saturates at ρ, so that far outliers tie.
            `log` is log ρ − log Σαk, which does not.
    """

    def __init__(self, nu: PositiveShare = 0.03, output: Literal["log", "margin"] = "log") -> None:
        self.nu, self.output = nu, output

    def fit(self, points: Tensor) -> Arrays:
        return fit_ocsvm(points, self.nu).to_arrays()

    def score(self, fitted: Arrays, queries: Tensor) -> Tensor:
        svms = OneClassSVMs.from_arrays(fitted)
        return svms.log_ratio(queries) if self.output == "log" else -svms.decision(queries)
