"""The scans that the benchmarks run on."""

from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.processing import resample_to_output
from scipy.spatial.transform import Rotation

from examples.simulated_head import write_head
from uad_lightning import simulate_cohort
from uad_lightning.cohort.cache import cached_cohort
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.cohort.table import read_table
from uad_lightning.core.records import Cohort, Scan

CONTROLS = 60


@cache
def simulated_table(folder: Path) -> Path:
    return simulate_cohort(folder, controls=100, patients=6)


@cache
def simulated_head(path: Path) -> Path:
    """A raw head at 1 mm."""
    write_head(str(path))
    nib.save(resample_to_output(nib.load(path), 1, order=1), path)
    return path


def batch_of(head: Path, count: int, folder: Path) -> list[Path]:
    """Copies of `head`, each with its own pose and place in the array, so that no work on one serves another."""
    image, rng, paths = nib.load(head), np.random.default_rng(0), [folder / f"head-{n}.nii.gz" for n in range(count)]
    for index, path in enumerate(paths):
        pose = nib.affines.from_matvec(Rotation.from_rotvec(rng.normal(0, 0.05, 3)).as_matrix(), rng.normal(0, 5, 3))
        nib.save(nib.Nifti1Image(np.roll(image.dataobj, index, axis=0), pose @ image.affine), path)
    return paths


def controls_and_scan(subjects: Path | None, scratch: Path) -> tuple[Cohort, Scan]:
    """The first 60 controls of `subjects`, which have one channel, and the next. By default they are simulated."""
    records = [record for record in read_table(subjects or simulated_table(scratch)) if record.group == "control"]
    scan = ScanReader().scan(records[CONTROLS])
    return cached_cohort(records[:CONTROLS], ScanReader(), scan.grid, scratch / "cache"), scan
