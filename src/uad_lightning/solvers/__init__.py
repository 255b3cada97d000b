"""Batched one-class SVMs and concentric SVDDs, the loss that differentiates through an SVM, and online EM."""

from uad_lightning.solvers.hinge import HingeResult, ocsvm_hinge
from uad_lightning.solvers.mixture import StudentMixture, fit_mixture
from uad_lightning.solvers.ocsvm import OneClassSVMs, fit_ocsvm
from uad_lightning.solvers.svdd import ConcentricBalls, even_levels, fit_csvdd

__all__ = [
    "ConcentricBalls",
    "HingeResult",
    "OneClassSVMs",
    "StudentMixture",
    "even_levels",
    "fit_csvdd",
    "fit_mixture",
    "fit_ocsvm",
    "ocsvm_hinge",
]
