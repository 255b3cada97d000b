"""One scan's part of a results folder: its maps and masks, and the entry that holds its rows."""

from typing import Any

import numpy as np

from uad_lightning.cohort.scans import truth_digests
from uad_lightning.core.findings import ScanResult
from uad_lightning.io.images import write_volume
from uad_lightning.processes.threads import thread_map
from uad_lightning.scoring.evaluator import Evaluator, Examination
from uad_lightning.scoring.native_truth import write_truth
from uad_lightning.scoring.results import ResultsFolder, about

VERDICT = ("flagged", "p_value", "scan_score", "threshold", "false_alarm_rate")


def write_findings(
    folder: ResultsFolder, result: ScanResult, examination: Examination, evaluator: Evaluator | None
) -> dict[str, Any]:
    """Write the images of `result`, which is what is reported of the `examination`, and return the scan's entry.

    Any earlier entry is deleted first. The caller writes the new one last, as it marks the scan as done.
    """
    record, scan = result.record, result.scan
    folder.entry(record.name).unlink(missing_ok=True)
    if evaluator and examination.counted is not None:
        write_truth(folder.path, scan, examination.counted, examination.labels)

    def finish(detector: str) -> dict[str, Any]:
        finding = result.findings[detector]
        clusters, volume = None, None
        if finding.has_map:
            mask, ranks = folder.mask(detector, record.name), np.min_scalar_type(finding.labels.max())
            write_volume(
                folder.map(detector, record.name), finding.scores, scan.grid, scan.file_grid, step=finding.step
            )
            write_volume(mask, finding.labels, scan.grid, scan.file_grid, ranks)
            clusters, volume = len(finding.clusters), folder.form.volume_ml(finding.clusters)
        verdict = {name: getattr(finding.verdict, name) for name in VERDICT}
        metrics = evaluator.metrics(finding) if evaluator else {}
        found = {"clusters": clusters, "volume_ml": volume, "side": examination.sides.get(detector)}
        return {**about(record), "detector": detector, **verdict, **found, **metrics}

    return {
        "warnings": [note for note in result.notes if note != examination.remark],
        "name": record.name,
        "scan": folder.scans[record.name],
        "rows": list(thread_map(finish, result.findings)),
        "labels": [
            {**about(record), "detector": detector, **metrics}
            for detector, finding in result.findings.items()
            for metrics in (evaluator.label_metrics(finding) if evaluator else ())
        ],
        "clusters": _cluster_rows(result, folder),
        "truth": truth_digests(record.lesion, examination.labels) if record.lesion and examination.labels else None,
        **({"dice_curves": evaluator.dice_curves(result.findings)} if evaluator else {}),
    }


def _cluster_rows(result: ScanResult, folder: ResultsFolder) -> list[dict[str, Any]]:
    ids, rows = (result.record.participant_id, result.record.session_id), []
    for detector, finding in result.findings.items():
        for one in finding.clusters:
            scores = (one.peak_score, one.mean_score, finding.verdict.flagged)
            values = (*ids, detector, one.rank, *folder.form.place(one), *scores)
            rows.append(dict(zip(folder.cluster_columns, values, strict=True)))
    return rows
