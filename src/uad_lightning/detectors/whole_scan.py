"""The detector for models that judge a scan as a whole."""

from collections.abc import Iterable

import numpy as np

from uad_lightning.core.protocols import ScanScorer
from uad_lightning.detectors.base import Arrays, Detector, ScanView


class ScanScore(Detector):
    """The model's one score for the scan, such as a classifier's log-odds. It locates nothing, so there is no map."""

    needs = ScanScorer

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        """One number, of shape `[]`."""
        return view.model.score_scan(view.scan.image).cpu().numpy()
