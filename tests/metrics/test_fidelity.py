import math

import numpy as np
import pytest
import torch
from monai.metrics.regression import compute_ssim_and_cs

from uad_lightning.metrics.fidelity import FIDELITY_METRICS, fidelity


def images(shape):
    """An image, its reconstruction and its healthy original, whose errors grow along x."""
    rng = np.random.default_rng(0)
    image = rng.random(shape) * np.linspace(0.1, 0.9, shape[-2])[:, None]
    noise = rng.normal(0, 1, (2, *shape)) * np.linspace(0.01, 0.2, shape[-1])
    return [each.astype(np.float32) for each in (image, 0.8 * image + noise[0], image + noise[1] + 0.05)]


def monai_map(first, second):
    axes = first.ndim - 1
    pair = torch.from_numpy(first[None]), torch.from_numpy(second[None])
    return compute_ssim_and_cs(*pair, axes, [11] * axes, [1.5] * axes)[0][0].numpy()


def test_ssim_is_monais_away_from_the_edges():
    image, rebuilt, healthy = images((2, 14, 17, 20))
    brain, disease = np.zeros((2, 14, 17, 20), bool)
    brain[5:-5, 5:-5, 5:-5] = disease[5:-5, 5:-5, 5:8] = True
    found = fidelity(image, rebuilt, brain, disease, healthy)
    for prefix, target in (("", image), ("healthy_", healthy)):
        expected = monai_map(target, rebuilt)
        assert found[f"{prefix}ssim_inside"] == pytest.approx(expected[..., :3].mean(), abs=1e-5)
        assert found[f"{prefix}ssim_outside"] == pytest.approx(expected[..., 3:].mean(), abs=1e-5)


def test_one_slice_gives_the_2d_ssim():
    image, rebuilt, _ = images((1, 1, 17, 20))
    interior = np.pad(np.ones((1, 7, 10), bool), ((0, 0), (5, 5), (5, 5)))
    expected = monai_map(image[:, 0], rebuilt[:, 0]).mean()
    assert fidelity(image, rebuilt, interior, interior)["ssim_inside"] == pytest.approx(expected, abs=1e-5)


def test_ssim_of_a_thin_volume_is_the_mean_of_windows_cut_at_the_edges():
    image, rebuilt, _ = images((1, 2, 4, 13))
    x, y, places = image.ravel(), rebuilt.ravel(), np.argwhere(np.ones(image.shape))
    expected = []
    for place in places:
        weights = np.exp(-((places - place) ** 2).sum(1) / 4.5) * (np.abs(places - place).max(1) <= 5)
        a, b = np.average([x, y], axis=1, weights=weights)
        cov = np.cov(x, y, aweights=weights, ddof=0)
        expected.append((2 * a * b + 1e-4) * (2 * cov[0, 1] + 9e-4) / (a * a + b * b + 1e-4) / (cov.trace() + 9e-4))
    assert fidelity(image, rebuilt, image[0] > 0)["ssim"] == pytest.approx(np.mean(expected), abs=1e-5)


def test_errors_and_healthiness_by_hand():
    rows = [[0, 0.4, 0.8, 0.8], [0.2, 0.6, 0.7, 0.9], [0, 0.9, 0.8, 0.8]]
    image, rebuilt, healthy = np.array(rows, np.float32).reshape(3, 1, 1, 1, 4)
    brain, disease = np.array([[0, 1, 1, 1], [0, 1, 0, 0]], bool).reshape(2, 1, 1, 4)
    found = fidelity(image, rebuilt, brain, disease, healthy)
    expected = {"mse": 0.025, "mse_inside": 0.04, "mse_outside": 0.01, "psnr_outside": 20, "psnr": 16.0206}
    expected |= {"healthy_mse": 0.0375, "healthy_mse_inside": 0.09, "healthy_psnr_outside": 20}
    expected |= {"healthiness": 0.75, "input_healthiness": 0.5}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert tuple(found) == FIDELITY_METRICS and len(found) == 20
    assert all(type(value) is float and math.isfinite(value) for value in found.values())


def test_what_is_undefined_is_nan():
    image, rebuilt, healthy = images((1, 3, 4, 5))
    brain = np.ones((3, 4, 5), bool)

    def defined(*arguments):
        found = fidelity(*arguments)
        assert tuple(found) == FIDELITY_METRICS
        return {key for key, value in found.items() if not math.isnan(value)}

    whole = {"mse", "psnr", "ssim"}
    assert defined(image, rebuilt, brain) == whole
    assert defined(image, rebuilt, brain, None, healthy) == whole | {f"healthy_{key}" for key in whole}
    assert defined(image, rebuilt, brain, ~brain) == whole | {f"{key}_outside" for key in whole}
    assert defined(image, rebuilt, brain, brain) == whole | {f"{key}_inside" for key in whole}
    assert "healthiness" not in defined(image, 0 * rebuilt, brain, image[0] > 0.3)


def test_identical_images_are_perfect_and_other_shapes_are_refused():
    image = images((2, 3, 4, 5))[0]
    found = fidelity(image, image, image[0] > 0)
    assert (found["mse"], found["psnr"], found["ssim"]) == (0, math.inf, 1)
    with pytest.raises(ValueError, match="share a shape"):
        fidelity(image, image, image[0] > 0, healthy=image[:1])
