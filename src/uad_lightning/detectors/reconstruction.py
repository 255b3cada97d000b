"""The reconstruction error as a detector."""

from collections.abc import Iterable

import numpy as np

from uad_lightning.core.protocols import Reconstructor
from uad_lightning.detectors.base import Arrays, Detector, ScanView


class ReconstructionError(Detector):
    """The squared difference between a voxel and its reconstruction, summed over channels. Nothing is fitted."""

    needs = Reconstructor

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        rebuilt = view.model.reconstruct(view.scan.image, view.region).cpu().numpy()
        return np.square(rebuilt - view.scan.image[:, view.scan.mask].T).sum(axis=1)
