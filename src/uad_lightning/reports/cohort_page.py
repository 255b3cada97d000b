"""The cohort page: counts, metrics, the scans that have no result, and the others, worst first."""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from uad_lightning.io.files import write_text
from uad_lightning.io.stored import EVALUATION_FOLDERS
from uad_lightning.reports.pages import PAGE, page_script, render
from uad_lightning.reports.pictures import colour_bar
from uad_lightning.reports.provenance import model_title, rate_note
from uad_lightning.scoring.evaluations import scan_name
from uad_lightning.scoring.results import Results, ResultsFolder
from uad_lightning.scoring.scorer import Scorer

MAX_EMBEDDED = 100
"""The page holds the pictures of the worst scans. A browser loads the others from the folder when they are seen."""
STATES = {True: "flagged", False: "unflagged", None: "undecided"}
VOXEL_TITLES = {
    "auroc": "AU ROC",
    "auroc30": "AU ROC 30",
    "aupr": "AU PR",
    "prevalence": "Prevalence",
    "aupro": "AU PRO",
    "aupro30": "AU PRO 30",
    "best_dice": "Best Dice (oracle)",
}
DATASET_TITLES = {"dataset_dice": "Dice at one threshold (oracle)"}
THRESHOLD_TITLES = {
    "controls_flagged": "Controls flagged",
    "patients_flagged": "Patients flagged",
    "dice": "Dice",
    "hd95_mm": "HD95 (mm)",
    "volume_error": "Volume error",
    "false_clusters": "False clusters per scan",
}
LESION_TITLES = {
    "lesion_f1": "Lesion F1",
    "lesion_precision": "Clusters on lesions",
    "lesion_sensitivity": "Lesions found",
}
SIZE_TITLES = {"small_found": "Found, under 0.1 mL", "medium_found": "0.1 to 1 mL", "large_found": "1 mL or more"}
LOAD_TITLES = {"aupr": "AU PR", **DATASET_TITLES, "dice": "Dice", "lesion_f1": "Lesion F1"}
ALARM_SCOPES = {"site": "Site", "age_band": "Age", "sex": "Sex"}
SCAN_TITLES = {"scan_auroc": "Scan AU ROC"}
POOLED_TITLES = VOXEL_TITLES | SCAN_TITLES
FIDELITY_TITLES = {"psnr": "PSNR (dB)", "ssim": "SSIM"}


@dataclass(frozen=True)
class Source:
    """What the page says of whatever made the maps of its main `detector`. A `note` says why there is no threshold."""

    model: str
    channels: Sequence[str]
    detector: str
    scale: tuple[float, float]
    rate: float
    note: str | None
    about_rate: str | None
    claims_rate: bool
    unmapped: Sequence[str] = ()
    held_out: bool = True


def write_cohort_page(scorer: Scorer, results: Results, folder: ResultsFolder) -> None:
    run, main = scorer.run, scorer.names[0]
    source = Source(
        model=model_title(scorer),
        channels=scorer.channels,
        detector=main,
        scale=scorer.scales[main],
        rate=run.config.evaluation.false_alarm_rate,
        note=scorer.note,
        about_rate=rate_note(run),
        claims_rate=run.claims_rate,
        unmapped=[name for name in scorer.names if name not in scorer.mapped],
        held_out=run.holds_out,
    )
    write_page_of(source, results, folder)


def write_page_of(source: Source, results: Results, folder: ResultsFolder) -> None:
    scans = _worst_first(source.detector, results, folder)

    def summary(*scopes: str) -> list[dict[str, Any]]:
        rows = results.summary if folder.kind == "evaluation" else []
        return [row for scope in scopes for row in rows if row["scope"] == scope]

    page = render(
        "cohort.html",
        **asdict(source),
        linked=folder.images,
        from_training=folder.path.name == EVALUATION_FOLDERS["val"],
        scans=scans,
        unscored=[row | {"name": scan_name(row)} for row in results.unscored],
        counts=Counter(scan["state"] for scan in scans),
        colours=colour_bar(),
        pictures=folder.form.pictures,
        summary=summary("overall", "site"),
        by_label=summary("label", "label_site"),
        pooled=summary("pooled", "pooled_defect"),
        scan_titles=SCAN_TITLES,
        pooled_titles=POOLED_TITLES,
        voxel_titles=VOXEL_TITLES,
        dataset_titles=DATASET_TITLES,
        lesion_titles=LESION_TITLES | ({} if folder.form.pictures else SIZE_TITLES),
        load_titles=LOAD_TITLES,
        by_load=[row for row in summary("lesion_load") if row["detector"] == source.detector],
        alarms=[row for row in summary(*ALARM_SCOPES) if row["detector"] == source.detector and row["controls"]],
        alarm_scopes=ALARM_SCOPES,
        fidelity_titles=FIDELITY_TITLES | ({} if folder.form.pictures else {"healthiness": "Healthiness"}),
        threshold_titles=THRESHOLD_TITLES,
        **page_script("cohort.js"),
    )
    write_text(folder.path / PAGE, page)


def _worst_first(detector: str, results: Results, folder: ResultsFolder) -> list[dict[str, Any]]:
    """By the scan score, as all the scans above every calibration control share one p-value."""

    def link(path: Path) -> str:
        return quote(path.relative_to(folder.path).as_posix())

    regions = {scan_name(row): row.get("region") for row in reversed(results.clusters) if row["detector"] == detector}
    rows = sorted((row for row in results.rows if row["detector"] == detector), key=lambda row: -row["scan_score"])
    scans = []
    for place, row in enumerate(rows):
        name, picture = scan_name(row), None
        if folder.images and (path := folder.picture(name)).exists():
            embedded = place < MAX_EMBEDDED
            picture = (
                f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}" if embedded else link(path)
            )
        shown = {"name": name, "link": link(folder.page(name)), "picture": picture, "state": STATES[row["flagged"]]}
        found = {"region": regions.get(name), "warnings": results.warnings.get(name, ())}
        scans.append(dict.fromkeys(("volume_ml", "side", "aupr", "dice")) | row | shown | found)
    return scans
