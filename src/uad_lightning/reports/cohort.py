"""The pages of an evaluation or prediction: one for each scan, and the cohort page that links them."""

from collections.abc import Sequence

from uad_lightning.core.findings import ScanResult
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.files import atomic
from uad_lightning.reports.cohort_page import write_cohort_page
from uad_lightning.reports.pages import PAGE
from uad_lightning.reports.patient import write_patient_page
from uad_lightning.reports.pictures import preview
from uad_lightning.reports.provenance import model_title, rate_note
from uad_lightning.runs.sharing import Worker
from uad_lightning.scoring.batch import score_scans
from uad_lightning.scoring.refusals import Refusals
from uad_lightning.scoring.results import Results, ResultsFolder
from uad_lightning.scoring.scorer import Scorer


def score_and_report(
    scorer: Scorer,
    records: Sequence[ScanRecord],
    folder: ResultsFolder,
    worker: Worker,
    register: bool = False,
    refusals: Refusals | None = None,
) -> Results:
    """`score_scans`, with a page for each scan. Rank zero then writes the cohort page."""
    title, about_rate = model_title(scorer), rate_note(scorer.run)

    def present(result: ScanResult) -> None:
        write_patient_page(folder.page(result.record.name), result, title, f"../{PAGE}", about_rate)
        with atomic(folder.picture(result.record.name)) as draft:
            preview(result).save(draft, "PNG", compress_level=3)

    results = score_scans(scorer, records, folder, worker, present, register, refusals or {})
    if worker.rank == 0:
        write_cohort_page(scorer, results, folder)
    return results
