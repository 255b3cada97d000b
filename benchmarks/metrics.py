"""The six voxel metrics on a 1 mm scan, against scikit-learn's ROC and precision-recall curves."""

from collections.abc import Iterator

import numpy as np
from sklearn.metrics import auc, precision_recall_curve, roc_curve

from benchmarks.timing import Row, median_seconds
from uad_lightning.metrics import Truth

SHAPE = (182, 218, 182)
BRAIN_RADII = (65, 84, 66)
LESIONS = 40


def _scan() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Scores, lesions and a mask of 1.5 million voxels. The lesions are scattered, so their bounding box is large."""
    rng = np.random.default_rng(0)
    axes = np.ogrid[tuple(slice(side) for side in SHAPE)]
    middle, radii = np.array(SHAPE) / 2, np.array(BRAIN_RADII)

    def ellipsoid(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        return sum(((axis - c) / r) ** 2 for axis, c, r in zip(axes, centre, radii, strict=True)) <= 1

    lesion = np.zeros(SHAPE, bool)
    for _ in range(LESIONS):
        lesion |= ellipsoid(middle + radii * rng.uniform(-0.6, 0.6, 3), rng.uniform(2, 9, 3))
    mask = ellipsoid(middle, radii)
    return rng.standard_normal(SHAPE, dtype=np.float32) + lesion, lesion & mask, mask


def _scikit_learn(scores: np.ndarray, lesion: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    """The four metrics that follow from one ROC and one PR call. It is spared the two PRO areas."""
    labels, values = lesion[mask], scores[mask]
    fpr, tpr, _ = roc_curve(labels, values)
    precision, recall, _ = precision_recall_curve(labels, values)
    below = fpr < 0.3
    return {
        "auroc": auc(fpr, tpr),
        "auroc30": auc(np.append(fpr[below], 0.3), np.append(tpr[below], np.interp(0.3, fpr, tpr))) / 0.3,
        "aupr": -np.sum(np.diff(recall) * precision[:-1]),
        "best_dice": np.max(2 * precision * recall / np.maximum(precision + recall, 1e-300)),
    }


def _ours(scores: np.ndarray, lesion: np.ndarray, mask: np.ndarray) -> dict[str, float]:
    return Truth(lesion, mask).evaluate(scores)


def rows() -> Iterator[Row]:
    """Both sides start from whole volumes and run on one thread."""
    scan = _scan()
    ours = _ours(*scan)
    for name, expected in _scikit_learn(*scan).items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-9, err_msg=name)
    peer_seconds, our_seconds = median_seconds(lambda: _scikit_learn(*scan), lambda: _ours(*scan))
    work = f"all six voxel metrics on {scan[2].sum() / 1e6:.1f} million voxels"
    yield Row(work, "scikit-learn's ROC and PR calls", peer_seconds, our_seconds)
