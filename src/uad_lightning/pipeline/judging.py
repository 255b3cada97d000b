"""One scan's findings against its truth. Nothing here feeds back into scoring."""

import math

import numpy as np

from uad_lightning.core.findings import Finding, ScanResult
from uad_lightning.core.records import Labels
from uad_lightning.data.scans import ScanReader
from uad_lightning.metrics import Truth
from uad_lightning.metrics.fidelity import fidelity
from uad_lightning.pipeline.results import METRICS


class Judge:
    """A control with no lesion mask has no lesions. For a patient with none, nothing is known."""

    def __init__(self, reader: ScanReader, result: ScanResult, labels: Labels | None) -> None:
        self._scan, self._lesion = result.scan, result.lesion
        self._healthy = reader.healthy(result.record, result.scan)
        if labels is None and result.record.group == "control":
            labels = Labels(np.zeros_like(result.scan.mask), np.zeros_like(result.scan.mask))
        self._truth = Truth(labels.lesion, result.scan.mask, labels.ignore) if labels else None

    def metrics(self, finding: Finding) -> dict[str, float]:
        values, truth = dict.fromkeys(METRICS, math.nan), self._truth
        if truth is not None:
            values |= truth.evaluate(finding.scores)
            values |= {"prevalence": truth.prevalence or math.nan, "lesion_outside_mask": truth.outside_mask}
            if finding.verdict.threshold is not None:
                values |= truth.detection(finding.labels)
        if finding.expected is not None:
            values |= fidelity(self._scan.image, finding.expected, self._scan.mask, self._lesion, self._healthy)
        return values
