"""DICOM, NRRD and MetaImage as NIfTI images in memory, by dcm2niix (Li et al. 2016) and SimpleITK."""

import io
import json
import os
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import from_matvec

from uad_lightning.core.errors import UserError
from uad_lightning.io.dicom import MIN_IMAGES, Series, Slice, find_series, missing_slices, quietly, slice_places
from uad_lightning.io.dicom_frames import frames_of, timing_of
from uad_lightning.io.frames import Timing

ITK_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
SCANNER_SPACE = 1

_EXPORT = "Export the whole series again."
_MIXED = "mixes images of several sizes, orientations or kinds. Export one volume as a series."
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


def from_itk(path: Path, max_voxels: int) -> nib.Nifti2Image:
    """An NRRD or MetaImage file. Whatever space it states, ITK gives it in LPS."""
    import SimpleITK

    path.stat()
    reader: Any = SimpleITK.ImageFileReader()
    reader.SetImageIO(ITK_READERS[path.suffix.lower()])
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        if reader.GetDimension() != 3 or reader.GetNumberOfComponents() > 1:
            raise UserError(f"{path} is not one 3D volume with one number in each voxel. Save a single volume.")
        if reader.GetImageIO() == "NrrdImageIO" and not reader.HasMetaDataKey("NRRD_space"):
            raise UserError(f"{path} has no orientation: without a space, left and right are unknown. Save it again.")
        if np.prod(reader.GetSize(), dtype=float) > max_voxels:
            raise UserError(f"{path} claims more than the {max_voxels:,} voxels allowed. Crop or downsample it.")
        image = reader.Execute()
    except RuntimeError as error:  # Its message names files of ITK's own source.
        raise ValueError("ITK cannot read its header or its voxels") from error
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    data = SimpleITK.GetArrayFromImage(image).T
    converted = nib.Nifti2Image(data, None, dtype=data.dtype)
    converted.set_sform(_LPS_TO_RAS @ from_matvec(axes, image.GetOrigin()), SCANNER_SPACE)
    return converted


def from_dicom(path: Path) -> tuple[nib.Nifti1Image, Timing | None]:
    """The series that `path` names, and the timing of its frames. A process converts each series once."""
    series = find_series(path)
    try:
        content, timing = _conversions(os.getpid()).of(series)
    except UserError as error:
        raise UserError(f"{path} {error}") from error
    return nib.Nifti1Image.from_bytes(content), timing and timing.starting(series.delay)


class _Conversions:
    """They are kept in one file with no name, so that no scan stays on the disk however the process ends."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._locks: dict[object, threading.Lock] = defaultdict(threading.Lock)
        self._places: dict[object, tuple[int, int, Timing | None]] = {}

    def of(self, series: Series) -> tuple[bytes, Timing | None]:
        key = tuple((one.path, (state := one.path.stat()).st_size, state.st_mtime_ns) for one in series.slices)
        with self._locks[key]:
            if key not in self._places:
                content, timing = _convert(series)
                with self._lock:
                    self._places[key] = self._file.seek(0, io.SEEK_END), self._file.write(content), timing
                    self._file.flush()
        start, size, timing = self._places[key]
        with self._lock:
            self._file.seek(start)
            return self._file.read(size), timing


@cache
def _conversions(process: int) -> _Conversions:
    """A forked process must not share its parent's place in the file."""
    return _Conversions()


def _convert(series: Series) -> tuple[bytes, Timing | None]:
    if missing := missing_slices(series):
        raise UserError(f"has missing slices: {missing}. {_EXPORT}")
    if not series.tag("ImageOrientationPatient") and series.count("NumberOfFrames") < MIN_IMAGES:
        raise UserError("has no orientation, as in a screenshot, so it is no scan. Give the series as it was acquired.")
    if series.uncorrected:
        raise UserError(
            "is PET that was not corrected for attenuation, so the middle of the brain would seem to take up little. "
            "Give the corrected series, whose name often has AC."
        )
    if len(frames := frames_of(series)) == 1:
        return _run_dcm2niix(series, frames[0])
    images = [nib.Nifti1Image.from_bytes(_run_dcm2niix(series, frame)[0]) for frame in frames]
    if any(one.shape != images[0].shape or not np.allclose(one.affine, images[0].affine, atol=0.1) for one in images):
        raise UserError(_MIXED)
    data = np.stack([np.asarray(one.dataobj, np.float32).T for one in images]).T
    return nib.Nifti1Image(data, None, images[0].header, dtype=np.float32).to_bytes(), timing_of(series, frames)


def _run_dcm2niix(series: Series, slices: Sequence[Slice]) -> tuple[bytes, Timing | None]:
    """What dcm2niix prints may quote tags, so none of it is passed on."""
    import dcm2niix

    with tempfile.TemporaryDirectory() as scratch:
        copies = Path(scratch, "series")
        _copy(replace(series, slices=slices), copies)
        options = ["-g", "i", "-b", "y", "-ba", "y", "-z", "n", "-x", "i", "-f", "scan", "-o", scratch, str(copies)]
        ended = dcm2niix.main(options, capture_output=True)
        files = sorted(file for file in Path(scratch).glob("*.nii") if "_ROI" not in file.name)  # Those are overlays.
        if b"Interslice distance varies" in ended.stdout + ended.stderr:
            raise UserError(f"has missing slices: they are not evenly spaced. {_EXPORT}")
        if len(files) > 1:
            raise UserError(_MIXED)
        if ended.returncode or not files:
            raise UserError(f"is damaged or truncated: dcm2niix ended with status {ended.returncode}. {_EXPORT}")
        content, sidecar = files[0].read_bytes(), files[0].with_suffix(".json").read_bytes()
    if (images := np.prod(nib.Nifti1Image.from_bytes(content).shape[2:], dtype=int)) < len(slices):
        raise UserError(f"has missing slices: only {images} of its {len(slices)} files can be read. {_EXPORT}")
    return content, Timing.of(json.loads(sidecar.decode(errors="replace"), strict=False) | series.decay)


def _copy(series: Series, folder: Path) -> None:
    """dcm2niix reads no deflated file, and stacks slices by their numbers, which an archive may drop or shuffle."""
    import pydicom

    folder.mkdir()
    slices, places, shuffled = series.slices, slice_places(series), False
    if places and len(set(places)) == len(places):
        slices = [slices[index] for index in np.argsort(places)]
        steps = np.diff(np.array([one.number for one in slices], float))
        shuffled = not ((steps > 0).all() or (steps < 0).all())
    for number, one in enumerate(slices, start=1):
        if not (shuffled or series.deflated):
            shutil.copyfile(one.path, folder / f"{number}.dcm")
            continue
        with quietly():
            whole = pydicom.dcmread(one.path, force=True)
            if shuffled:
                whole.InstanceNumber = number
            if series.deflated:
                whole.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
            whole.save_as(folder / f"{number}.dcm")
