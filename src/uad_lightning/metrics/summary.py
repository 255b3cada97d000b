"""Means and deviations of per-scan values, overall and per site."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from uad_lightning.metrics.scans import scan_auroc

Row = Mapping[str, object]


def summarise(rows: Sequence[Row], columns: Sequence[str], counted: Sequence[str] = ()) -> list[dict[str, object]]:
    """Summarise per-scan `rows`, which hold `detector`, `site` and the `columns`. `None` and NaN are undefined.

    Each detector, in the order first seen, gets an overall row, then a row for each site that has a defined value.
    A row holds `detector`, `scope` ("overall" or "site"), `site`, `scans` (those with a defined value in the first
    column), and `<column>_mean` and `<column>_std` over the scans where that column is defined. Each of the
    `counted` columns also gets their number, as `<column>_scans`.
    Where `rows` hold `scan_score` and `group`, `scan_auroc_mean` is the AU ROC of patients against controls.
    """
    summary = []
    for detector in dict.fromkeys(row["detector"] for row in rows):
        scans = [row for row in rows if row["detector"] == detector]
        for site, group in [(None, scans), *by_site(scans, columns).items()]:
            line = {
                "detector": detector,
                "scope": "overall" if site is None else "site",
                "site": site,
                "scans": len(_defined(group, columns[0])) if columns else 0,
            }
            for column in columns:
                line[f"{column}_mean"], line[f"{column}_std"] = mean(group, column), _deviation(group, column)
                if column in counted:
                    line[f"{column}_scans"] = len(_defined(group, column))
            if "scan_score" in rows[0]:
                line["scan_auroc_mean"] = _scan_auroc(group)
            summary.append(line)
    return summary


def by_site(rows: Sequence[Row], columns: Sequence[str]) -> dict[str, list[Row]]:
    """The rows of each site, in alphabetical order, that has a defined value in any of `columns`."""
    sites: dict[str, list[Row]] = {}
    for row in rows:
        if row.get("site") is not None:
            sites.setdefault(str(row["site"]), []).append(row)
    return {site: sites[site] for site in sorted(sites) if any(_defined(sites[site], name).size for name in columns)}


def mean(rows: Sequence[Row], column: str) -> float:
    """The mean of `column` where it is defined, or NaN if that is nowhere."""
    values = _defined(rows, column)
    return float(values.mean()) if values.size else math.nan


def _scan_auroc(rows: Sequence[Row]) -> float:
    patients, controls = ([row for row in rows if row.get("group") == group] for group in ("patient", "control"))
    return scan_auroc(_defined(patients, "scan_score"), _defined(controls, "scan_score"))


def _deviation(rows: Sequence[Row], column: str) -> float:
    """The sample standard deviation (ddof = 1). It needs two values, and none infinite, as a perfect PSNR is."""
    values = _defined(rows, column)
    return float(values.std(ddof=1)) if values.size > 1 and np.isfinite(values).all() else math.nan


def _defined(rows: Sequence[Row], column: str) -> np.ndarray:
    values = np.array([row.get(column) for row in rows], dtype=np.float64)
    return values[~np.isnan(values)]
