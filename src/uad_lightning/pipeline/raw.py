"""Scoring a raw scan: into the run's space, through the scorer, and back."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from uad_lightning.core.errors import raise_faults
from uad_lightning.core.files import DRAFT
from uad_lightning.core.findings import Finding, ScanResult
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.data.images import read_grids
from uad_lightning.data.intensity import rescale
from uad_lightning.data.scans import ScanReader, read_channels
from uad_lightning.pipeline.results import WORK, ResultsFolder
from uad_lightning.pipeline.scoring import Scorer
from uad_lightning.postprocess import describe_clusters
from uad_lightning.registration import Recipe, Registration, anchor_channel, register_scan


def examine_raw(scorer: Scorer, record: ScanRecord, folder: ResultsFolder) -> ScanResult:
    """The verdict is reached in the run's space, where the threshold holds. Maps and clusters are in the scan's own."""
    run, reference, channel = scorer.run, scorer.run.reference, anchor_channel(scorer.run.channels)
    recipe = Recipe.from_json(run.manifest["recipe"])
    (folder.path / WORK).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=folder.path / WORK) as scratch:
        registration = register_scan(record, reference.mean(channel), reference.mask, recipe, Path(scratch), channel)
        cut = reference.coverage_fault(record, registration.acquired)
        faults = [cut] if cut else reference.faults(registration.record, run.reader.whole.scan(registration.record))
        if not run.config.evaluation.allow_unlike:
            raise_faults(f"{record.name}, even after registration", faults)
        moved = replace(registration.record, brain_mask=reference.shared_mask or registration.record.brain_mask)
        scan = run.reader.scan(moved)
        findings = scorer.find(scan, run.reader.tissue(moved, scan))
        native = _native_scan(run.reader.whole, record, registration, scan.mask)
        findings = {name: _to_native(finding, registration, native.grid) for name, finding in findings.items()}
    note = (
        f"This scan was registered to the controls (quality {registration.quality:.2f} out of 1). "
        "Pictures, volumes and coordinates are in the scan's own space."
    )
    doubts = ["The registration is poor. Check the scan before trusting its map."] if registration.poor else []
    return ScanResult(record, native, findings, notes=(note, *doubts, *faults))


def _native_scan(reader: ScanReader, record: ScanRecord, registration: Registration, scored: np.ndarray) -> Scan:
    """The scan as acquired, over its own brain and all that was `scored`, which the run's mask may make larger."""
    volumes = read_channels(registration.native)
    scan = reader.scan(registration.native, volumes)
    mask = scan.mask | (registration.to_native(scored.astype(np.uint8), 0, labels=True) > 0)
    for channel, volume, scaling in zip(scan.image, volumes, scan.scalings, strict=True):
        channel[mask] = rescale(volume.data[mask], scaling)
    return replace(scan, mask=mask, file_grid=read_grids(next(iter(record.channels.values())))[1])


def _to_native(finding: Finding, registration: Registration, grid: Grid) -> Finding:
    scores = registration.to_native(finding.scores, float(finding.scores.min()))
    labels = registration.to_native(finding.labels, 0, labels=True)
    regions = {cluster.rank: cluster.region for cluster in finding.clusters if cluster.region}
    return Finding(scores, labels, describe_clusters(labels, scores, grid, regions), finding.verdict, finding.scale)
