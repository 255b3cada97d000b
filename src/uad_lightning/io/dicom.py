"""The series in a DICOM folder, from the headers that pydicom reads. `FOLDER#3` names series 3 of a folder.

The tags that identify a patient are read only to tell patients apart, and to keep them out of names and messages.
"""

import os
import re
import threading
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.io.files import digest

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
MIN_IMAGES = 4
"""A series with fewer is a localiser or a screenshot."""
FILES_TRIED = 50
SAME_PLACE_MM = 0.05
DAY = 24 * 3600
DELAYS = (-600, 6 * 3600)
"""The seconds by which a scan can follow its injection. Beyond them, a clock is wrong or was anonymised."""

_CHOICE = re.compile(r"(.+)#(\d+(?:\.\d+)?)")
_PATIENT = ("PatientName", "PatientID", "PatientBirthDate")
_IDENTIFYING = (*_PATIENT, "OtherPatientIDs", "AccessionNumber", "StudyDate", "SeriesInstanceUID", "StudyInstanceUID")
_TAGS = (
    *_IDENTIFYING,
    *("PatientIdentityRemoved", "SeriesNumber", "SeriesDescription", "ProtocolName", "Modality", "StudyTime"),
    *("SOPInstanceUID", "ImageType", "EchoNumbers", "Rows", "NumberOfFrames", "NumberOfSlices", "NumberOfTimeSlices"),
    *("ImagePositionPatient", "ImageOrientationPatient", "AcquisitionTime", "CorrectedImage", "ContrastBolusAgent"),
    *("RadiopharmaceuticalInformationSequence", "SeriesTime", "FrameReferenceTime", "ActualFrameDuration"),
    *("InstanceNumber", "Columns", "OtherPatientNames", "PatientBirthName", "DecayCorrection", "DecayCorrected"),
)
_DEFLATED = "1.2.840.10008.1.2.1.99"
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "å": "aa", "ø": "oe"})
_READING = threading.Lock()
"""Python's warning filters are shared by all threads."""


@dataclass(frozen=True)
class Slice:
    """One file. `depth` is its place along the slices' normal in mm, and `time` the second of the day it began at.

    `number` is its instance number. `reference` and `duration` are its PET frame's time and length, in milliseconds.
    """

    path: Path
    depth: float | None
    time: float | None
    number: float | None
    reference: float | None
    duration: float | None


@dataclass(frozen=True, eq=False)
class Series:
    """The files of one acquisition, and the header of the first."""

    slices: Sequence[Slice]
    _header: Any = field(repr=False)

    def tag(self, name: str) -> str:
        return _text(self._header, name)

    def count(self, name: str) -> int:
        return int(text) if (text := self.tag(name)).isdecimal() else 0

    @property
    def images(self) -> int:
        return len(self.slices) * max(self.count("NumberOfFrames"), 1)

    @property
    def is_scan(self) -> bool:
        return self.images >= MIN_IMAGES and "LOCALIZER" not in self.tag("ImageType")

    @property
    def uncorrected(self) -> bool:
        """Whether it is PET whose list of corrections lacks that for attenuation."""
        return self.tag("Modality") == "PT" and "ATTN" not in (self.tag("CorrectedImage") or "ATTN")

    @property
    def deflated(self) -> bool:
        return self._header.file_meta.get("TransferSyntaxUID") == _DEFLATED

    @property
    def patient(self) -> tuple[str, ...]:
        return tuple(map(self.tag, _PATIENT))

    @property
    def description(self) -> str:
        """It is typed by hand, so it may name the patient."""
        text = self.tag("SeriesDescription") or self.tag("ProtocolName")
        return " ".join(word for word in re.findall(r"[^\W_]+", text) if not self.identifies(word))

    @property
    def tracer(self) -> str:
        return _text(self._dose, "Radiopharmaceutical")

    @property
    def decay(self) -> dict[str, Any]:
        """As fields of a sidecar. Without the flag of classic or of enhanced PET, the list of corrections tells."""
        flag = self.tag("DecayCorrection") or self.tag("DecayCorrected")
        corrected = flag not in ("NONE", "NO") if flag else "DECY" in (self.tag("CorrectedImage") or "DECY")
        return {"ImageDecayCorrected": corrected, "RadionuclideHalfLife": _number(self._dose, "RadionuclideHalfLife")}

    @property
    def delay(self) -> float | None:
        """The seconds from the injection of the tracer to the first frame."""
        stamp = _text(self._dose, "RadiopharmaceuticalStartDateTime")[8:14]
        injection = _seconds(_text(self._dose, "RadiopharmaceuticalStartTime") or stamp)
        if injection is None or (start := self._start) is None:
            return None
        delay = _elapsed(injection, start) + min(self.since_start(one) or 0 for one in self.slices)
        return delay if DELAYS[0] <= delay <= DELAYS[1] else None

    def since_start(self, one: Slice) -> float | None:
        """The seconds by which it was acquired after the series' first file."""
        return None if one.time is None or self._start is None else _elapsed(self._start, one.time)

    @cached_property
    def _start(self) -> float | None:
        return _seconds(self.tag("SeriesTime")) if (time := self.slices[0].time) is None else time

    @property
    def _dose(self) -> Any:
        return next(iter(self._header.get("RadiopharmaceuticalInformationSequence") or ()), {})

    def identifies(self, text: str) -> bool:
        """Whether `text`, such as a folder's name, holds the patient's name, number or dates."""
        if self.tag("PatientIdentityRemoved") == "YES":
            return False
        words = _words(text)
        names = " ".join(map(self.tag, ("PatientName", "OtherPatientNames", "PatientBirthName"))).casefold()
        secrets = _words(f"{names} {names.translate(_UMLAUTS)}")
        secrets += ["".join(_words(self.tag(name))).lstrip("0") for name in _IDENTIFYING]
        for date in map(self.tag, ("PatientBirthDate", "StudyDate")):
            month, day = date[4:6], date[6:]
            secrets += [
                one
                for year in (date[:4], date[2:4])
                for one in (year + month + day, day + month + year, month + day + year)
            ]
        return any(one in "".join(words) if len(one) > 3 else len(one) > 1 and one in words for one in secrets)

    def pseudonym(self, uid: str = "SeriesInstanceUID") -> str:
        """A name that stays the same from one command to the next, and that tells nothing."""
        return f"dicom-{digest([self.tag(uid), self.tag('EchoNumbers') if uid.startswith('Series') else ''])[:8]}"

    def __str__(self) -> str:
        flaw = "not corrected for attenuation" if self.uncorrected else ""
        return ", ".join(filter(None, [self.tag("Modality"), self.description, flaw, f"{self.images} images"]))


