import numpy as np
import pytest
import torch
from scipy import ndimage

from uad_lightning import UserError
from uad_lightning.models import FeatureAutoEncoder


def local_mean(values):
    return ndimage.gaussian_filter(values, 1.5, mode="constant", radius=2, axes=(2, 3))


def test_it_scores_one_minus_wangs_ssim_between_the_features_and_their_reconstruction():
    torch.manual_seed(0)
    model = FeatureAutoEncoder((1, 36, 28), pretrained=False, layers=(0, 1), widths=(8, 8)).eval()
    slices = torch.rand(2, 1, 36, 28)
    with torch.no_grad():
        features = torch.cat(model.layer_maps(slices), dim=-1).movedim(-1, 1)
        x, y = features.double().numpy(), model.network(features)[..., :9, :7].double().numpy()
        found = model.dissimilarity(slices)
    mean_x, mean_y = local_mean(x), local_mean(y)
    covariance, variances = local_mean(x * y) - mean_x * mean_y, local_mean(x**2 + y**2) - mean_x**2 - mean_y**2
    ssim = (2 * mean_x * mean_y + 1e-4) * (2 * covariance + 9e-4) / (mean_x**2 + mean_y**2 + 1e-4) / (variances + 9e-4)
    np.testing.assert_allclose(found, 1 - ssim.mean(axis=1), atol=1e-4)


def test_layer_0_is_the_stem_and_training_leaves_the_resnet_alone():
    model = FeatureAutoEncoder((1, 32, 32), pretrained=False, layers=(0,), widths=(8,))
    slices = torch.rand(2, 1, 32, 32)
    assert [maps.shape for maps in model.layer_maps(slices)] == [(2, 8, 8, 64)]
    model.losses(slices[:, None]).terms["dissimilarity"].backward()
    assert {name.split(".")[0] for name, weight in model.named_parameters() if weight.grad is not None} == {"network"}


def test_an_even_window_is_refused():
    with pytest.raises(UserError, match="both must be odd"):
        FeatureAutoEncoder((1, 32, 32), pretrained=False, window=4)
