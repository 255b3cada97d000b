import numpy as np
import pytest
import torch
from sklearn import svm

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.detectors import (
    Blind,
    MeanImage,
    OneClassSVM,
    PerScan,
    PerVoxel,
    Pooled,
    ReconstructionError,
    ResidualZScore,
    ScanView,
)

SHAPE = (4, 5, 3)
GRID = Grid(SHAPE, np.eye(4))
RNG = np.random.default_rng(0)
BRAIN = RNG.random(SHAPE) < 0.7
CONTROLS = Cohort((RNG.normal(size=(3, *SHAPE)) * 5 + RNG.normal(size=(12, 3, *SHAPE))).astype("f4"), BRAIN * 12, GRID)
IMAGE = (CONTROLS.images[0] + RNG.normal(size=(3, *SHAPE))).astype("f4")


class Identity:
    """A voxel's channels are its latent, and half of them its reconstruction."""

    latent_size = 3

    def encode(self, image, region):
        return torch.from_numpy(image[:, *region.box][:, region.mask].T.copy())

    def reconstruct(self, image, region):
        return self.encode(image, region) / 2


def scores(detector, mask=BRAIN, controls=CONTROLS):
    shards = [fit() for fit in detector.shards(Identity(), controls, seed=0)]
    return detector.score(ScanView(Scan("s", IMAGE, mask, GRID, GRID), Identity(), seed=0), shards)


def margin(points, queries, nu):
    return -svm.OneClassSVM(nu=nu, tol=1e-9).fit(points).decision_function(queries) / (nu * len(points))


@pytest.mark.parametrize("latent_bytes", [1, 2**30])
def test_per_voxel_is_one_scikit_learn_svm_at_each_voxel_however_it_is_sharded(latent_bytes, monkeypatch):
    monkeypatch.setattr("uad_lightning.detectors.scopes.LATENT_BYTES_PER_SHARD", latent_bytes)
    mask = np.roll(BRAIN, 1)
    expected = [
        margin(CONTROLS.images[:, :, *voxel], IMAGE[None, :, *voxel], 0.2)[0] if BRAIN[*voxel] else -np.inf
        for voxel in np.argwhere(mask)
    ]
    np.testing.assert_allclose(scores(PerVoxel(OneClassSVM(0.2, "margin", False)), mask), expected, atol=2e-5)


def test_standardising_uses_each_voxels_own_controls():
    expected = []
    for voxel in np.argwhere(BRAIN):
        points = CONTROLS.images[:, :, *voxel]
        mean, deviation = points.mean(0), points.std(0)
        expected.append(margin((points - mean) / deviation, (IMAGE[None, :, *voxel] - mean) / deviation, 0.2)[0])
    np.testing.assert_allclose(scores(PerVoxel(OneClassSVM(0.2, "margin", True))), expected, atol=2e-5)


def test_per_scan_is_an_svm_on_the_scans_own_latents():
    latents = IMAGE[:, BRAIN].T
    found = scores(PerScan(OneClassSVM(0.2, "margin", False)))
    np.testing.assert_allclose(found, margin(latents, latents, 0.2), atol=2e-5)


def test_pooled_is_an_svm_on_the_controls_latents():
    alike = Cohort(CONTROLS.images[[1, 1, 1]], BRAIN * 3, GRID)
    found = scores(Pooled(OneClassSVM(0.2, "margin", False)), controls=alike)
    np.testing.assert_allclose(found, margin(alike.images[0][:, BRAIN].T, IMAGE[:, BRAIN].T, 0.2), atol=2e-5)


def test_the_log_output_has_the_margins_boundary_and_ranks_far_outliers():
    points, queries = torch.randn(1, 40, 2), torch.tensor([[[0.0, 0], [1, 1], [30, 0], [60, 0]]])
    log, flat = (one.score(one.fit(points), queries)[0] for one in (OneClassSVM(0.3), OneClassSVM(0.3, "margin")))
    assert torch.equal(log.sign(), flat.sign())
    assert flat[2] == flat[3]
    assert log[2] < log[3]


def test_reconstruction_error_sums_over_channels():
    np.testing.assert_allclose(scores(ReconstructionError()), ((IMAGE / 2) ** 2).sum(0)[BRAIN], rtol=1e-6)


def test_blind_is_minus_the_controls_deviation():
    np.testing.assert_allclose(scores(Blind()), -CONTROLS.images.std(0).mean(0)[BRAIN], rtol=1e-6)


def test_signed_residuals_point_the_way_that_they_say():
    np.testing.assert_allclose(scores(ReconstructionError("brighter")), (IMAGE / 2).sum(0)[BRAIN], atol=1e-6)
    np.testing.assert_allclose(scores(ReconstructionError("darker")), -(IMAGE / 2).sum(0)[BRAIN], atol=1e-6)


def test_the_z_score_uses_each_voxels_residuals_in_the_controls():
    residuals = CONTROLS.images / 2
    expected = abs((IMAGE / 2 - residuals.mean(0)) / residuals.std(0, ddof=1)).sum(0)[BRAIN]
    np.testing.assert_allclose(scores(ResidualZScore(variance_smoothing_mm=0)), expected, rtol=1e-4)
    pooled = np.sqrt(residuals.var(0, ddof=1)[:, BRAIN].mean(1, keepdims=True))
    expected = abs((IMAGE / 2 - residuals.mean(0))[:, BRAIN] / pooled).sum(0)
    np.testing.assert_allclose(scores(ResidualZScore(variance_smoothing_mm=50)), expected, rtol=1e-3)


def test_the_mean_image_is_the_controls_mean():
    np.testing.assert_allclose(scores(MeanImage()), abs(IMAGE - CONTROLS.images.mean(0)).sum(0)[BRAIN], atol=1e-5)


@pytest.mark.parametrize("detector", [ReconstructionError(), ResidualZScore(), MeanImage()])
def test_brain_that_no_control_has_is_not_scored(detector):
    np.testing.assert_array_equal(np.isfinite(scores(detector, np.ones(SHAPE, bool))), BRAIN.ravel())