def split_choice(path: Path) -> tuple[Path, str | None]:
    """The folder, and the series chosen after a `#`."""
    match = _CHOICE.fullmatch(str(path))
    return (Path(match[1]), match[2]) if match and not os.path.lexists(path) else (path, None)


def holds_dicom(path: Path) -> bool:
    """Whether `path` is a DICOM file, or a folder with one among its first files."""
    source = split_choice(path)[0]
    with suppress(OSError, ValueError):
        return first_dicom(source) is not None if source.is_dir() else _is_dicom(source)
    return False


def first_dicom(folder: Path) -> Path | None:
    """It is sought among the first files only, as the folder may be a large tree of other things."""
    return next(filter(_is_dicom, islice(_files(folder), FILES_TRIED)), None)


def find_series(path: Path) -> Series:
    """The one series that `path` names: that of a file, the only one of a folder, or the one chosen."""
    source, choice = split_choice(path)
    if not source.is_dir():
        source.stat()
        beside = series_among([file for file in sorted(source.parent.iterdir()) if file.is_file()])
        own = [series for series in beside if any(one.path == source for one in series.slices)]
        if not own:  # It may be the second copy of an image.
            uids = [series.tag("SeriesInstanceUID") for series in series_among([source])]
            own = [series for series in beside if series.tag("SeriesInstanceUID") in uids]
        if not own:
            raise UserError(f"{path} holds no DICOM image. Give the folder that holds the scan's series.")
        return own[0]
    found = labelled(series_in(source))
    if not found:
        raise UserError(f"{path} is a folder with no DICOM images. Give the folder of a series, or an image file.")
    scans = {label: series for label, series in found.items() if series.is_scan} or found
    if choice in found or (choice is None and len(scans) == 1):
        return found[choice or next(iter(scans))]
    fault = f"has no series {choice}" if choice else f"holds {len(scans)} series"
    patients = len({series.patient for series in scans.values()})
    fault += f", of {patients} patients" if patients > 1 else ""
    listed = "; ".join(f"#{label} ({series})" for label, series in scans.items())
    raise UserError(f"{path} {fault}. Choose one by adding its number to the folder, as in FOLDER#N: {listed}.")


def labelled(found: Sequence[Series]) -> Mapping[str, Series]:
    """By their numbers. Those that share one, as echoes or the series of two studies do, become 3.1 and 3.2."""
    by_number = defaultdict(list)
    for series in sorted(found, key=_order):
        by_number[series.count("SeriesNumber")].append(series)
    return {
        f"{number}.{index}" if len(group) > 1 else str(number): series
        for number, group in sorted(by_number.items())
        for index, series in enumerate(group, start=1)
    }


def series_in(folder: Path) -> Sequence[Series]:
    """Those in `folder` and below it."""
    return series_among(list(_files(folder)))


def series_among(files: Sequence[Path]) -> Sequence[Series]:
    states = tuple((file, (state := file.stat()).st_size, state.st_mtime_ns) for file in files)
    with quietly():
        return _group(states)


