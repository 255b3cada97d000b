"""The groups of scans that results are divided by: patients by their lesions' volume, controls by age and sex."""

import math
from bisect import bisect_right

from uad_lightning.cohort.columns import is_blank
from uad_lightning.core.records import ScanRecord

STRATA = ("lesion_load", "age_band", "sex")
LOADS = {0: "0 to 1 mL", 1: "1 to 10 mL", 10: "10 to 50 mL", 50: "50 mL or more"}
AGES = {0: "0 to 19", 20: "20 to 39", 40: "40 to 59", 60: "60 to 79", 80: "80 or more"}
"""Each band, by its lowest value. The names sort as the bands do."""
_SEXES = dict.fromkeys(("man", "men", "males", "boy", "h", "homme", "masculin", "männlich"), "M")
_SEXES |= dict.fromkeys(("woman", "women", "females", "girl", "w", "femme", "féminin", "weiblich"), "F")
_UNKNOWN = ("u", "unknown", "?")


def strata_of(record: ScanRecord | None, lesion_ml: float | None) -> dict[str, str]:
    """Those of the `STRATA` that a scan is known to be in. A code for the sex, such as 1 or 2, stays a code."""
    strata = {}
    if lesion_ml and not math.isnan(lesion_ml):
        strata["lesion_load"] = _band(lesion_ml, LOADS)
    if record and record.group == "control":
        if record.age is not None:
            strata["age_band"] = _band(record.age, AGES)
        if record.sex and not is_blank(word := record.sex.casefold().removesuffix(".0")) and word not in _UNKNOWN:
            strata["sex"] = _SEXES.get(word, word.upper() if len(word) == 1 else word)
    return strata


def _band(value: float, bands: dict[int, str]) -> str:
    return list(bands.values())[bisect_right(list(bands), value) - 1]
