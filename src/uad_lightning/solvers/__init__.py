"""The batched one-class SVM solver, and the loss that differentiates through it."""

from uad_lightning.solvers.hinge import HingeResult, ocsvm_hinge
from uad_lightning.solvers.ocsvm import OneClassSVMs, fit_ocsvm

__all__ = ["HingeResult", "OneClassSVMs", "fit_ocsvm", "ocsvm_hinge"]
