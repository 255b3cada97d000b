"""The evaluation's page: metrics, and each scan's maps on one colour scale."""

from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from uad_lightning.core.files import write_text
from uad_lightning.core.records import ScanRecord
from uad_lightning.pipeline.evaluation import Evaluation, Evaluator
from uad_lightning.reports.pictures import data_uri, overlay

MAX_PICTURED = {"patients": 60, "controls": 6}
METRIC_TITLES = {
    "auroc": "AU ROC",
    "auroc30": "AU ROC 30",
    "aupr": "AU PR",
    "prevalence": "Prevalence",
    "aupro": "AU PRO",
    "aupro30": "AU PRO 30",
    "best_dice": "Best Dice (oracle)",
}

_PAGES = Environment(loader=PackageLoader("uad_lightning.reports"), autoescape=True, undefined=StrictUndefined)
_PAGES.filters["figure"] = lambda value: f"{value:.3f}" if np.isfinite(value) else "n/a"
_PAGES.filters["data_uri"] = data_uri


@dataclass(frozen=True)
class Card:
    """One scan's pictures, by caption."""

    record: ScanRecord
    pictures: dict[str, Image.Image]


def draw_cards(evaluator: Evaluator) -> list[Card]:
    """Patients, then a few controls. A detector's colour scale comes from the controls, where there are any."""
    controls = [i for i, record in enumerate(evaluator.records) if record.group == "control"]
    patients = [i for i, record in enumerate(evaluator.records) if record.group != "control"]
    references = [evaluator.preview(i).quantiles for i in (controls or patients)[: MAX_PICTURED["patients"]]]
    scales = {name: tuple(np.median([one[name] for one in references], axis=0)) for name in evaluator.scorer.names}
    size = evaluator.scorer.run.grid.voxel_size[1:]
    cards = []
    for preview in map(evaluator.preview, patients[: MAX_PICTURED["patients"]] + controls[: MAX_PICTURED["controls"]]):
        maps = {
            name: overlay(preview.image, size, s, scales[name], preview.lesion) for name, s in preview.scores.items()
        }
        cards.append(Card(preview.record, {"the scan": overlay(preview.image, size), **maps}))
    return cards


def write_report(evaluator: Evaluator, evaluation: Evaluation, cards: list[Card]) -> None:
    page = _PAGES.get_template("cohort.html").render(
        model=evaluator.scorer.run.config.model.kind.__name__,
        channels=evaluator.scorer.run.channels,
        scans=len(evaluator.records),
        has_controls=any(record.group == "control" for record in evaluator.records),
        titles=METRIC_TITLES,
        summary=[row for row in evaluation.summary if row["scans"]],
        rows=[row for row in evaluation.rows if np.isfinite(row["auroc"])],
        cards=cards,
    )
    write_text(evaluation.folder / "report.html", page)
