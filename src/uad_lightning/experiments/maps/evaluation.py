"""Writing the evaluation of another tool's maps, in the form of any run's."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from uad_lightning.cohort.checks import as_fault_of
from uad_lightning.cohort.leaks import repeat_faults, reuse_faults
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.config import sources
from uad_lightning.config.run import EvaluationSettings, Overrides
from uad_lightning.config.schema import resolve
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.records import ScanRecord, controls_in
from uad_lightning.experiments.maps.judging import DETECTOR, MapScorer
from uad_lightning.experiments.maps.reading import Brains, MapTable
from uad_lightning.io.files import digest, write_json
from uad_lightning.io.progress import log, track
from uad_lightning.postprocess import Postprocess
from uad_lightning.processes.threads import thread_map
from uad_lightning.reports.cohort_page import Source, write_page_of
from uad_lightning.runs.sharing import exclusive
from uad_lightning.scoring.evaluator import Evaluator
from uad_lightning.scoring.origin import Origin
from uad_lightning.scoring.refusals import all_faults, lacks_label_settings
from uad_lightning.scoring.results import Results, ResultsFolder, fingerprints, read_entry
from uad_lightning.scoring.scan_files import write_findings

SETTINGS = (
    *(f"data.{name}" for name in ("channels", "lesion_labels", "ignore_labels", "exclude_regions")),
    "evaluation.false_alarm_rate",
)
BINARY = "The maps are binary, so their own outlines are measured, and a scan with any marked voxel is flagged."


@dataclass(frozen=True)
class _Data:
    channels: tuple[str, ...] | None = None
    lesion_labels: tuple[int, ...] | None = None
    ignore_labels: tuple[int, ...] = ()
    exclude_regions: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Settings:
    """Those of a run's settings that apply to finished maps."""

    data: _Data = _Data()
    evaluation: EvaluationSettings = EvaluationSettings()  # noqa: RUF009
    postprocess: Postprocess = Postprocess()  # noqa: RUF009


def evaluate_maps(column: str, subjects: Path, out: Path, split: str, overrides: Overrides, raw: bool) -> Results:
    """`evaluate`, for the maps in a `column` of the table."""
    for name in overrides:
        if name not in SETTINGS and not name.startswith("postprocess."):
            raise UserError(f"{name} cannot be set with --maps. These can: {', '.join(SETTINGS)} and postprocess.NAME.")
    settings: _Settings = resolve(_Settings, sources.nest(overrides))
    data, rate = settings.data, settings.evaluation.false_alarm_rate
    reader = ScanReader(None, data.lesion_labels, data.ignore_labels, data.exclude_regions)
    table = MapTable.read(subjects, column, data.channels)
    records = _tested(table, subjects, split, reader)

    folder = ResultsFolder(out, "evaluation", fingerprints(records), images=False)
    basis = {"maps": column, "weights": None, "settings": digest([asdict(settings), raw])}
    folder.take(basis, reader, rate)
    keys = _map_digests(table, records, folder)
    with exclusive(out), tempfile.TemporaryDirectory() as scratch:
        brains = Brains.of(table, reader, raw, Path(scratch))
        scorer = MapScorer.of(table, records, brains, settings.postprocess, rate)
        folder.list_scans([record for record in records if record.channels])
        faults = thread_map(lambda record: _measure(scorer, record, folder, keys.get(record.name)), records)
        found = zip(records, track(faults, "Measuring maps", len(records)), strict=True)
        refusals = {record.name: [fault] for record, fault in found if fault}
        judged = scorer.note is None
        results = folder.gather(records, refusals, reader, {DETECTOR: True}, judged, judged)
        origin = Origin(channels=table.channels, reader=asdict(reader), scales={DETECTOR: scorer.calibration.scale})
        folder.write_tables(results, asdict(origin) | {"registered": raw})
        write_page_of(_source(column, scorer), results, folder)
    if note := scorer.note or (BINARY if scorer.binary else None):
        log.warning("%s", note)
    if results.warnings:
        name, (first, *_) = next(iter(results.warnings.items()))
        log.warning("%d of the scans have a warning on the cohort page. %s: %s", len(results.warnings), name, first)
    return results.complete(len(records))


def _tested(table: MapTable, path: Path, split: str, reader: ScanReader) -> list[ScanRecord]:
    """The rows to measure. A fault of the table or of the settings stops the command."""
    records = [record for record in table.records if record.split in (split, None)]
    if not any(record.name in table.maps for record in records):
        raise UserError(f"{path} has no map in the {split} split. Fill in the column that --maps names.")
    held_out = [record.participant_id for record in controls_in(table.records, "calibration")]
    odd = {record.name: found for record in records if record.lesion and (found := _mask_faults(record.lesion, reader))}
    faults = [*reuse_faults(records, held_out, ()), *(repeat_faults(records) if table.has_scans else ())]
    if faults or lacks_label_settings(records, odd):
        raise_faults(path, [*faults, *all_faults(odd)])
    return records


def _mask_faults(path: Path, reader: ScanReader) -> list[str]:
    try:
        reader.read_lesion_mask(path)
    except UserError as error:
        return [str(error)]
    return []


def _map_digests(table: MapTable, records: Sequence[ScanRecord], folder: ResultsFolder) -> dict[str, str]:
    """Those of the maps that can be read. A folder that holds the results of other maps is refused."""
    maps = [ScanRecord(one.name, {"map": table.maps[one.name]}) for one in records if one.name in table.maps]
    keys = fingerprints(maps)
    for name, key in keys.items():
        if key and (entry := read_entry(folder.entry(name))) and entry["key"] != key:
            raise UserError(
                f"{folder.path} holds the evaluation of other maps, such as {name}'s. Choose another --out."
            )
    return keys


def _measure(scorer: MapScorer, record: ScanRecord, folder: ResultsFolder, key: str | None) -> str | None:
    """Write one scan's files, or return why it has none."""
    try:
        with as_fault_of(record.name):
            examination = scorer.examine(record)
    except UserError as error:
        return str(error)
    evaluator = Evaluator(scorer.brains.reader, examination, examination.result.scan)
    entry = write_findings(folder, examination.result, examination, evaluator)
    write_json(folder.entry(record.name), entry | {"key": key}, durable=False)
    return None


def _source(column: str, scorer: MapScorer) -> Source:
    return Source(
        model=f"The maps in {column}",
        channels=scorer.table.channels,
        detector=DETECTOR,
        scale=scorer.calibration.scale,
        rate=scorer.rate,
        note=scorer.note,
        about_rate=f"{BINARY} Its score is their number." if scorer.binary else None,
        claims_rate=not scorer.binary,
    )
