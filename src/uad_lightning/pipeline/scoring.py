"""The one path from a scan to its anomaly maps."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.files import digest
from uad_lightning.core.records import Scan
from uad_lightning.detectors import ScanView
from uad_lightning.detectors.base import UNSCORED
from uad_lightning.runs.config import RIVALS
from uad_lightning.runs.folder import Run
from uad_lightning.runs.store import DetectorStore, fingerprints, stored_names
from uad_lightning.runs.weights import Weights


class Scorer:
    """A model with the detectors that `folder` holds for it. A scan's maps depend on nothing else."""

    def __init__(self, run: Run, weights: Weights, folder: Path, trust: bool) -> None:
        self.run, self.weights = run, weights
        self.names = sorted(stored_names(folder), key=lambda name: (name != "default", name in RIVALS))
        if missing := [name for name in run.config.detectors if name not in self.names]:
            raise UserError(
                f"The detector {missing[0]} is missing from {folder}. Fit it with `uad fit {run.path} --detector "
                f"{missing[0]}`."
            )
        self._stores = {name: DetectorStore(folder / name, fingerprints(run, weights)) for name in self.names}
        self._detectors = {name: store.part(trust).build() for name, store in self._stores.items()}
        self._arrays = {name: store.verify() for name, store in self._stores.items()}
        self.digest = digest({name: store.manifest() for name, store in self._stores.items()})

    def score(self, scan: Scan) -> Iterator[tuple[str, np.ndarray]]:
        """Each detector's name and finite float32 map `[z, y, x]`. Voxels with no score get the map's lowest."""
        view = ScanView(scan, self.weights.model, self.run.config.seed)
        for name, detector in self._detectors.items():
            scores = detector.score(view, self._stores[name].shards(self._arrays[name]))
            scored = scores[scores != UNSCORED]
            if not scored.size:
                raise UserError(f"{scan.name}: its brain does not overlap the training controls'. Register it to them.")
            if not np.isfinite(scored).all():
                raise UserError(f"{scan.name}: the detector {name} gave NaN or infinite scores. Check its intensities.")
            lowest = scored.min()
            volume = np.full(scan.mask.shape, lowest, dtype=np.float32)
            volume.ravel()[view.voxels] = np.maximum(scores, lowest)
            yield name, volume
