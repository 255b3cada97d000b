"""One scan's findings against its truth. Nothing here feeds back into scoring."""

import math

import numpy as np

from uad_lightning.core.findings import Finding, ScanResult
from uad_lightning.core.records import Labels, Scan
from uad_lightning.data.scans import ScanReader
from uad_lightning.metrics import Truth
from uad_lightning.metrics.fidelity import fidelity
from uad_lightning.pipeline.results import METRICS


class Judge:
    """A control with no lesion mask has no lesions. For a patient with none, nothing is known.

    `seen` is the scan as the model saw it, with which reconstructions are compared. Only a picture's is not `result`'s.
    """

    def __init__(self, reader: ScanReader, result: ScanResult, labels: Labels | None, seen: Scan) -> None:
        self._seen, self._lesion, mask = seen, None if seen.grid.is_picture else result.lesion, result.scan.mask
        self._healthy = reader.healthy(result.record, seen)
        if labels is None and result.record.group == "control":
            labels = Labels(np.zeros_like(mask), np.zeros_like(mask))
        self._truth, self._by_label = None, {}
        if labels is not None:
            self._truth = Truth(labels.lesion, mask, labels.ignore)
            for label, lesion in labels.by_label.items():
                self._by_label[label] = Truth(lesion, mask, labels.ignore | (labels.lesion & ~lesion))

    def metrics(self, finding: Finding) -> dict[str, float]:
        values = _against(self._truth if finding.has_map else None, finding)
        if finding.expected is not None:
            values |= fidelity(self._seen.image, finding.expected, self._seen.mask, self._lesion, self._healthy)
        return values

    def label_metrics(self, finding: Finding) -> list[dict[str, float]]:
        """Each lesion `label` of this scan alone. The voxels of the others count as neither lesion nor healthy."""
        truths = self._by_label if finding.has_map else {}
        return [{"label": label, **_against(truth, finding)} for label, truth in truths.items()]


def _against(truth: Truth | None, finding: Finding) -> dict[str, float]:
    values = dict.fromkeys(METRICS, math.nan)
    if truth is not None:
        values |= truth.evaluate(finding.scores)
        values |= {"prevalence": truth.prevalence or math.nan, "lesion_outside_mask": truth.outside_mask}
        if finding.verdict.threshold is not None:
            values |= truth.detection(finding.labels)
    return values
