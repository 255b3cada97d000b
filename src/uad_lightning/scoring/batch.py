"""Scoring many scans into a results folder, each once, however many workers there are."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from uad_lightning.cohort.checks import as_fault_of
from uad_lightning.cohort.prepared import registration_warnings
from uad_lightning.core.errors import UserError
from uad_lightning.core.findings import ScanResult
from uad_lightning.core.records import Scan, ScanRecord
from uad_lightning.core.wording import for_trained_run, without_folders
from uad_lightning.io.files import digest, write_json
from uad_lightning.io.images import image_digest
from uad_lightning.io.progress import log
from uad_lightning.io.pseudonyms import without_identity
from uad_lightning.io.stored import TRIVIAL_BASELINES
from uad_lightning.processes.threads import thread_map
from uad_lightning.runs.sharing import Job, Worker, share
from uad_lightning.scoring.evaluator import Evaluator, Examination
from uad_lightning.scoring.gaps import as_acquired, gap_notes, read_filled
from uad_lightning.scoring.native_truth import truth_path
from uad_lightning.scoring.pooling import pooled_rows
from uad_lightning.scoring.raw import examine_raw
from uad_lightning.scoring.refusals import Refusals, announce
from uad_lightning.scoring.results import Results, ResultsFolder, about, read_entry
from uad_lightning.scoring.scan_files import VERDICT, write_findings
from uad_lightning.scoring.scorer import Scorer
from uad_lightning.scoring.sides import sides
from uad_lightning.scoring.summaries import METRICS


def score_scans(
    scorer: Scorer,
    records: Sequence[ScanRecord],
    folder: ResultsFolder,
    worker: Worker,
    present: Callable[[ScanResult], None],
    register: bool,
    refusals: Refusals,
) -> Results:
    """All workers score scans, and give each result to `present`. Rank zero then writes the tables.

    With `register`, the scans are raw. Those in `refusals`, and those that fail, are listed as unscored. Only
    `Results.complete` raises their faults.
    """
    refusals = dict(refusals)
    announce(refusals, len(records))
    folder.list_scans(records)
    accepted = [record for record in records if record.name not in refusals]
    refusals |= _Batch(scorer, folder, present, register).score(accepted, worker)
    results = folder.collect(scorer, records, refusals)
    if folder.form.pictures and folder.kind == "evaluation":
        pooled = pooled_rows(folder, records, results, scorer.run.reader, worker)
        results = replace(results, summary=results.summary + pooled)
    if worker.rank == 0:
        folder.write(results, scorer, register)
        if scorer.note and results.rows:
            log.warning("%s", scorer.note)
    return results


class _Batch:
    """One command's scans on their way into its results folder."""

    def __init__(
        self, scorer: Scorer, folder: ResultsFolder, present: Callable[[ScanResult], None], register: bool
    ) -> None:
        self.scorer, self.folder, self.present, self.register = scorer, folder, present, register

    def score(self, records: Sequence[ScanRecord], worker: Worker) -> Refusals:
        """Returns why any scans could not be scored, which does not stop the others.

        Scans that an earlier command finished, from the same inputs, are not scored again.
        """
        refusals = {}

        def attempt(record: ScanRecord, key: str) -> None:
            try:
                self._score(record, key)
            except UserError as error:
                refusals[record.name] = [for_trained_run(str(error))]

        self.scorer.weights.model.to(worker.device)
        pairs = zip(records, thread_map(self._key, records), strict=True)
        jobs = [Job(partial(self._is_done, *pair), partial(attempt, *pair)) for pair in pairs]
        share(jobs, self.folder.path, worker, "Scoring scans", at_once=self.scorer.raw_at_once if self.register else 1)
        return refusals

    def _key(self, record: ScanRecord) -> str:
        """A digest of all that a scan's results depend on."""
        masks = [path and image_digest(path) for path in (record.lesion, record.tissue, record.healthy)]
        run = self.scorer.run
        options = [asdict(run.reader), self.register, run.config.evaluation.allow_unlike]
        settings = [version("uad_lightning"), self.scorer.digest, options, VERDICT]
        settings += [METRICS] if self.folder.kind == "evaluation" else []
        return digest([settings, about(record), record.age, record.sex, self.folder.scans[record.name], masks])

    def _is_done(self, record: ScanRecord, key: str) -> bool:
        entry = read_entry(self.folder.entry(record.name))
        if not entry or entry["key"] != key or not all(path.exists() for path in self._files(record)):
            return False
        return all(size >= entry.get("sizes", {}).get(name, 1) for name, size in self._sizes(record).items())

    def _files(self, record: ScanRecord) -> list[Path]:
        name, folder = record.name, self.folder
        images = [path(one, name) for one in self.scorer.mapped for path in (folder.map, folder.mask)]
        truth = [truth_path(folder.path, name)] if self.register and folder.kind == "evaluation" else []
        return [*([folder.page(name), folder.picture(name)] if folder.images else []), *images, *truth]

    def _sizes(self, record: ScanRecord) -> dict[str, int]:
        """The sizes of a scan's files, which show if a power cut has left one shorter than it was written."""
        paths = [*self._files(record), *(self.folder.reconstruction(record.name, one) for one in record.channels)]
        return {path.relative_to(self.folder.path).as_posix(): path.stat().st_size for path in paths if path.exists()}

    def _score(self, record: ScanRecord, key: str) -> None:
        with as_fault_of(record.name):
            examination = examine_raw(self.scorer, record, self.folder) if self.register else self._examine(record)
            seen = examination.result.scan
            examination = replace(examination, result=self.folder.form.at_file_size(examination.result))
        result = self._reported(examination.result)
        evaluator = Evaluator(self.scorer.run.reader, examination, seen) if self.folder.kind == "evaluation" else None
        entry = write_findings(self.folder, result, examination, evaluator)
        if self.folder.images:
            self._write_reconstruction(result, seen)
            self.present(result)
        write_json(self.folder.entry(record.name), entry | {"key": key, "sizes": self._sizes(record)}, durable=False)

    def _reported(self, result: ScanResult) -> ScanResult:
        """`result` as others may see it: without local paths, or verdicts that the run's controls cannot support."""
        findings = dict(result.findings)
        notes = tuple(without_folders(without_identity(note, result.record)) for note in result.notes)
        if not self.scorer.run.claims_rate:
            findings = {name: replace(one, verdict=one.verdict.withheld()) for name, one in findings.items()}
        return replace(result, findings=findings, notes=notes)

    def _write_reconstruction(self, result: ScanResult, seen: Scan) -> None:
        """Write the model's reconstruction, if it makes one, in the units of the input files."""
        scan, own = result.scan, (finding for name, finding in result.findings.items() if name not in TRIVIAL_BASELINES)
        if (rebuilt := next((finding.expected for finding in own if finding.expected is not None), None)) is None:
            return
        paths = [self.folder.reconstruction(scan.name, channel) for channel in result.record.channels]
        restored = [
            (image * one.unit + one.offset) * seen.mask for image, one in zip(rebuilt, seen.scalings, strict=True)
        ]
        self.folder.form.write_images(paths, restored, scan)

    def _examine(self, record: ScanRecord) -> Examination:
        run = self.scorer.run
        record = run.reference.adopt(record)
        scan = read_filled(run.reader, run.reference, record)
        findings = self.scorer.find(scan, run.reader.tissue(record, scan))
        labels = run.reader.labels(record, scan)
        notes = (*gap_notes(scan), *registration_warnings(next(iter(record.channels.values()))))
        if run.config.evaluation.allow_unlike:
            changed = run.reader.exclude_regions or scan.gaps
            notes += tuple(run.reference.faults(record, run.reader.whole.scan(record) if changed else scan))
        return Examination(
            ScanResult(record, as_acquired(scan), findings, labels.lesion if labels else None, notes),
            labels,
            sides(findings, run.reference),
        )
