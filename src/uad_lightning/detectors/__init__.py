"""Scorers fitted after training. Each is also found here, by the short path that configs use."""

from uad_lightning.core.catalogue import finder
from uad_lightning.detectors.base import Arrays, Detector, Estimator, ScanView

__all__ = ["Arrays", "Detector", "Estimator", "ScanView"]
__getattr__ = finder(__name__)
