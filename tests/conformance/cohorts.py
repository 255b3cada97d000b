"""A phantom on which every method can find a lesion, which that of `phantoms.py` is too small for.

There nearly every patch crosses the brain's edge, and a bright lesion would set the scale of `minmax`.
"""

import numpy as np
from phantoms import AFFINE, save, write_rows
from sklearn.metrics import roc_auc_score

SHAPE = (44, 52, 4)
LESION = np.s_[10:18, 28:37, 1:3]
INTERIOR = np.s_[9:-9, 9:-9]
"""Methods that know no places rightly find the brain's edge unusual, so lesions are ranked within this."""
CONTROLS = ["train"] * 9 + ["val"] * 3
CONTRASTS = {"bright": 150, "dark": -90, "dim": -40, "healthy": 0}


def mask_of(part, zoom=1):
    mask = np.zeros(SHAPE, bool)
    mask[part] = True
    return _finer(mask, zoom)


def auroc(scores):
    """Of the lesion against the normal tissue around it, for a map `[x, y, z]` as its file holds it."""
    zoom = len(scores) // SHAPE[0]
    interior = mask_of(INTERIOR, zoom)
    return roc_auc_score(mask_of(LESION, zoom)[interior], scores[interior])


def scan(seed, contrast):
    x, y, _ = np.indices(SHAPE)
    image = 100 + 10 * np.sin(x / 3) + 8 * np.cos(y / 4) + np.random.default_rng(seed).normal(0, 2, SHAPE)
    image[LESION] += contrast
    image[39, 20, 0], image[38, 30, 3] = 280, 5  # Everyone's brightest and darkest voxels.
    return (image * (((x - 21) / 21.5) ** 4 + ((y - 26) / 25.5) ** 4 < 1)).astype(np.float32)


def write_cohort(folder, zoom, channels):
    """`subjects.tsv` has the controls and the patient `bright`, who also has a file for each other contrast.

    `labelled.tsv` adds patients to learn from, and `healthy`.
    """

    def write(name, values):
        return save(folder / f"{name}.nii.gz", _finer(values, zoom), AFFINE @ np.diag([1 / zoom, 1 / zoom, 1, 1]))

    def row(name, seed, split, contrast=0):
        images = {key: write(f"{name}_{key}", scan([seed, n], contrast)) for n, key in enumerate(channels)}
        group, mask = ("patient", write("lesion", mask_of(LESION).astype(np.uint8))) if contrast else ("control", "n/a")
        return {"participant_id": name, "split": split, "group": group, **images, "lesion": mask}

    controls = [row(f"control{index}", index, split) for index, split in enumerate(CONTROLS)]
    tested = {name: row(name, 100, "test", contrast) for name, contrast in CONTRASTS.items()}
    write_rows(folder / "subjects.tsv", [*controls, tested["bright"]])
    ill = [row(f"patient{index}", 50 + index, split, CONTRASTS["bright"]) for index, split in enumerate(CONTROLS[5:10])]
    write_rows(folder / "labelled.tsv", [*controls, *ill, tested["bright"], tested["healthy"]])


def _finer(values, zoom):
    return values.repeat(zoom, axis=0).repeat(zoom, axis=1)
