"""Going through an evaluation's scans once, for all the analyses."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord
from uad_lightning.core.wording import listed
from uad_lightning.experiments.analyse.latents import MIN_POINTS, PLOTS, LatentSamples
from uad_lightning.experiments.analyse.lesions import Annotated, Histograms, Row, lesion_rows, read_labels
from uad_lightning.io.images import read_volume
from uad_lightning.io.progress import log, track
from uad_lightning.io.stored import mask_path
from uad_lightning.processes.threads import thread_map
from uad_lightning.runs.folder import Run
from uad_lightning.runs.weights import Weights
from uad_lightning.scoring.evaluations import Evaluation, is_evaluated, number
from uad_lightning.scoring.origin import other_writer
from uad_lightning.scoring.scored_scans import changes, read_map, require_runs_grid

BINS_IN_CONTROLS = 50


def open_evaluation(run: Run, weights: Weights, folder: Path) -> Evaluation:
    """The evaluation in `folder`, if it is of these weights, and its scans and maps are as they were."""
    if not is_evaluated(folder):
        raise UserError(
            f"{folder} holds no finished evaluation. Run `uad evaluate {run.name}`, or name the folder of one "
            "with --evaluation."
        )
    scored = Evaluation.open(folder)
    if scored.identity["weights"] != weights.digest:
        raise UserError(f"{folder} was scored with other weights than the best of {run.path}. Give its own run.")
    if author := other_writer(scored.identity, (), run.path):
        raise UserError(f"{folder} holds the evaluation of {author}. Give its own run.")
    require_runs_grid(scored)
    raise_faults(folder, changes(scored))
    return scored


def measure_scans(
    run: Run, scored: Evaluation, records: Sequence[ScanRecord], samples: LatentSamples | None
) -> tuple[list[Row], list[Row]]:
    """The rows of the lesions and of the histograms. Each scan is also added to `samples`."""

    def read(record: ScanRecord) -> tuple[Annotated, list[Row]]:
        scan = run.reader.scan(run.reference.adopt(record))
        one = Annotated(record, scan, read_labels(record, scan.mask, scan.grid))
        maps = {name: read_map(scored, name, record.name, scan.grid) for name in scored.mapped if one.labels.any()}
        calibrated = [name for name in maps if "threshold" in scored.detectors[name][record.name]]
        paths = {name: mask_path(scored.folder, name, record.name) for name in calibrated}
        clusters = {name: read_volume(path).data > 0 for name, path in paths.items() if path.is_file()}
        return one, list(lesion_rows(one, run.channels, maps, clusters))

    spans = np.ptp(run.reference.means[:, run.reference.mask], axis=1).tolist()
    widths = {name: float(f"{span / BINS_IN_CONTROLS:.1g}") for name, span in zip(run.channels, spans, strict=True)}
    lesions, histograms = [], Histograms(widths)
    for one, rows in track(thread_map(read, records), "Measuring scans", len(records)):
        lesions += rows
        histograms.add(one)
        if samples:
            samples.add(one, run.leveller)
    return lesions, histograms.rows()


def lesion_notes(scored: Evaluation, lesions: Sequence[Row]) -> Iterator[str]:
    """What the figures of lesions leave out, and why."""
    if not lesions:
        yield "No scan has a lesion inside its brain mask, so only healthy tissue is shown."
    elif any(row["found"] is None for row in lesions):
        calibrated = any("threshold" in row for row in scored.rows)
        why = "The evaluation has no masks. Repeat its command" if calibrated else "Calibrate the run on more controls"
        yield f"Lesions are not marked as found or missed. {why} for that."
    if beyond := [name for name, row in scored.scans.items() if number(row, "lesion_outside_mask") > 0]:
        yield f"Lesion voxels that were not scored have no place in these figures. {listed(beyond)} had some."


def project_latents(samples: LatentSamples, notes: list[str]) -> dict[str, list[Row]]:
    """The points of each plot that has enough of them. The others get a line in `notes`."""
    log.info("UMAP compiles itself first, which can take a minute.")
    projected = {plot: samples.projected(plot) for plot in track(PLOTS, "Projecting latents", len(PLOTS))}
    notes += [
        f"The UMAP plot by {plot} needs {MIN_POINTS} points, and would have {len(samples.rows[plot])}."
        for plot in PLOTS
        if not projected[plot]
    ]
    return {plot: rows for plot, rows in projected.items() if rows}