@contextmanager
def quietly() -> Iterator[None]:
    """For all reading by pydicom, whose warnings quote the values of tags."""
    with _READING, warnings.catch_warnings(action="ignore"):
        yield


def slice_places(series: Series) -> list[int] | None:
    """The place of each file in the stack of slices, or `None` unless each is one slice with a position."""
    depths = np.array([one.depth for one in series.slices], float)
    if np.isnan(depths).any() or series.count("NumberOfFrames") > 1:
        return None
    ordered = np.sort(depths)
    return np.searchsorted(ordered[1:][np.diff(ordered) > SAME_PLACE_MM], depths, side="right").tolist()


def missing_slices(series: Series) -> str | None:
    """What the headers show to be missing, if anything. Slices lost from either end of an MRI leave no trace."""
    if (places := slice_places(series)) is None:
        return None
    steps = np.diff(np.sort(np.array([one.depth for one in series.slices])))
    if (steps := steps[steps > SAME_PLACE_MM]).size and steps.max() > 1.4 * steps.min():
        return f"its slices are {steps.min():.3g} mm apart, but there is a gap of {steps.max():.3g} mm"
    slices, frames = max(places) + 1, max(Counter(places).values())
    # A series that was averaged or cropped afterwards may keep the counts of its source.
    if series.tag("Modality") == "PT" and "DERIVED" not in series.tag("ImageType"):
        slices, frames = max(slices, series.count("NumberOfSlices")), max(frames, series.count("NumberOfTimeSlices"))
    return f"it has {len(places)} of its {slices * frames} images" if len(places) < slices * frames else None


@lru_cache(maxsize=512)
def _group(states: tuple[tuple[Path, int, int], ...]) -> list[Series]:
    """It is remembered for as long as the files keep their sizes and dates. A second copy of an image is left out.

    A picture of another size or in another plane, as shows where a reformat lies, counts as a series of its own.
    """
    headers: dict[object, Any] = {}
    slices: dict[object, dict[object, Slice]] = defaultdict(dict)
    for path, *_ in states:
        if (header := _header(path)) is not None and "Rows" in header:
            names = ("SeriesInstanceUID", "SeriesNumber", "EchoNumbers", "ImageType", "Rows", "Columns", *_PATIENT)
            normal = _normal(header)
            key = (*(_text(header, name) for name in names), None if normal is None else np.abs(normal).argmax())
            headers.setdefault(key, header)
            numbers = (
                _number(header, name) for name in ("InstanceNumber", "FrameReferenceTime", "ActualFrameDuration")
            )
            one = Slice(path, _depth(header, normal), _seconds(_text(header, "AcquisitionTime")), *numbers)
            slices[key].setdefault((_text(header, "SOPInstanceUID") or path, one.depth, one.time, one.reference), one)
    return [Series(list(slices[key].values()), header) for key, header in headers.items()]


def _header(path: Path) -> Any:
    """`None` for any other file."""
    import pydicom

    with suppress(Exception):
        bare = path.suffix.lower() in DICOM_SUFFIXES
        header = pydicom.dcmread(path, stop_before_pixels=True, force=bare, specific_tags=list(_TAGS))
        list(header.iterall())  # Values are decoded on first use.
        return header
    return None


def _is_dicom(path: Path) -> bool:
    from pydicom.misc import is_dicom

    return path.suffix.lower() in DICOM_SUFFIXES or (path.is_file() and is_dicom(path))


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names) if name[0] != "."))


def _order(series: Series) -> list[str]:
    return list(map(series.tag, ("StudyDate", "StudyTime", "SeriesInstanceUID", "EchoNumbers", "ImageType")))


def _text(header: Any, name: str) -> str:
    return "" if (value := header.get(name)) is None else str(value).strip()


def _words(text: str) -> list[str]:
    plain = "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))
    return re.findall(r"[^\W\d_]+|\d+", plain)


def _number(header: Any, name: str) -> float | None:
    with suppress(ValueError):
        return float(_text(header, name))
    return None


def _normal(header: Any) -> np.ndarray | None:
    with suppress(AttributeError, TypeError, ValueError):
        return np.cross(*np.array(header.ImageOrientationPatient, float).reshape(2, 3))
    return None


def _depth(header: Any, normal: np.ndarray | None) -> float | None:
    with suppress(AttributeError, TypeError, ValueError):
        return None if normal is None else float(normal @ np.array(header.ImagePositionPatient, float))
    return None


def _elapsed(earlier: float, later: float) -> float:
    """Between two seconds of the day. The clock may pass midnight, and the result may be negative."""
    return (later - earlier + DAY / 2) % DAY - DAY / 2


def _seconds(time: str) -> float | None:
    match = re.fullmatch(r"(\d\d):?(\d\d):?(\d\d(?:\.\d*)?)?", time)
    return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3] or 0) if match else None
