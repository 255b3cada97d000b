"""Writes a simulated T1 of a head with a tumour, to try a pretrained model on: `python simulated_head.py FILE`."""

import argparse
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from uad_lightning.simulation import CohortSimulator

MARGIN = 10


def write_head(path: str) -> np.ndarray:
    """A tilted head with a skull. Returns its tumour's mask."""
    simulator = CohortSimulator(["t1"], 2)
    brain = np.pad(simulator.subject(0, False).images["T1w"], MARGIN)
    affine = simulator.grid.affine @ nib.affines.from_matvec(np.eye(3), [-MARGIN] * 3)
    places = nib.affines.apply_affine(affine, np.moveaxis(np.indices(brain.shape), 0, -1))
    tumour = np.linalg.norm(places - [34, -20, 28], axis=-1) < 18
    level, depth = np.median(brain[brain > 0]), ndimage.distance_transform_edt(brain == 0)
    skull = level * np.select([depth == 0, depth < 4, depth < 8], [0, 0.15, 1.5])
    pose = nib.affines.from_matvec(Rotation.from_rotvec([0.15, 0.05, -0.1]).as_matrix(), [8, -15, 20])
    nib.save(nib.Nifti1Image((np.where(tumour, 0.7 * level, brain) + skull).astype(np.float32), pose @ affine), path)
    return tumour


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="such as head.nii.gz")
    path = parser.parse_args().file
    if Path(path).exists():
        parser.error(f"{path} exists, and was left as it is. Give another name.")
    write_head(path)
