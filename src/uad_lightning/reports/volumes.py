"""The volumes that a scan's page holds, for the scripts in `templates/viewer/` to draw.

A volume travels as one byte per voxel, cropped to the brain and deflated. Byte 0 is outside the brain.
"""

import base64
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import ndimage

from uad_lightning.core.findings import Finding, ScanResult
from uad_lightning.core.geometry import Grid, Region
from uad_lightning.core.records import Scan
from uad_lightning.io.pictures import resize, resize_marks
from uad_lightning.reports.pictures import white_level

SCORE_KNOTS = (0, 40, 200, 255)
"""The bytes of the lowest score, of the colour bar's two ends, and of the highest score."""
WINDOW_PERCENTILES = (0.1, 99.7)
WINDOW_SAMPLES = 20_000
HEADROOM = 1.5
"""Intensities are kept up to this multiple of the first window, so that a wider one resolves bright lesions."""
MAX_PICTURE_SIDE = 1024


def pack_volumes(result: ScanResult) -> dict[str, Any]:
    """All that the viewer reads, as plain values for JSON."""
    picture = result.scan.grid.is_picture
    if picture and max(result.scan.grid.shape) > MAX_PICTURE_SIDE:
        result = _shrunk(result, result.scan.grid.fitted(MAX_PICTURE_SIDE))
    scan = result.scan
    box = Region.of(scan.mask if result.lesion is None else np.logical_or(scan.mask, result.lesion)).box
    brain = np.ascontiguousarray(scan.mask[box])
    return {
        "shape": brain.shape,
        "corner": [side.start for side in box],
        "affine": scan.grid.affine[:3].tolist(),
        "voxelSize": scan.grid.voxel_size.tolist(),
        "slices": _slices(scan),
        "picture": picture,
        "channels": _colours(scan.image) if picture else [_channel(one[box], brain) for one in scan.image],
        "knots": SCORE_KNOTS,
        "detectors": [_detector(finding, box, brain, scan.grid) for finding in result.findings.values()],
        "lesion": None if result.lesion is None else _pack((result.lesion[box] != 0).astype(np.uint8)),
    }


def _shrunk(result: ScanResult, grid: Grid) -> ScanResult:
    """A large picture on a coarser `grid`. Its clusters keep their sizes and coordinates."""
    scan = result.scan

    def shrink(finding: Finding) -> Finding:
        clusters = []
        for one in finding.clusters:
            z, y, x = ((np.add(one.peak_zyx, 0.5) * grid.shape) // scan.grid.shape).astype(int).tolist()
            clusters.append(replace(one, peak_zyx=(z, y, x)))
        scores, labels = resize(finding.scores, grid), resize(finding.labels, grid)
        return replace(finding, scores=scores, labels=labels, clusters=clusters)

    return replace(
        result,
        scan=replace(scan, image=resize(scan.image, grid), mask=resize(scan.mask, grid), grid=grid),
        findings={name: shrink(finding) for name, finding in result.findings.items()},
        lesion=None if result.lesion is None else resize_marks(result.lesion, grid),
    )


def _colours(image: np.ndarray) -> list[dict[str, Any]]:
    """A picture's channels, as its file has them."""
    codes = np.clip(image * (255 / white_level(image)) + 0.5, 1, 255).astype(np.uint8)
    return [{"voxels": _pack(colour), "white": 255} for colour in codes]


def _channel(image: np.ndarray, brain: np.ndarray) -> dict[str, Any]:
    """The voxels, and the byte that is white at first. Both follow the brain's own range, whatever its units."""
    values = image[brain]
    black, white = map(float, np.percentile(_interior(image, brain, values), WINDOW_PERCENTILES))
    if black == white:
        black, white = float(values.min()), float(values.max())
    white_byte = 255 / HEADROOM
    codes = np.zeros(brain.shape, np.uint8)
    codes[brain] = np.clip((values - black) * (white_byte / (white - black or 1)) + 0.5, 1, 255)
    return {"voxels": _pack(codes), "white": white_byte}


def _interior(image: np.ndarray, brain: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A sample of the brain's `values` without its dark rim and its gaps, which would wash the tissue out."""
    sampled = (slice(None, None, max(1, round((len(values) / WINDOW_SAMPLES) ** (1 / 3)))),) * 3
    inner = ndimage.binary_erosion(brain[sampled] & (image[sampled] > values.min()))
    return image[sampled][inner] if inner.sum() > brain[sampled].sum() / 4 else values


def _detector(finding: Finding, box: tuple[slice, ...], brain: np.ndarray, grid: Grid) -> dict[str, Any]:
    """The bytes `SCORE_KNOTS` stand for the scores `knots`, and the others lie evenly between. Scores are rounded up.

    Most bytes go to the colour bar, which spans the scale, the threshold and the outlines' level. The scan's own range
    sets only the coarser steps on either side, which serve the read-out and change no colour.
    """
    low, high = map(float, finding.scale)
    if high <= low:
        high = low + 1e-3 * (abs(low) or 1)
    threshold = _finite(finding.verdict.threshold if finding.has_map else None)
    level = _finite(finding.basis.outline_level if finding.basis else None)
    marks = [mark for mark in (low, high, threshold, level) if mark is not None]
    start, stop = min(marks), max(marks)

    scores, labels = finding.scores[box], finding.labels[box]
    scored = brain & np.isfinite(scores)
    values = scores[scored]
    margin = (stop - start) / 10
    knots = (float(values.min(initial=start)) - margin, start, stop, float(values.max(initial=stop)) + margin)
    codes = np.zeros(brain.shape, np.uint8)
    codes[scored] = np.ceil(np.interp(values, knots, SCORE_KNOTS)).clip(1, 255)
    return {
        "scores": _pack(codes),
        "knots": knots,
        "labels": _pack(labels.astype(np.min_scalar_type(labels.max()))),
        "scale": [low, high],
        "bar": [start, stop],
        "threshold": threshold,
        "level": level,
        "strongest": finding.strongest and {"peak": grid.nearest_voxel(finding.strongest.xyz_mm)},
        "clusters": [
            {"rank": int(one.rank), "peak": [int(index) for index in one.peak_zyx], "score": float(one.peak_score)}
            for one in finding.clusters
        ],
    }


def _finite(score: float | None) -> float | None:
    return float(score) if score is not None and np.isfinite(score) else None


def _slices(scan: Scan) -> list[dict[str, Any]]:
    """For each axis, how many slices the file has, and whether it counts them the other way."""
    steps = np.linalg.solve(scan.file_grid.affine, scan.grid.affine)[:3, :3].T
    directions = [step[np.abs(step).argmax()] for step in steps]
    return [{"count": count, "reversed": bool(way < 0)} for count, way in zip(scan.grid.shape, directions, strict=True)]


def _pack(volume: np.ndarray) -> str:
    """Each row less the one before, then each voxel likewise, which wraps around, in run lengths and Huffman codes.

    On images, searching for longer matches costs time and saves little.
    """
    zero = np.zeros((), volume.dtype)
    steps = np.diff(np.diff(volume.reshape(-1, volume.shape[-1]), axis=0, prepend=zero).ravel(), prepend=zero)
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)
    return base64.b64encode(deflater.compress(steps.tobytes()) + deflater.flush()).decode()
