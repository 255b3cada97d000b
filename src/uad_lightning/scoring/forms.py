"""What differs between the results of volumes and of 2D pictures. `form_of` chooses, and no writer asks again."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from uad_lightning.core.findings import Cluster, Finding, ScanResult
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Scan
from uad_lightning.io.images import write_volume
from uad_lightning.io.pictures import read_picture, recolour, resize, write_picture
from uad_lightning.postprocess import describe_clusters

PICTURE_CORNER = np.array([0.5, 0.5, 0])
"""Where the top left corner of a picture lies, whatever its size."""
RECOLOURED = {
    (3, 1): "This picture is in colour, but the run sees only grey, so a change of hue alone cannot be found.",
    (1, 3): "This picture is grey, but the run was trained in colour, so all of it may look anomalous.",
}
"""Notes, by the colours of the file and of the run."""


class VolumeForm:
    """Results lie on the grid that the model saw, and are measured in millimetres."""

    pictures, suffix = False, "nii.gz"
    place_columns: tuple[str, ...] = ("volume_ml", "x_mm", "y_mm", "z_mm", "region")

    def at_file_size(self, result: ScanResult) -> ScanResult:
        return result

    def place(self, cluster: Cluster) -> tuple[Any, ...]:
        """Its values in the `place_columns`."""
        return cluster.volume_ml, *cluster.peak_xyz_mm, cluster.region

    def volume_ml(self, clusters: Sequence[Cluster]) -> float | None:
        return math.fsum(one.volume_ml for one in clusters)

    def write_images(self, paths: Sequence[Path], images: Sequence[np.ndarray], scan: Scan) -> None:
        """Write the channels `[z, y, x]` that the model made of `scan`, as its files have them."""
        for path, image in zip(paths, images, strict=True):
            write_volume(path, image, scan.grid, scan.file_grid)


class PictureForm(VolumeForm):
    """Results go from the run's square grid back to the size of the file, and are measured in pixels."""

    pictures, suffix = True, "png"
    place_columns = ("pixels", "column", "row")

    def at_file_size(self, result: ScanResult) -> ScanResult:
        """Resize a picture's maps to its file, and show the file's own image. The verdicts do not change."""
        seen, (path,) = result.scan, result.record.channels.values()
        height, width, _ = seen.file_grid.shape
        grid = Grid.of_picture(height, width, seen.grid.colours)
        image = recolour(read_picture(path), grid.colours)
        scan = replace(seen, image=image, mask=np.ones(grid.shape, bool), grid=grid)
        findings = {name: _stretched(finding, seen.grid, grid) for name, finding in result.findings.items()}
        note = RECOLOURED.get((seen.file_grid.colours, grid.colours))
        return replace(result, scan=scan, findings=findings, notes=(*result.notes, *filter(None, [note])))

    def place(self, cluster: Cluster) -> tuple[Any, ...]:
        return cluster.voxels, *cluster.peak_pixel

    def volume_ml(self, clusters: Sequence[Cluster]) -> None:
        return None

    def write_images(self, paths: Sequence[Path], images: Sequence[np.ndarray], scan: Scan) -> None:
        write_picture(paths[0], resize(np.stack(images), scan.grid))


def form_of(grid: Grid) -> VolumeForm:
    return PictureForm() if grid.is_picture else VolumeForm()


def _stretched(finding: Finding, seen: Grid, grid: Grid) -> Finding:
    stretch = np.divide(grid.shape, seen.shape)[::-1]
    finding = finding.with_strongest_moved(lambda points: (points - PICTURE_CORNER) * stretch + PICTURE_CORNER, grid)
    scores, labels = resize(finding.scores, grid), resize(finding.labels, grid)
    return replace(finding, scores=scores, labels=labels, clusters=describe_clusters(labels, scores, grid))
