"""From another tool's map to a finding: by a threshold that its calibration controls set, or as the mask that it is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from uad_lightning.cohort.checks import as_fault_of
from uad_lightning.cohort.splits import by_person
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.findings import Finding, ScanResult, Verdict
from uad_lightning.core.records import Scan, ScanRecord, controls_in
from uad_lightning.experiments.maps.reading import Brains, MapTable, is_binary, read_map
from uad_lightning.io.progress import track
from uad_lightning.postprocess import Calibration, Measure, Postprocess, describe_clusters
from uad_lightning.postprocess.calibration import controls_needed
from uad_lightning.postprocess.clusters import rank
from uad_lightning.postprocess.components import Voxels
from uad_lightning.processes.threads import thread_map
from uad_lightning.scoring.evaluator import Examination

DETECTOR = "default"
SCALE_SCANS = 10


@dataclass(frozen=True)
class MapScorer:
    """Gives each row of `table` its finding. `binary` maps are the tool's own outlines, and are taken as they are."""

    table: MapTable
    brains: Brains
    postprocess: Postprocess
    rate: float
    binary: bool
    calibration: Calibration = Calibration((), (0.0, 1.0))  # noqa: RUF009

    @classmethod
    def of(
        cls, table: MapTable, tested: Sequence[ScanRecord], brains: Brains, postprocess: Postprocess, rate: float
    ) -> Self:
        """Calibrated on one scan of each calibration control with a map. Without any, `tested` scans set colours."""
        scorer = cls(table, brains, postprocess, rate, _all_binary(table))
        if scorer.binary:
            return scorer
        mapped = [one for one in controls_in(table.records, "calibration") if one.name in table.maps]
        controls = [rows[0] for rows in by_person(mapped).values()]
        measured = controls or sorted(tested, key=lambda one: one.group != "control")[:SCALE_SCANS]
        found = list(track(thread_map(scorer._measure, measured), "Calibrating the maps", len(measured)))
        if controls:
            raise_faults("The calibration split", (one for one in found if isinstance(one, str)))
        measures = [one for one in found if isinstance(one, Measure)]
        return replace(scorer, calibration=Calibration.of(measures, postprocess.extent_weight, bool(controls)))

    @property
    def note(self) -> str | None:
        """Which figures cannot be given, if there is no threshold."""
        if self.binary or self.calibration.threshold(self.rate) is not None:
            return None
        return (
            f"A false-alarm rate of {100 * self.rate:g}% needs the maps of at least {controls_needed(self.rate)} "
            f"controls in the calibration split, and the table has {len(self.calibration.statistics) or 'none'}. So "
            "there is no threshold, and no verdict, false-alarm rate, mask Dice, lesion-wise figure, HD95 or volume "
            "error. The areas under the curves and the oracles' Dice need none. For the rest, add such rows, or give "
            "the tool's own binary masks."
        )

    def examine(self, record: ScanRecord) -> Examination:
        scores, scan, notes = self._map(record)
        if self.binary:
            marked = Voxels.of(scores, scan.mask).above(0.0)
            labels = rank(marked, marked, 0.0) if len(marked) else np.zeros(scores.shape, np.int32)
            verdict = Verdict(None, 0, 0.0, None, bool(len(marked)), scan_score=float(len(marked)))
        else:
            verdict, labels, _ = self.postprocess.find(scores, scan.mask, scan.grid, self.calibration, self.rate)
        finding = Finding(scores, labels, describe_clusters(labels, scores, scan.grid), verdict, self.calibration.scale)
        truth = self.brains.reader.labels(record, scan)
        result = ScanResult(record, scan, {DETECTOR: finding}, truth.lesion if truth else None, tuple(notes))
        return Examination(result, truth, {}, scan.mask)

    def _map(self, record: ScanRecord) -> tuple[np.ndarray, Scan, list[str]]:
        if record.name not in self.table.maps:
            raise UserError(f"{record.name} has no map in the table. Add its path.")
        scan = self.brains.scan(record)
        scores, notes = read_map(self.table.maps[record.name], scan, self.binary)
        if self.binary:
            return ((scores > 0) & scan.mask).astype(np.float32), scan, notes
        tissue = self.brains.reader.tissue(record, scan) if self.postprocess.exclude_csf else None
        return self.postprocess.filter(scores, scan, self.table.channels, tissue), scan, notes

    def _measure(self, record: ScanRecord) -> Measure | str:
        try:
            with as_fault_of(record.name):
                scores, scan, _ = self._map(record)
                return self.postprocess.measure(scores, scan.mask, scan.grid)
        except UserError as error:
            return str(error)


def _all_binary(table: MapTable) -> bool:
    """A map that cannot be read has no say here. It is refused when its turn comes."""
    readable = False
    for path in table.maps.values():
        with suppress(UserError):
            if not is_binary(path):
                return False
            readable = True
    return readable
