import numpy as np
import pytest
import torch

from uad_lightning.detectors import PatchCore
from uad_lightning.models import ResNetFeatures

PLANE = (20, 28)


def listed(first, second, pooled=True):
    """A model whose ResNet gives the two layers `[scans, width, h, w]` whose number, plus 1, fills the slice."""
    model = ResNetFeatures((1, *PLANE), layers=(1, 2), features=None, pooled=pooled)
    layers = [torch.tensor(maps, dtype=torch.float32).movedim(1, -1) for maps in (first, second)]
    model.layer_maps = lambda slices: [maps[slices[:, 0, 0, 0].long() - 1] for maps in layers]
    return model, np.arange(1, len(first) + 1).reshape(-1, 1, 1, 1, 1) + np.zeros(PLANE)


def test_it_gives_what_anomalib_gave_on_the_same_features():
    random = np.random.RandomState(0)
    model, images = listed(random.normal(size=(6, 64, 5, 7)), random.normal(size=(6, 128, 3, 4)))
    # anomalib 2.9.0's PatchcoreModel: feature_pooler, generate_embedding and nearest_neighbors, enlarged bilinearly
    expected = [4.0849, 4.5085, 4.3021, 4.8174, 4.5082, 4.6769, 4.3846, 4.3855]
    found = PatchCore(coreset_share=1).map_of(images[-1], images[:-1], model)
    np.testing.assert_allclose(found.ravel()[::71], expected, rtol=1e-4)


def test_only_with_a_place_weight_is_healthy_tissue_in_the_wrong_place_found():
    first = np.random.default_rng(0).normal(size=(1, 64, 5, 7)).repeat(3, axis=0)
    first[-1, :, 0, 0] = first[-1, :, 4, 6]
    model, images = listed(first, np.zeros((3, 128, 3, 4)), pooled=False)
    anywhere, nearby = (PatchCore(1, place_weight=weight).map_of(images[-1], images[:-1], model) for weight in (0, 0.1))
    assert anywhere.max() < 0.02
    assert nearby[0, 0, 0] == pytest.approx(0.1 * np.hypot(16, 24), rel=1e-3)


def test_held_out_controls_put_a_noisy_place_and_a_quiet_one_on_one_scale():
    rng, loudness = np.random.default_rng(0), np.where(np.arange(7) < 3, 5, 1)
    model, images = listed(rng.normal(size=(41, 64, 5, 7)) * loudness, np.zeros((41, 128, 3, 4)), pooled=False)
    plain, z = (PatchCore(held_out=share).map_of(images[-1], images[:-1], model) for share in (0, 0.5))
    assert plain[..., :8].mean() > 3 * plain[..., -8:].mean()
    assert abs(z[..., :6].mean()) < 1 > abs(z[..., -6:].mean())
