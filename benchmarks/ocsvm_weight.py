"""How the weight of JeanZAD's term changes detection, on lesions planted in a table's validation controls.

No patient is read, so the weight can be chosen here without tuning on test data.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from uad_lightning.cohort.cache import cached_cohort
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.cohort.table import read_table
from uad_lightning.config.run import load_config
from uad_lightning.core.geometry import Region
from uad_lightning.core.records import Cohort
from uad_lightning.detectors import OneClassSVM
from uad_lightning.metrics import Truth
from uad_lightning.runs.weights import build_model

LESIONS = 12


def plant(image: np.ndarray, centres: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Ellipsoids with radii of 1.5 to 5 voxels: two thirds 20 to 45% darker, and the rest 20 to 40% brighter."""
    factor, axes = np.ones(image.shape[1:], np.float32), np.indices(image.shape[1:], sparse=True)
    for index, centre in enumerate(rng.choice(centres, LESIONS)):
        distance = sum(((axis - at) / rng.uniform(1.5, 5)) ** 2 for axis, at in zip(axes, centre, strict=True))
        factor[distance < 1] = rng.uniform(0.55, 0.8) if index % 3 else rng.uniform(1.2, 1.4)
    return rescan(image * ndimage.gaussian_filter(factor, 0.6), rng), factor != 1


def rescan(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As another scanner might give it: other contrast, sharpness, bias field and noise."""
    brain = image > 0
    changed = 0.5 * (2 * image) ** rng.uniform(0.7, 1.4)
    changed += rng.uniform(-1, 0.5) * (changed - ndimage.gaussian_filter(changed, (0, 0.7, 0.7, 0.7)))
    changed *= 1 + ndimage.zoom(rng.normal(0, 0.05, (1, 3, 3, 3)), np.divide(image.shape, (1, 3, 3, 3)), order=1)
    changed += rng.normal(0, rng.uniform(0, 0.02), image.shape)
    return (changed * brain * 0.5 / np.median(changed[brain])).astype(np.float32)


def trial(controls: Cohort, cases: list, scored: np.ndarray, settings: dict) -> list[float]:
    """Train the preset. Returns the gradients' ratio, then AU ROC and AU PR with and without standardising."""
    config = load_config("jeanzad-15", settings)
    torch.manual_seed(config.seed)
    model, data = build_model(config, controls.images.shape[1], controls.grid), config.data.build()
    optimizer, rng, ratios = model.configure_optimizers(), np.random.default_rng(config.seed), []
    for step in range(config.trainer.max_epochs * data.steps_per_epoch):
        terms = model.losses(data.draw(controls, rng)).terms
        if step % 50 == 0:
            reconstruction, ocsvm = model.gradient_norms(terms).values()
            ratios.append(ocsvm / reconstruction)
        optimizer.zero_grad()
        sum(terms.values()).backward()
        optimizer.step()

    points, queries = (
        torch.stack([model.eval().encode(image, Region.of(scored)) for image in images], dim=1)
        for images in (controls.images, [image for image, _ in cases])
    )
    results, volume = [np.median(ratios)], np.zeros(scored.shape, np.float32)
    for estimator in (OneClassSVM(), OneClassSVM(standardize=False)):
        rows = []
        for scores, (_, lesion) in zip(estimator.score(estimator.fit(points), queries).T, cases, strict=True):
            volume[scored] = scores
            rows.append(Truth(lesion, scored).evaluate(volume))
        results += [np.mean([row[name] for row in rows]) for name in ("auroc", "aupr")]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ocsvm_weight", description=__doc__)
    parser.add_argument("subjects", type=Path)
    parser.add_argument("--weights", type=float, nargs="+", default=[0, 0.3, 1, 3, 10])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    records = [record for record in read_table(arguments.subjects) if record.group == "control"]
    first = ScanReader().scan(records[0])
    # Every third slice of the middle third, to keep this quick.
    middle, scored = slice(len(first.mask) // 3, len(first.mask) * 2 // 3), np.zeros_like(first.mask)
    scored[middle][::3] = first.mask[middle][::3]
    centres = np.argwhere((ndimage.distance_transform_edt(first.mask) > 4) & scored)
    print(
        "| λ | gradient ratio | AU ROC | AU PR | AU ROC, unstandardised | AU PR, unstandardised |\n"
        + "| --- " * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as cache:
        train, val = (
            cached_cohort([one for one in records if one.split == split], ScanReader(), first.grid, Path(cache))
            for split in ("train", "val")
        )
        cases = [plant(image, centres, np.random.default_rng(index)) for index, image in enumerate(val.images)]
        for weight in arguments.weights:
            settings = {"data.subjects": arguments.subjects, "model.ocsvm_weight": weight}
            results = np.array([trial(train, cases, scored, settings | {"seed": s}) for s in range(arguments.seeds)])
            print(f"| {weight:g} |", *(f"{one.mean():.3f} ± {one.std(ddof=1):.3f} |" for one in results.T), flush=True)


if __name__ == "__main__":
    main()
