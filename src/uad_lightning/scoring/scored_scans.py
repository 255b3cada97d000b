"""A scan of an evaluation, read again with its truth and its maps. What has changed since is refused."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uad_lightning.cohort.prepared import LIKE
from uad_lightning.cohort.scans import scan_digest, truth_digests
from uad_lightning.core.errors import UserError
from uad_lightning.core.findings import ScanResult
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Labels, Scan, ScanRecord
from uad_lightning.core.wording import listed
from uad_lightning.io.frames import ALL_FRAMES
from uad_lightning.io.images import image_digest, read_finite, read_volume
from uad_lightning.metrics.curves import CurveTruth
from uad_lightning.processes.threads import thread_map
from uad_lightning.scoring.evaluations import ROUNDING, Evaluation, number
from uad_lightning.scoring.forms import form_of
from uad_lightning.scoring.native_truth import read_truth


def require_runs_grid(evaluation: Evaluation) -> None:
    """For the analyses that are made in the run's space."""
    if evaluation.registered:
        raise UserError(
            f"{evaluation.folder} holds maps in each scan's own space, but this command needs them on the run's grid. "
            f"Prepare the scans with {LIKE}, evaluate DIR/subjects.tsv, and use that evaluation. "
            "A pretrained model always registers, so for one of those, first train a run with `uad train --from`."
        )


def changes(evaluation: Evaluation) -> list[str]:
    """Which of its scans and maps are no longer as they were."""
    records, digests = evaluation.records, evaluation.digests
    if lost := evaluation.scans.keys() - records.keys():
        return [f"its scans.tsv leads to no files of {listed(lost)}. Restore them, or repeat its `uad evaluate`."]
    now = dict(zip(digests, thread_map(lambda name: scan_digest(records[name]), digests), strict=True))
    faults = [
        f"the scan of {name} has changed since it was scored. Restore it." for name in now if now[name] != digests[name]
    ]
    faults += [
        f"the lesion mask of {name} has changed since it was scored. Restore it, or repeat the `uad evaluate` command."
        for name in evaluation.truths
        if _mask_changed(evaluation, records[name])
    ]
    maps = (evaluation.map(detector, scan) for detector in evaluation.mapped for scan in evaluation.detectors[detector])
    if missing := [str(path) for path in maps if not path.is_file()]:
        faults.append(f"maps are missing: {listed(missing)}. Repeat the `uad evaluate` command.")
    return faults


def _mask_changed(evaluation: Evaluation, record: ScanRecord) -> bool:
    """A mask that was only saved again has not."""
    then = evaluation.truths[record.name]
    if record.lesion is None or image_digest(record.lesion) in then:
        return record.lesion is None
    return then.isdisjoint(truth_digests(record.lesion, evaluation.reader.read_lesion_mask(record.lesion)[0]))


def read_map(evaluation: Evaluation, detector: str, scan: str, grid: Grid) -> np.ndarray:
    """That detector's map `[z, y, x]` of a scan on `grid`."""
    volume = read_volume(path := evaluation.map(detector, scan))
    if not volume.grid.matches(replace(grid, colours=0)) or not np.isfinite(volume.data).all():
        raise UserError(f"{path} is not the map that was written for {scan}. Delete it, and evaluate again.")
    return volume.data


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
        scan, labels = _as_kept(one, record) if one.keeps_truth else _prepared(one, record)
        truth = CurveTruth(labels.lesion, scan.mask, labels.ignore, labels.excluded) if labels else None
        return cls(scan, labels, truth)

    def map(self, one: Evaluation, detector: str) -> np.ndarray:
        return read_map(one, detector, self.scan.name, self.scan.grid)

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


def _prepared(one: Evaluation, record: ScanRecord) -> tuple[Scan, Labels | None]:
    scan = one.reader.scan(replace(record, brain_mask=record.brain_mask or one.shared_mask))
    labels = one.reader.labels(record, scan)
    return form_of(scan.grid).at_file_size(ScanResult(record, scan, {})).scan, labels


def _as_kept(one: Evaluation, record: ScanRecord) -> tuple[Scan, Labels | None]:
    """The first channel, on whose grid the maps lie."""
    volume = read_finite(next(iter(record.channels.values())), ALL_FRAMES)
    mask, labels = read_truth(one.folder, record.name)
    return Scan(record.name, volume.data[None], mask, volume.grid, volume.file_grid), labels if record.lesion else None
