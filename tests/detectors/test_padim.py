import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.detectors import PaDiM, ScanView
from uad_lightning.models import ResNetFeatures

PLANE = (10, 15)


class Listed:
    """Gives the feature map whose number fills the slice, on a ResNet's lattice of 3×4."""

    def __init__(self, maps, pretrained):
        self.maps, self.latent_size = torch.from_numpy(maps), maps.shape[-1]
        self.to_pixels = ResNetFeatures((1, *PLANE), features=1, layers=(1,), pretrained=pretrained).to_pixels

    def feature_maps(self, slices):
        return self.maps[slices[:, 0, 0, 0].astype(int)]


def scores(maps, brain, mask, pretrained=False):
    """`maps` is `[scans, z, h, w, d]`. The last scan is scored against the others."""
    grid, model = Grid(brain.shape, np.eye(4)), Listed(np.concatenate(maps), pretrained)
    images = np.arange(len(model.maps), dtype="f4").reshape(len(maps), 1, -1, 1, 1) + np.zeros(PLANE, "f4")
    shards = [fit() for fit in PaDiM().shards(model, Cohort(images[:-1], brain * 9, grid), seed=0)]
    return PaDiM().score(ScanView(Scan("s", images[-1], mask, grid, grid), model, seed=0), shards), shards


def test_it_gives_what_anomalib_gave_on_the_same_features():
    features = np.random.RandomState(0).normal(size=(10, 12, 3, 4)) * np.linspace(0.05, 1, 12)[:, None, None]
    everywhere = np.ones((1, *PLANE), bool)
    found, _ = scores(np.moveaxis(features, 1, -1)[:, None].astype("f4"), everywhere, everywhere, pretrained=True)
    # anomalib 2.9.0: MultiVariateGaussian.fit, then AnomalyMapGenerator's compute_distance and up_sample
    np.testing.assert_allclose(
        found[::19], [9.0993, 6.2662, 7.0388, 9.4529, 11.4562, 9.2129, 8.9924, 8.5907], rtol=1e-3
    )


@given(st.integers(0, 99), st.integers(3, 12), st.sampled_from([1, 1000, 2**28]), st.sampled_from([1, 500, 2**26]))
def test_it_is_numpys_however_it_is_sharded_and_batched(seed, scans, shard_bytes, batch_bytes):
    rng = np.random.default_rng(seed)
    maps, brain = 5 + rng.normal(size=(scans, 3, 3, 4, 5)).astype("f4"), rng.random((3, *PLANE)) < 0.1
    brain[1] = False
    distances = np.zeros(maps.shape[1:4])
    for place in np.ndindex(distances.shape):
        points, query = maps[:-1, *place].astype(float), maps[-1, *place]
        offset = query - points.mean(0)
        distances[place] = np.sqrt(offset @ np.linalg.solve(np.cov(points.T) + 0.01 * np.eye(5), offset))
    expected = ndimage.map_coordinates(distances, (np.argwhere(brain) / [1, 4, 4]).T, order=1, mode="nearest")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uad_lightning.detectors.padim.COVARIANCE_BYTES_PER_SHARD", shard_bytes)
        patch.setattr("uad_lightning.detectors.padim.FEATURE_BYTES_PER_BATCH", batch_bytes)
        np.testing.assert_allclose(scores(maps, brain, brain)[0], expected, rtol=1e-3)


def test_only_the_positions_that_the_controls_brains_need_are_kept_and_scored():
    maps, brain = np.random.default_rng(0).normal(size=(4, 2, 3, 4, 5)).astype("f4"), np.zeros((2, *PLANE), bool)
    brain[1, 4, 9] = True
    found, (shard,) = scores(maps, brain, np.ones_like(brain))
    assert shard["positions"].tolist() == [[1, 1, 2], [1, 1, 3]]
    assert np.argwhere(np.isfinite(found).reshape(brain.shape)).tolist() == [[1, 4, x] for x in range(8, 15)]
