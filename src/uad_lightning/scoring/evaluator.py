"""One scan's findings against its truth. Nothing here feeds back into scoring."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from uad_lightning.cohort.scans import ScanReader
from uad_lightning.core.findings import Finding, ScanResult
from uad_lightning.core.geometry import Grid, voxel_mm3
from uad_lightning.core.records import Labels, Scan
from uad_lightning.metrics import Truth
from uad_lightning.metrics.accumulators import VoxelMetrics
from uad_lightning.metrics.fidelity import fidelity
from uad_lightning.metrics.truth import LESION_SIZES
from uad_lightning.scoring.summaries import METRICS
from uad_lightning.scoring.unscored import lesion_ml


@dataclass(frozen=True, eq=False)
class Examination:
    """A scan's `result` with its `labels`, if it has a lesion mask.

    `counted` is the `mask` of its `Truth`, where that is not the scan's own. `sides` says where each detector's
    clusters are. Of the result's notes, all but the `remark` are warnings.
    """

    result: ScanResult
    labels: Labels | None
    sides: Mapping[str, str]
    counted: np.ndarray | None = None
    remark: str | None = None


class Evaluator:
    """Measures each finding of one scan.

    A control with no lesion mask has no lesions. For a patient with none, nothing is known.
    Reconstructions are compared with `seen`, the scan as the model saw it: a picture is resized for the model.
    """

    def __init__(self, reader: ScanReader, examination: Examination, seen: Scan) -> None:
        result, labels = examination.result, examination.labels
        mask = result.scan.mask if examination.counted is None else examination.counted
        self._seen, self._lesion = seen, None if seen.grid.is_picture else result.lesion
        rebuilt = any(finding.expected is not None for finding in result.findings.values())
        self._healthy = reader.healthy(result.record, seen) if rebuilt else None
        if labels is None and result.record.group == "control":
            labels = Labels(np.zeros_like(mask), np.zeros_like(mask))
        self._truth, self._by_label, self._grid = None, {}, result.scan.grid
        if labels is not None:
            self._truth = Truth(labels.lesion, mask, labels.ignore, labels.excluded)
            for label, lesion in labels.by_label.items():
                self._by_label[label] = Truth(lesion, mask, labels.ignore | (labels.lesion & ~lesion), labels.excluded)

    def metrics(self, finding: Finding) -> dict[str, float]:
        values = against(self._truth if finding.has_map else None, finding, self._grid)
        if finding.expected is not None:
            values |= fidelity(self._seen.image, finding.expected, self._seen.mask, self._lesion, self._healthy)
        return values

    def dice_curves(self, findings: Mapping[str, Finding]) -> dict[str, str]:
        """What the choice of one threshold for the whole data set needs of each detector's map, if it has lesions."""
        maps = {name: finding.scores for name, finding in findings.items() if finding.has_map}
        curves = {name: self._truth.dice_curve(scores) for name, scores in maps.items()} if self._truth else {}
        return {name: curve.to_json() for name, curve in curves.items() if curve}

    def label_metrics(self, finding: Finding) -> list[dict[str, float]]:
        """Each lesion `label` of this scan alone. The voxels of the others count as neither lesion nor healthy."""
        truths = self._by_label if finding.has_map else {}
        return [{"label": label, **against(truth, finding, self._grid)} for label, truth in truths.items()]


def against(truth: Truth | None, finding: Finding, grid: Grid) -> dict[str, float]:
    """The `METRICS` of a finding on `grid`. Those that the whole data set decides are left undefined."""
    values = dict.fromkeys(METRICS, math.nan)
    if truth is not None:
        # Ranks share their scans through files, so that a command can resume. Hence the metric never syncs.
        metric = VoxelMetrics(sync_on_compute=False)
        metric.update(finding.scores, truth)
        (row,) = metric.per_scan()
        values |= {name: row[name] for name in metric.columns}
        values |= {"prevalence": truth.prevalence or math.nan, "lesion_outside_mask": truth.outside_mask}
        values["lesion_ml"] = lesion_ml(truth.voxels, grid)
        if finding.verdict.threshold is not None:
            values |= outlined_against(truth, finding.labels, grid)
    return values


def outlined_against(truth: Truth, labels: np.ndarray, grid: Grid) -> dict[str, float]:
    """The metrics of numbered clusters. Pixels have no size, so a picture's defects are not divided by theirs."""
    values = truth.detection(labels, voxel_mm3(grid)) | truth.outline(labels, grid.voxel_size.tolist())
    return values | dict.fromkeys(LESION_SIZES if grid.is_picture else (), math.nan)
