"""Scoring a raw scan: into the run's space, through the scorer, and back."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from uad_lightning.atlas.exclusion import excluded
from uad_lightning.cohort.intensity import rescale
from uad_lightning.cohort.prepared import INSPECT, POORLY_REGISTERED
from uad_lightning.cohort.scans import ScanReader, read_channels
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.findings import Finding, ScanResult
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.io.files import DRAFT
from uad_lightning.io.images import read_grids
from uad_lightning.postprocess import describe_clusters
from uad_lightning.processes.threads import thread_map
from uad_lightning.registration import Registration, anchor_channel, register_scan
from uad_lightning.registration.outlines import move_outlines
from uad_lightning.registration.outputs import image_paths, placed_in
from uad_lightning.registration.quality import SIMILARITY_GUIDE
from uad_lightning.registration.sampling import Image, follow
from uad_lightning.registration.shared import register_once
from uad_lightning.runs.folder import Run
from uad_lightning.scoring.evaluator import Examination
from uad_lightning.scoring.gaps import as_acquired, gap_notes, read_filled
from uad_lightning.scoring.results import WORK, ResultsFolder
from uad_lightning.scoring.rounding import rounded
from uad_lightning.scoring.scorer import Scorer
from uad_lightning.scoring.sides import sides


def examine_raw(scorer: Scorer, record: ScanRecord, folder: ResultsFolder) -> Examination:
    """Score a raw scan in the run's space, where the threshold holds, and bring its findings back to its own.

    The healthy voxels that count are those of the scan's own brain, so that all runs are measured on the same ones.
    """
    run, work = scorer.run, (folder.path / WORK).absolute()
    work.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=work) as scratch, naming_originals(record, Path(scratch)):
        registration, scan, tissue, faults = register_to(run, record, Path(scratch), scorer.registrations)
        findings = scorer.find(scan, tissue)
        scored = _mask_to_native(as_acquired(scan).mask, registration)
        native, brain = _native_scan(run.reader.in_any_unit, record, registration, scored)
        labels = run.reader.whole.labels(registration.native, native)
    sided = sides(findings, run.reference)
    moved = thread_map(lambda finding: _to_native(finding, registration, native), findings.values())
    findings = dict(zip(findings, moved, strict=True))
    if labels and run.reader.exclude_regions:
        left_out = _mask_to_native(excluded(run.reader.exclude_regions, scan.grid), registration)
        labels = replace(labels, excluded=left_out)
    note = (
        f"This scan was registered to the controls with a quality of {registration.quality:.2f}. {SIMILARITY_GUIDE} "
        "Pictures, volumes and coordinates are in the scan's own space."
    )
    doubts = [POORLY_REGISTERED] if registration.poor else []
    result = ScanResult(
        record, native, findings, labels.lesion if labels else None, (*gap_notes(scan), note, *doubts, *faults)
    )
    return Examination(result, labels, sided, np.where(labels.lesion, scored, brain) if labels else brain, note)


def register_to(
    run: Run, record: ScanRecord, scratch: Path, shared: Path | None = None
) -> tuple[Registration, Scan, np.ndarray | None, list[str]]:
    """The registration, the scan and tissue map that the run can score, and how the scan is unlike the controls.

    Unless the run allows it, such a scan is refused. Runs that have the same training controls and recipe register
    a scan only once if they are given one `shared` folder.
    """
    reference, channel = run.reference, anchor_channel(run.channels)
    register = partial(
        register_scan, record, reference.mean(channel), reference.mask, run.recipe, target_channel=channel
    )
    if shared:
        registration = register_once(
            shared, record, [run.manifest["controls"]["train"], run.recipe.to_json()], register
        )
    else:
        registration = register(scratch)
    remedy = "" if run.config.evaluation.allow_unlike else INSPECT
    whole = run.reader.whole.scan(registration.record)
    faults = reference.faults(record, whole, remedy, registration.acquired)
    if not run.config.evaluation.allow_unlike:
        raise_faults(f"{record.name}, even after registration", faults)
    moved = replace(registration.record, brain_mask=reference.shared_mask or registration.record.brain_mask)
    # The run's shared mask would hide a cavity that only the scan's own mask shows.
    scan = read_filled(run.reader, reference, moved, reference.gaps(whole, registration.acquired))
    return registration, scan, run.reader.tissue(moved, scan), faults


@contextmanager
def naming_originals(record: ScanRecord, scratch: Path) -> Iterator[None]:
    """An error about a copy that registration made in `scratch` names the user's file instead."""
    try:
        yield
    except UserError as error:
        message, originals = str(error), image_paths(record)
        for copies in scratch.iterdir():
            for column, copy in image_paths(placed_in(copies, record)).items():
                message = message.replace(str(copy), str(originals.get(column, f"the brain mask of {record.name}")))
        raise UserError(message) from error


def _mask_to_native(mask: np.ndarray, registration: Registration) -> np.ndarray:
    return registration.to_native(mask.astype(np.uint8), 0, labels=True) > 0


def _native_scan(
    reader: ScanReader, record: ScanRecord, registration: Registration, scored: np.ndarray
) -> tuple[Scan, np.ndarray]:
    """The scan as acquired, over its own brain and all that was `scored`, which may be more. Then its brain alone."""
    volumes = read_channels(registration.native)
    scan = reader.scan(registration.native, volumes)
    mask = scan.mask | scored
    for channel, volume, scaling in zip(scan.image, volumes, scan.scalings, strict=True):
        channel[mask] = rescale(volume.data[mask], scaling)
    return replace(scan, mask=mask, file_grid=read_grids(next(iter(record.channels.values())))[1]), scan.mask


def _to_native(finding: Finding, registration: Registration, native: Scan) -> Finding:
    scores, step = rounded(registration.to_native(finding.scores, float(finding.scores.min())), native.mask)
    grid, transforms, channel = native.grid, registration.transforms, next(iter(registration.record.channels))
    routes = transforms.to_target(channel), transforms.from_target(channel)
    labels = move_outlines(Image(finding.labels, registration.target_grid), Image(native.mask, grid), *routes)
    regions = {cluster.rank: cluster.region for cluster in finding.clusters if cluster.region}
    clusters = describe_clusters(labels, scores, grid, regions)
    finding = finding.with_strongest_moved(lambda points: follow(points, transforms.from_target(channel)), grid)
    return replace(finding, scores=scores, labels=labels, clusters=clusters, expected=None, step=step)
