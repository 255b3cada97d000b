"""Pictures of slices and patches."""

import numpy as np
from matplotlib import colormaps
from PIL import Image

from uad_lightning.core.findings import ScanResult
from uad_lightning.core.geometry import Grid, Region
from uad_lightning.io.pictures import resize, resize_marks

SLICE_HEIGHT = 260
DARKEST_WHITE = 0.1
OUTLINE = (0, 230, 255)
HEAT = colormaps["autumn"]


def preview(result: ScanResult) -> Image.Image:
    """One slice, plain and under the main detector's map: that with the most lesion, else the first cluster's peak."""
    scan, finding = result.scan, next(iter(result.findings.values()))
    if scan.grid.is_picture:
        return _side_by_side(thumbnail(scan.image), thumbnail(scan.image, finding.scores, finding.scale, result.lesion))
    if result.lesion is not None and result.lesion.any():
        z = int(result.lesion.sum(axis=(1, 2)).argmax())
    else:
        z = finding.clusters[0].peak_zyx[0] if finding.clusters else int(scan.mask.sum(axis=(1, 2)).argmax())
    _, rows, columns = Region.of(scan.mask).box
    at, size = (z, rows, columns), scan.grid.voxel_size[1:]
    image = scan.image[0][at] / (np.quantile(scan.image[0][scan.mask][::16], 0.999) or 1)
    lesion = None if result.lesion is None else result.lesion[at]
    return _side_by_side(overlay(image, size), overlay(image, size, finding.scores[at], finding.scale, lesion))


def thumbnail(
    image: np.ndarray,
    scores: np.ndarray | None = None,
    scale: tuple[float, float] = (0, 1),
    lesion: np.ndarray | None = None,
) -> Image.Image:
    """`overlay` for a 2D picture `[colours, 1, y, x]` and its `[1, y, x]` maps: upright, within a black square."""
    grid = Grid.of_picture(*image.shape[2:]).fitted(SLICE_HEIGHT)
    small = np.moveaxis(resize(image, grid)[:, 0], 0, -1) / white_level(image)
    scores = None if scores is None else resize(scores, grid)[0]
    lesion = None if lesion is None else resize_marks(lesion, grid)[0]
    picture = overlay(small, np.ones(2), scores, scale, lesion, height=len(small))
    square = Image.new("RGB", (SLICE_HEIGHT, SLICE_HEIGHT))
    square.paste(picture, ((SLICE_HEIGHT - picture.width) // 2, (SLICE_HEIGHT - picture.height) // 2))
    return square


def white_level(image: np.ndarray) -> float:
    """What to show as white in a 2D picture: 1, unless its values are far below or above that, as 12 of 16 bits are."""
    peak = float(image.max())
    return 1.0 if peak <= 0 or DARKEST_WHITE <= peak <= 1 else peak


def _side_by_side(*panels: Image.Image) -> Image.Image:
    return Image.fromarray(np.hstack([np.asarray(panel) for panel in panels]))


def overlay(
    image: np.ndarray,
    voxel_size: np.ndarray,
    scores: np.ndarray | None = None,
    scale: tuple[float, float] = (0, 1),
    lesion: np.ndarray | None = None,
    height: int = SLICE_HEIGHT,
) -> Image.Image:
    """An axial slice `[y, x]` as radiologists view it: the front at the top, and the subject's right on the left.

    `scores` fade in from transparent at `scale[0]` to opaque yellow at `scale[1]`, and `lesion` is outlined.
    `image` may have a last axis of colours.
    """
    rgb = np.broadcast_to(np.atleast_3d(np.clip(image, 0, 1)), (*image.shape[:2], 3))
    if scores is not None:
        level = np.clip((scores - scale[0]) / max(scale[1] - scale[0], 1e-12), 0, 1)
        alpha = np.sqrt(level)[..., None]
        rgb = (1 - alpha) * rgb + alpha * HEAT(level)[..., :3]
    up, across = np.multiply(image.shape[:2], voxel_size)
    size = (round(height * across / up), height)

    def enlarge(pixels: np.ndarray) -> np.ndarray:
        return np.array(Image.fromarray(pixels[::-1, ::-1]).resize(size, Image.Resampling.NEAREST))

    pixels = enlarge((rgb * 255).round().astype(np.uint8))
    if lesion is not None:
        inside = enlarge(lesion)
        # It is two pixels wide, as the cohort page shows these at under half their size.
        pixels[np.any([inside != np.roll(inside, step, axis) for step in (-1, 1) for axis in (0, 1)], 0)] = OUTLINE
    return Image.fromarray(pixels)


def colour_bar(steps: int = 17) -> list[str]:
    """The CSS colours that `overlay` gives to mid-grey tissue, from one end of its scale to the other."""
    bar = overlay(np.full((1, steps), 0.5), np.ones(2), np.linspace(1, 0, steps)[None], height=1)
    return [f"#{bytes(pixel).hex()}" for pixel in np.asarray(bar)[0]]


def patch_sheet(patches: np.ndarray, rebuilt: np.ndarray) -> Image.Image:
    """Patches `[n, channels, y, x]` side by side. Each channel has a row of inputs above a row of reconstructions."""
    tiles = np.pad(np.stack([patches, rebuilt], axis=2), [(0, 0)] * 3 + [(1, 1)] * 2, constant_values=1)
    sheet = tiles[..., ::-1, ::-1].transpose(1, 2, 3, 0, 4).reshape(-1, len(tiles) * tiles.shape[-1])
    return Image.fromarray((sheet.clip(0, 1) * 255).astype(np.uint8).repeat(4, axis=0).repeat(4, axis=1))
