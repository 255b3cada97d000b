"""PaDiM and PatchCore on 2D images, against anomalib with the same pretrained ResNet-18 and the same channels."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from benchmarks.processes import PEERS, ROOT
from benchmarks.timing import Row, median_seconds
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.detectors import Detector, PaDiM, PatchCore, ScanView
from uad_lightning.models import ResNetFeatures
from uad_lightning.networks.timm_weights import fetch
from uad_lightning.postprocess import Postprocess
from uad_lightning.processes.threads import thread_count
from uad_lightning.solvers.coreset import nearest_distances

BACKBONE, SIDE, TRAIN, TEST, REPEATS = "resnet18.a1_in1k", 256, 120, 40, 3
CORESET_TRAIN = 10
"""anomalib's time and memory grow with the square of this. With 30 images it needs over 20 GB on a CPU."""
GRID, SIGMA = Grid((1, SIDE, SIDE), np.eye(4)), 4
INTERIOR = np.s_[:, 4 * SIGMA : -4 * SIGMA, 4 * SIGMA : -4 * SIGMA]
"""anomalib's smoothing mirrors a map at its edges, and ours averages over what lies inside them."""


def textures() -> tuple[np.ndarray, np.ndarray]:
    """Training and test images `[n, 3, y, x]` with a grain. The test images have a dark spot."""
    noise = np.random.default_rng(0).standard_normal((TRAIN + TEST, 3, SIDE, SIDE), np.float32)
    images = (0.5 + ndimage.gaussian_filter(noise, (0, 0, 1, 3))).clip(0, 1)
    images[TRAIN:, :, 60:80, 150:180] /= 2
    return images[:TRAIN], images[TRAIN:]


def run_anomalib(**given: np.ndarray) -> dict[str, np.ndarray]:
    if not (PEERS / "anomalib").is_dir():
        raise RuntimeError(f"anomalib is not in {PEERS}. `make bench` installs it there.")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "given.npz"), **given)
        arguments = map(str, (folder, BACKBONE, fetch(BACKBONE), thread_count(), REPEATS))
        environment = os.environ | {"PYTHONPATH": str(PEERS), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-W", "ignore::FutureWarning", "-m", "benchmarks.anomalib_peer", *arguments]
        subprocess.run(command, check=True, cwd=ROOT, env=environment, stdout=sys.stderr)
        with np.load(Path(folder, "found.npz")) as found:
            return dict(found)


def fit_and_score(model: ResNetFeatures, detector: Detector, train: np.ndarray, test: np.ndarray) -> tuple:
    """The seconds of each, the fitted shards, and the smoothed maps `[n, y, x]`."""
    controls, smooth = Cohort(train[:, :, None], np.full(GRID.shape, len(train)), GRID), Postprocess(smoothing_mm=SIGMA)
    scans, shards, maps = list(map(as_scan, test)), [], np.zeros((len(test), *GRID.shape))

    def fit() -> None:
        shards[:] = [job() for job in detector.shards(model, controls, seed=0)]

    def score() -> None:
        for index, scan in enumerate(scans):
            scores = detector.score(ScanView(scan, model, seed=0), shards)
            maps[index] = smooth.filter(scores.reshape(GRID.shape), scan, (), None)

    return median_seconds(fit, score, repeats=REPEATS), shards, maps[:, 0]


def as_scan(image: np.ndarray) -> Scan:
    return Scan("texture", image[:, None], np.ones(GRID.shape, bool), GRID, GRID)


def padim(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, list[float]]:
    model = ResNetFeatures((3, SIDE, SIDE), backbone=BACKBONE)
    model.prepare_data()
    peer = run_anomalib(train=train, test=test, chosen=model.chosen.numpy())
    seconds, _, maps = fit_and_score(model, PaDiM(), train, test)
    for layer, ours in enumerate(model.layer_maps(torch.from_numpy(test[:2])), start=1):
        np.testing.assert_allclose(ours.movedim(-1, 1), peer[f"layer{layer}"], atol=2e-4, err_msg="timm's features")
    np.testing.assert_allclose(maps[INTERIOR], peer["maps"][INTERIOR], rtol=1e-3, err_msg="anomalib's maps")
    return peer["seconds"], seconds


def patchcore(train: np.ndarray, test: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Coresets are random. So distances must agree on anomalib's, and ours must cover the controls as closely."""
    model = ResNetFeatures((3, SIDE, SIDE), backbone=BACKBONE, layers=(2, 3), features=None, pooled=True)
    model.prepare_data()
    model.chosen.copy_(model.chosen.sort().values)  # anomalib's bank has the channels in their own order.
    peer = run_anomalib(train=train, test=test)
    seconds, (fitted,), _ = fit_and_score(model, PatchCore(), train, test)
    banks = [torch.from_numpy(bank) for bank in (fitted["vectors"], peer["bank"])]
    found = nearest_distances(model.feature_maps(test[:2]).flatten(0, 2), banks[1])
    np.testing.assert_allclose(found, peer["distances"], rtol=2e-3, err_msg="anomalib's distances")
    ours, theirs = (nearest_distances(model.feature_maps(train).flatten(0, 2), bank).mean() for bank in banks)
    np.testing.assert_allclose([len(banks[0]), ours], [len(banks[1]), theirs], rtol=0.03, err_msg="anomalib's coreset")
    return peer["seconds"], seconds


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    train, test = textures()
    for name, compare, count in (("PaDiM", padim, TRAIN), ("PatchCore", patchcore, CORESET_TRAIN)):
        works = (
            f"fit {name} on {count} images of {SIDE}×{SIDE}",
            f"score {TEST} images with {name}, smoothing included",
        )
        for work, theirs, ours in zip(works, *compare(train[:count], test), strict=True):
            yield Row(work, "anomalib with the same backbone", float(theirs), ours)
