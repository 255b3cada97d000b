"""Reading, resizing and writing 2D pictures.

A picture is a volume of one slice, placed in the world as ITK places it: its top is anterior and its left edge is
towards the right. So in the working orientation its rows and columns are both reversed.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.io.files import atomic
from uad_lightning.io.images import is_picture_path, read_volume, reading

FORMATS = ("PNG", "JPEG", "BMP", "TIFF")
MAX_PIXELS = 2**26
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
"""The weights of red, green and blue in grey (ITU-R 601)."""
MAX_LABELS, SOLID_SIDE = 16, 5
"""Among so few values, one that fills a square of this side is a label and not the soft edge of a mask."""


def read_picture(path: Path) -> np.ndarray:
    """Float32 `[colours, 1, y, x]`, with white at 1. It has three colours only if they differ somewhere."""
    values, white = _values(_open(path))
    return values / np.float32(white)


def read_values(path: Path) -> np.ndarray:
    """Those of a picture or of a volume, whichever the file holds."""
    return read_picture(path) if is_picture_path(path) else read_volume(path).data


def read_picture_mask(path: Path, labelled: bool) -> tuple[np.ndarray, Grid]:
    """Whole numbers `[1, y, x]`. Unless it is `labelled`, a mask that is white on black becomes 1 above half of white.

    That takes in soft edges and JPEG's noise. The labels of a picture with a palette are its indices.
    """
    image = _open(path)
    values = _working(np.asarray(image)) if labelled and image.mode == "P" else _values(image)[0].max(axis=0)
    half = (2**8 if values.max() < 2**8 else 2**16) / 2
    if not labelled and values.max() >= half and not _has_faint_label(values[0], half):
        values = values >= half
    return np.rint(values.astype(np.float32)), Grid.of_picture(*values.shape[1:])


def write_picture(path: Path, image: np.ndarray) -> None:
    """Write `[colours, 1, y, x]`, with white at 1, as an 8-bit PNG."""
    pixels = np.rint(image[:, 0, ::-1, ::-1].clip(0, 1) * 255).astype(np.uint8)
    picture = Image.fromarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))
    with atomic(path) as draft:
        picture.save(draft, "PNG", compress_level=1)


def recolour(image: np.ndarray, colours: int) -> np.ndarray:
    """`[colours, 1, y, x]` from a grey or a colour picture."""
    if len(image) == colours:
        return image
    return image.repeat(3, axis=0) if colours == 3 else np.tensordot(LUMA, image, 1)[None]


def resize(values: np.ndarray, grid: Grid) -> np.ndarray:
    """`[..., y, x]` stretched edge to edge over `grid`. Floats are bilinear and anti-aliased, and the rest nearest."""
    height, width = grid.shape[1:]
    if values.shape[-2:] == (height, width):
        return values
    if values.dtype.kind != "f":
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new)
            for old, new in zip(values.shape[-2:], (height, width), strict=True)
        )
        return values.take(rows, axis=-2).take(columns, axis=-1)
    planes = map(Image.fromarray, values.astype(np.float32, copy=False).reshape(-1, *values.shape[-2:]))
    resized = [np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes]
    return np.stack(resized).reshape(*values.shape[:-2], height, width)


def resize_marks(marks: np.ndarray, grid: Grid) -> np.ndarray:
    """A boolean mask `[..., y, x]` for display: however much it shrinks, a hairline stays in it."""
    shrinks = marks.shape[-1] > grid.shape[-1]
    return resize(marks.astype(np.float32), grid) > 0 if shrinks else resize(marks, grid)


def _open(path: Path) -> Image.Image:
    """Decoded, and turned as its EXIF tag says."""
    too_large = UserError(f"{path} has a header that claims over {MAX_PIXELS:,} pixels. If that is so, shrink it.")
    with reading(path):
        try:
            image = Image.open(path, formats=FORMATS)
        except Image.DecompressionBombError:
            raise too_large from None
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            # Cameras add previews to a JPEG as further frames.
            if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:
                raise UserError(f"{path} is a series of {frames} frames, but one picture was expected. Extract one.")
            return ImageOps.exif_transpose(image)


def _values(image: Image.Image) -> tuple[np.ndarray, int]:
    """Float32 `[colours, 1, y, x]` in the file's units, and the value of white. What is transparent is black."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(_working(np.asarray(image)).astype(np.float32), posinf=0, neginf=0)
        return values[None], 1 if image.mode == "F" else 2**16 - 1
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    bands = [np.asarray(band) for band in (image if image.mode == "L" else image.convert("RGB")).split()]
    grey = all(np.array_equal(band, bands[0]) for band in bands[1:])
    return np.array([_working(band) for band in (bands[:1] if grey else bands)], np.float32), 2**8 - 1


def _working(pixels: np.ndarray) -> np.ndarray:
    return pixels[None, ::-1, ::-1]


def _has_faint_label(values: np.ndarray, half: float) -> bool:
    found = np.unique(values[values > 0])
    square = np.ones((SOLID_SIDE, SOLID_SIDE), bool)
    return len(found) <= MAX_LABELS and any(
        ndimage.binary_erosion(values == value, square).any() for value in found[found < half]
    )
