"""The one reader and the one writer of volume files. Between them, arrays are in the working orientation."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener
from nibabel.orientations import apply_orientation, axcodes2ornt, inv_ornt_aff, io_orientation, ornt_transform
from nibabel.volumeutils import apply_read_scaling
from numpy.typing import DTypeLike

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import WORKING_AXES, Grid, Volume
from uad_lightning.io.conversion import ITK_READERS, SCANNER_SPACE, from_dicom, from_itk
from uad_lightning.io.dicom import DICOM_SUFFIXES, find_series, holds_dicom, split_choice
from uad_lightning.io.files import atomic, digest, file_digest
from uad_lightning.io.frames import Timing, Window, decay_factors, frame_weights
from uad_lightning.io.sidecars import sidecar_of

IMAGE_FORMATS = ".nii, .nii.gz, .hdr/.img, .mgz, .nrrd or .mha"
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
MAX_VOXELS = 2**30

_PAIR_SUFFIXES = (".hdr", ".img", ".hdr.gz", ".img.gz")
_SUFFIXES = (".nii", ".nii.gz", ".mgz", ".mgh", *_PAIR_SUFFIXES, *ITK_READERS)
_WORKING = axcodes2ornt(WORKING_AXES)
_BEST_GZIP_RATIO = 1032
_PIECE = 2**26
_UNITS_MM = {1: 1000.0, 3: 0.001}
"""NIfTI's codes for metres and microns."""
_EXTENTS_MM = (5, 3000)
_MGH_ORIENTATION_FLAG = slice(28, 30)
_NIFTI1_MAX_SIDE = 2**15 - 1


def is_image_path(text: str) -> bool:
    """Whether `text` ends like the name of a file that `read_volume` takes."""
    return text.lower().endswith(_SUFFIXES)


def is_picture_path(path: str | Path) -> bool:
    """Whether `path` ends like the name of a 2D picture, which `pictures.py` reads."""
    return str(path).lower().endswith(PICTURE_SUFFIXES)


def is_dicom_path(path: Path) -> bool:
    """Whether `path` is read as DICOM: a folder, a series of one, or a file that says so in its name or header."""
    if is_image_path(path.name) or is_picture_path(path):
        return os.path.isdir(path) and holds_dicom(path)  # noqa: PTH112, as Path.is_dir raises on a long name
    return path.suffix.lower() in DICOM_SUFFIXES or os.path.isdir(split_choice(path)[0]) or holds_dicom(path)  # noqa: PTH112


def first_of_series(path: Path) -> Path:
    """One file stands for all the DICOM files of a series. Any other path stands for itself."""
    with suppress(UserError, OSError):
        if path.is_file() and is_dicom_path(path):
            return find_series(path).slices[0].path
    return path


def image_digest(path: Path) -> str:
    """SHA-256 of the file's bytes. It covers all files of a pair or a series, and the timing of a series' frames."""
    with reading(path):
        if is_dicom_path(path):
            return digest(sorted(file_digest(one.path) for one in find_series(path).slices))
        digests = [file_digest(file) for file in _files(path)]
        if path.suffix.lower() in (".nhdr", ".mhd"):
            digests.append(hashlib.sha256(from_itk(path, MAX_VOXELS).to_bytes()).hexdigest())
    if _has_frames(path) and (timing := Timing.of(sidecar_of(path))):
        digests.append(digest(astuple(timing)))
    return digests[0] if len(digests) == 1 else digest(digests)


def read_volume(path: Path, window: Window | None = None) -> Volume:
    """Read one 3D image as C-contiguous float32 `[z, y, x]`, scaled as its header says. NaNs are left in place.

    The frames of a dynamic scan are averaged over time, within `window` if there is one.
    """
    frames = read_frames(path, window)
    weight, mean = next(frames)
    if weight < 1:
        with np.errstate(over="ignore", invalid="ignore"):
            mean = replace(mean, data=sum((share * frame.data for share, frame in frames), weight * mean.data))
    return mean


def read_frames(path: Path, window: Window | None = None) -> Iterator[tuple[float, Volume]]:
    """Each frame that `read_volume` averages, corrected for decay, after its weight. A 3D image is one frame."""
    image, timing, grid, file_grid = _open(path)
    count = math.prod(image.shape[3:])
    weights, factors = frame_weights(path, count, timing, window), decay_factors(path, count, timing)
    with reading(path):
        stored = _stored_voxels(path, image).reshape((*file_grid.shape, count), order="F")
    for index in np.flatnonzero(weights):
        with np.errstate(over="ignore", invalid="ignore"):
            turned = apply_orientation(stored[..., index], _to_working(file_grid))
            scaled = apply_read_scaling(turned, getattr(image.dataobj, "slope", 1), getattr(image.dataobj, "inter", 0))
            data = np.array(scaled, dtype=np.float32, order="C")
            if factors[index] != 1:
                data *= factors[index]
        yield float(weights[index]), Volume(data, grid, file_grid)


def read_timing(path: Path) -> Timing | None:
    """That of a dynamic scan. A single frame has none."""
    image, timing, *_ = _open(path)
    return timing if math.prod(image.shape[3:]) > 1 else None


