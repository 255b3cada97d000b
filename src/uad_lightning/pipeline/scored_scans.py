"""A scan of an evaluation, read again with its truth and its maps. What has changed since is refused."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.findings import ScanResult
from uad_lightning.core.records import Labels, Scan
from uad_lightning.data.images import read_volume
from uad_lightning.data.scans import scan_digest
from uad_lightning.metrics.curves import CurveTruth
from uad_lightning.pipeline.evaluations import Evaluation, number
from uad_lightning.pipeline.pairing import ROUNDING
from uad_lightning.pipeline.pictures import at_file_size


@dataclass(frozen=True, eq=False)
class ScoredScan:
    """It serves every evaluation that saw the scan alike. A picture has the size of its file, as its maps do."""

    scan: Scan
    labels: Labels | None
    truth: CurveTruth | None

    @classmethod
    def read(cls, one: Evaluation, name: str) -> Self:
        if (record := one.records.get(name)) is None:
            raise UserError(f"{one.folder} has no scans.tsv that lists {name}. Evaluate the run again to write one.")
        if name in one.digests and scan_digest(record) != one.digests[name]:
            raise UserError(f"The scan of {name} has changed since {one.folder} was made. Restore it.")
        scan = one.reader.scan(replace(record, brain_mask=record.brain_mask or one.shared_mask))
        labels = one.reader.labels(record, scan)
        if scan.grid.is_picture:
            scan = at_file_size(ScanResult(record, scan, {})).scan
        return cls(scan, labels, CurveTruth(labels.lesion, scan.mask, labels.ignore) if labels else None)

    def map(self, one: Evaluation, detector: str) -> np.ndarray:
        path = one.map(detector, self.scan.name)
        volume = read_volume(path)
        if not volume.grid.matches(replace(self.scan.grid, colours=0)) or not np.isfinite(volume.data).all():
            raise UserError(f"{path} is not the map that was written for {self.scan.name}. Evaluate the run again.")
        return volume.data

    def curves(self, one: Evaluation, detector: str, scores: np.ndarray) -> np.ndarray:
        """The heights `[3, points]` of that detector's `map`, if they have the area that the tables show."""
        name = self.scan.name
        if self.truth and 0 < self.truth.prevalence < 1:
            heights, metrics = self.truth.curves(scores)
            if abs(metrics["auroc"] - number(one.detectors[detector][name], "auroc")) < ROUNDING:
                return heights
        raise UserError(
            f"The map and masks of {name} no longer give the AU ROC in {one.folder}. Evaluate the run again."
        )
