"""Scorers fitted after training: an estimator in a scope. Stored configs name them by these short paths."""

from uad_lightning.detectors.base import Arrays, Detector, Estimator, ScanView
from uad_lightning.detectors.blind import Blind
from uad_lightning.detectors.ocsvm import OneClassSVM
from uad_lightning.detectors.reconstruction import MeanImage, ReconstructionError, ResidualZScore
from uad_lightning.detectors.scopes import PerScan, PerVoxel, Pooled

__all__ = [
    "Arrays",
    "Blind",
    "Detector",
    "Estimator",
    "MeanImage",
    "OneClassSVM",
    "PerScan",
    "PerVoxel",
    "Pooled",
    "ReconstructionError",
    "ResidualZScore",
    "ScanView",
]