def require_window(path: Path, window: Window) -> None:
    """Refuse, from its header alone, a scan that `read_volume` could not take within `window`."""
    image, timing, *_ = _open(path)
    frame_weights(path, math.prod(image.shape[3:]), timing, window)


def read_grids(path: Path) -> tuple[Grid, Grid]:
    """The `grid` and the `file_grid` that `read_volume` would give, from the header alone."""
    return _open(path)[2:]


def _open(path: Path) -> tuple[Any, Timing | None, Grid, Grid]:
    with reading(path):
        image, timing = _load(path)
        file_grid = Grid(_volume_shape(path, image.dataobj), *_placement(path, image))
    to_working = _to_working(file_grid)
    shape = tuple(file_grid.shape[axis] for axis in np.argsort(to_working[:, 0]))
    grid = Grid(shape, file_grid.affine @ inv_ornt_aff(to_working, file_grid.shape), file_grid.space)
    return image, timing, grid, file_grid


def _load(path: Path) -> tuple[Any, Timing | None]:
    if is_dicom_path(path):
        return from_dicom(path)
    if is_picture_path(path):
        raise UserError(f"{path} is a 2D picture, but a 3D volume is needed here. Give a {IMAGE_FORMATS} file.")
    for file in _files(path):
        if file.stat().st_size == 0:
            raise UserError(f"{file} is empty (0 bytes), but an image was expected. Copy or download it again.")
    if not is_image_path(path.name):
        raise UserError(f"{path} is not a scan. Give a DICOM folder, or a {IMAGE_FORMATS} file.")
    if path.suffix.lower() in ITK_READERS:
        return from_itk(path, MAX_VOXELS), None
    return nib.load(path), Timing.of(sidecar_of(path))


def _has_frames(path: Path) -> bool:
    """A file that cannot be read has none. Reading it says why."""
    with suppress(Exception):
        image: Any = nib.load(path)
        return math.prod(image.shape[3:]) > 1
    return False


def _to_working(file_grid: Grid) -> np.ndarray:
    return ornt_transform(io_orientation(file_grid.affine), _WORKING)


def read_finite(path: Path, window: Window | None = None) -> Volume:
    volume = read_volume(path, window)
    if not (finite := np.isfinite(volume.data)).all():
        volume.data[~finite] = 0
    return volume


def write_volume(
    path: Path,
    data: np.ndarray,
    grid: Grid,
    file_grid: Grid | None = None,
    dtype: DTypeLike = np.float32,
    step: float | None = None,
) -> None:
    """Write `data` `[z, y, x]`, which lies on `grid`, as .nii or .nii.gz. The same input gives the same bytes.

    The file has the shape, affine and space of `file_grid`, or RAS axes without one.
    Values that are multiples of `step` are stored as the smallest integers that can count them, with a scale.
    """
    if not path.name.endswith((".nii", ".nii.gz")):
        raise UserError(f"{path} cannot be written, as images are saved as NIfTI. End its name in .nii or .nii.gz.")
    if file_grid is None:
        file_grid = Grid(grid.shape[::-1], grid.affine[:, [2, 1, 0, 3]], grid.space)
    stored = apply_orientation(data, ornt_transform(_WORKING, io_orientation(file_grid.affine)))
    if data.shape != grid.shape or stored.shape != file_grid.shape:
        raise ValueError(f"Data {data.shape} does not fit the grid {grid.shape} and file grid {file_grid.shape}.")
    if step:
        lowest = float(stored.min())
        stored = (stored - lowest) / step
        dtype = np.min_scalar_type(round(stored.max()))
    if stored.dtype.kind == "f" and np.issubdtype(dtype, np.integer):
        stored = np.rint(stored)
    kind = nib.Nifti1Image if max(stored.shape) <= _NIFTI1_MAX_SIDE else nib.Nifti2Image
    image = kind(stored.astype(dtype, copy=False), file_grid.affine, dtype=dtype)
    image.set_qform(file_grid.affine, file_grid.space)
    image.set_sform(file_grid.affine, file_grid.space)
    image.header.set_xyzt_units("mm")
    if step:
        image.header.set_slope_inter(step, lowest)
    content = image.to_bytes()
    if path.suffix == ".gz":
        content = isal_zlib.compress(content, 1, wbits=16 + isal_zlib.MAX_WBITS)  # several times quicker than zlib
    with atomic(path) as draft:
        draft.write_bytes(content)


def _files(path: Path) -> list[Path]:
    if not path.name.lower().endswith(_PAIR_SUFFIXES):
        return [path]
    pair = nib.Nifti1Pair.filespec_to_file_map(path)
    return [Path(str(pair[part].filename)) for part in ("header", "image")]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a message for its owner."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except FileNotFoundError as error:
        file = Path(error.filename or path)
        if file.is_symlink():
            raise UserError(f"{file} is a link to a missing file. Fetch it (datalad get) or mend the link.") from error
        raise UserError(f"{file} does not exist. Correct the path or restore the file.") from error
    except Exception as error:  # nibabel and Pillow answer a damaged header with a dozen unrelated types
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"{path} cannot be read ({error.strerror}). Check the path and its permissions.") from error
        raise UserError(
            f"{path} is truncated, damaged or not in the format that its name says ({error}). Copy or convert it again."
        ) from error


