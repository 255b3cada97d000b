"""One scan's page: its verdict, its clusters, a viewer, and where it all came from."""

import os
import time
from datetime import date
from importlib.metadata import version
from pathlib import Path

import numpy as np

from uad_lightning.core.findings import ScanResult
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import ScanRecord
from uad_lightning.io.dicom import find_series
from uad_lightning.io.files import write_text
from uad_lightning.io.images import is_dicom_path
from uad_lightning.io.pseudonyms import without_identity
from uad_lightning.reports.pages import page_script, render
from uad_lightning.reports.volumes import pack_volumes

PRINTED_CLUSTERS = 6


def write_patient_page(
    path: Path, result: ScanResult, model: str, cohort_link: str, about_rate: str | None = None
) -> None:
    """Write a page that needs no other file. `cohort_link` is a URL, relative to `path`."""
    page = render(
        "patient.html",
        result=result,
        model=model,
        cohort_link=cohort_link,
        about_rate=about_rate,
        grid=result.scan.grid,
        tilt=_tilt_degrees(result.scan.grid),
        printed=PRINTED_CLUSTERS,
        date=_today(),
        sources={channel: _source(file, result.record) for channel, file in result.record.channels.items()},
        version=version("uad_lightning"),
        volumes=pack_volumes(result),
        **page_script("viewer.js"),
    )
    write_text(path, page)


def _today() -> date:
    """`SOURCE_DATE_EPOCH` is the usual way to ask for outputs that are the same byte for byte on any day."""
    epoch = os.environ.get("SOURCE_DATE_EPOCH", "")
    return date(*(time.gmtime(int(epoch)) if epoch.isdecimal() else time.localtime())[:3])


def _source(file: Path, record: ScanRecord) -> str:
    """Archives name their exports after the patient, so a series goes by its number."""
    if is_dicom_path(file):
        return f"DICOM series {find_series(file).tag('SeriesNumber')}".strip()
    return Path(without_identity(str(file), record)).name


def _tilt_degrees(grid: Grid) -> int:
    """The largest angle between an axis of the grid and its anatomical direction."""
    cosines = np.diag(grid.affine[2::-1, :3]) / grid.voxel_size
    return round(float(np.degrees(np.arccos(np.clip(cosines.min(), -1, 1)))))
