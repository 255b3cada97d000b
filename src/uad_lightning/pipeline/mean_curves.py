"""The mean ROC, PR and PRO curves of one evaluation's main detector, from the maps that it wrote."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from uad_lightning.core.progress import log
from uad_lightning.core.threads import thread_map
from uad_lightning.data.images import read_volume
from uad_lightning.data.scans import ScanReader
from uad_lightning.metrics.curves import ABSCISSAS, CURVES, CurveTruth
from uad_lightning.pipeline.evaluations import Evaluation, number
from uad_lightning.pipeline.pairing import ROUNDING


def mean_curves(folder: Path, reader: ScanReader) -> list[dict[str, float]]:
    """A row per point, with each curve's `<curve>_x` and `<curve>_y`. Scans count as in `summary.tsv`.

    There are none if no scan has a lesion, or if a curve would not have the area in `metrics.tsv`.
    """
    evaluation = Evaluation.open(folder)
    areas = {name: number(row, "auroc") for name, row in evaluation.detectors["default"].items() if "auroc" in row}
    if not areas:
        return []
    records, shared_mask = evaluation.records, evaluation.shared_mask

    def trace(name: str) -> tuple[np.ndarray, bool]:
        record = replace(records[name], brain_mask=records[name].brain_mask or shared_mask)
        scan, scores = reader.scan(record), read_volume(evaluation.map("default", name)).data
        labels = reader.labels(record, scan)
        assert labels, "a scan with an AU ROC has a lesion mask"
        # A picture's map and mask have the size of its file, and all of it counts.
        brain = None if scan.grid.is_picture else scan.mask
        heights, metrics = CurveTruth(labels.lesion, brain, labels.ignore).curves(scores)
        return heights, abs(metrics["auroc"] - areas[name]) < ROUNDING

    heights, faithful = zip(*thread_map(trace, areas), strict=True)
    if not all(faithful):
        log.info("wandb gets no curves: they need the brain mask of the run, which is not around %s.", folder)
        return []
    columns = [f"{curve}_{axis}" for axis in "xy" for curve in CURVES]
    points = np.vstack([ABSCISSAS, np.mean(heights, axis=0)]).T.tolist()
    return [dict(zip(columns, point, strict=True)) for point in points]