def _volume_shape(path: Path, proxy: ArrayProxy) -> tuple[int, ...]:
    """The three spatial sides, if the header describes volumes of real numbers."""
    shape = tuple(map(int, proxy.shape))
    claim = f"{path} has a header that claims {'×'.join(map(str, shape))} voxels"
    if min(shape, default=0) < 1:
        raise UserError(f"{claim}, but each side must be at least 1. Convert the scan again.")
    if math.prod(shape) > MAX_VOXELS:
        raise UserError(f"{claim}, but the limit is {MAX_VOXELS:,}. If that is its true size, crop or downsample it.")
    if proxy.dtype.kind not in "iuf":
        raise UserError(
            f"{path} holds colours or complex numbers, but one real number per voxel was expected. "
            "Save its grey level or magnitude."
        )
    return (*shape, 1, 1)[:3]


def _placement(path: Path, image: Any) -> tuple[np.ndarray, int]:
    """The affine and space code that the header states: the sform, or else the qform. nibabel would invent one."""
    forms = []
    if isinstance(image, nib.Nifti1Pair):
        forms = [form for form in (image.get_sform(coded=True), image.get_qform(coded=True)) if form[1]]
    elif isinstance(image, nib.MGHImage):
        with ImageOpener(str(path)) as file:  # nibabel overwrites the flag as it loads the header
            if any(file.read(_MGH_ORIENTATION_FLAG.stop)[_MGH_ORIENTATION_FLAG]):
                forms = [(image.affine, SCANNER_SPACE)]
    remedy = "Convert the scan again, or check its sides in a viewer and set the right affine as sform and qform."
    if not forms:
        raise UserError(f"{path} has no orientation: without a qform or sform, left and right are unknown. {remedy}")
    if isinstance(image, nib.Nifti1Pair) and not image.header["sform_code"] and image.get_filename():
        with ImageOpener(str(_files(path)[0])) as file:  # nibabel makes a size of 0 into 1, and drops a minus sign
            sizes = type(image.header).from_fileobj(file, check=False)["pixdim"][1:4]
        if any(size <= 0 and side > 1 for size, side in zip(sizes, image.shape, strict=False)):
            raise UserError(
                f"{path} has no sform, and voxel sizes of {sizes.tolist()}, which must be above 0. {remedy}"
            )
    affine, space = forms[0]
    if not np.isfinite(affine).all() or np.isnan(io_orientation(affine)).any():
        raise UserError(f"{path} has no usable orientation: its affine {affine[:3].tolist()} spans no volume. {remedy}")
    if np.linalg.det(affine) * np.linalg.det(np.nan_to_num(forms[-1][0])) < 0:
        raise UserError(
            f"{path} has a qform and an sform of opposite handedness, but they must agree on left and right. {remedy}"
        )
    return _in_millimetres(np.array(affine, dtype=np.float64), image), int(space)


def _in_millimetres(affine: np.ndarray, image: Any) -> np.ndarray:
    """Some converters state a unit at random, so one that would give an absurd field of view is not believed."""
    unit = _UNITS_MM.get(int(image.header["xyzt_units"]) % 8, 1) if isinstance(image, nib.Nifti1Pair) else 1
    extent = unit * max(size * side for size, side in zip(voxel_sizes(affine), image.shape, strict=False))
    return np.diag([unit, unit, unit, 1]) @ affine if unit != 1 and _EXTENTS_MM[0] < extent < _EXTENTS_MM[1] else affine


def _stored_voxels(path: Path, image: Any) -> np.ndarray:
    """The unscaled voxels, flat. Unlike nibabel, this checks the size before allocating and gzip's checksum after."""
    source, proxy = _files(path)[-1], image.dataobj
    if image.get_filename() is None:
        return (proxy if isinstance(proxy, np.ndarray) else proxy.get_unscaled()).ravel(order="F")
    # In a .nii, an offset of 0 means just after the header. nibabel would read the header as the first voxels.
    offset = proxy.offset or (image.header.single_vox_offset if isinstance(image, nib.Nifti1Image) else 0)
    count = math.prod(map(int, proxy.shape))
    needed = offset + count * proxy.dtype.itemsize
    size = source.stat().st_size
    content, zipped = b"", source.suffix.lower() in (".gz", ".mgz")
    if needed <= size * (_BEST_GZIP_RATIO if zipped else 1):
        with igzip.IGzipFile(source) if zipped else source.open("rb") as file:
            # In pieces, as one read would reserve all that the header claims, however little is there.
            content = b"".join(file.read(min(_PIECE, needed - done)) for done in range(0, needed, _PIECE))
            file.read(2**20)  # gzip compares its checksum only on reaching the end
    if len(content) < needed:
        raise UserError(
            f"{source} is truncated: its {size:,} bytes do not hold the {needed:,} that the header claims. "
            "Copy or download it again."
        )
    return np.frombuffer(content, proxy.dtype, count, offset)
