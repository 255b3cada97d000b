import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uad_lightning import UserError
from uad_lightning.core.geometry import Grid, Region
from uad_lightning.core.records import Cohort
from uad_lightning.models import DenoisingAutoEncoder, Disyre, NormativeDiffusion
from uad_lightning.models.denoising.base import coarse_noise

SHAPE = (2, 21, 17)


def slices(count=4, shape=SHAPE):
    """Two channels, with a background in the first three rows."""
    torch.manual_seed(0)
    values = 0.3 + 0.4 * torch.rand(count, *shape)
    values[:, :, :3] = 0
    return values


def built(kind, predict=None, **settings):
    model = kind(SHAPE, widths=(8,), **settings)
    if predict:
        model.predict = predict
    return model


def correlation(noise, distance):
    return float((noise[..., distance:] * noise[..., :-distance]).mean() / noise.square().mean())


def test_coarse_noise_has_the_variance_and_the_reach_of_bilinear_interpolation():
    torch.manual_seed(0)
    noise = coarse_noise(torch.empty(300, 1, 64, 64), 8)
    # Along each axis, the mean of w² + (1 − w)² is 2/3, and points one cell apart share the mean of w (1 − w), or 1/6.
    assert float(noise.var()) == pytest.approx(4 / 9, rel=0.03)
    assert [correlation(noise, 8), correlation(noise, 16)] == pytest.approx([1 / 4, 0], abs=0.03)


@given(st.integers(1, 40), st.integers(1, 40), st.floats(1, 60))
def test_coarse_noise_fills_any_slice(rows, columns, cell):
    assert coarse_noise(torch.empty(1, 2, rows, columns), cell).shape == (1, 2, rows, columns)


@pytest.mark.parametrize("cells", [(4,), (4, 8)])
def test_a_dae_that_changes_nothing_loses_the_noise_in_the_brain(cells):
    model = built(DenoisingAutoEncoder, torch.zeros_like, noise=0.3, noise_cells=cells)
    loss = model.losses(slices(400)[:, None]).terms["denoising"]
    assert float(loss) == pytest.approx(4 / 9 * 18 / 21, rel=0.08)


def test_a_dae_that_knows_the_clean_slices_loses_nothing():
    clean = slices()
    model = built(DenoisingAutoEncoder, lambda noisy: clean / 0.2 - noisy)
    assert float(model.losses(clean[:, None]).terms["denoising"]) < 1e-10


def backward_error(clean, noise, t):
    """From equations 7 and 11 of Ho et al. 2020, for a network that takes 0.3 xₜ for the noise."""
    betas = np.linspace(1e-4, 0.02, 1000)
    beta, kept, before = betas[t], np.prod(1 - betas[: t + 1]), np.prod(1 - betas[:t])
    clean = 2 * clean.double() - 1
    noisy = math.sqrt(kept) * clean + math.sqrt(1 - kept) * noise
    true = (math.sqrt(before) * beta * clean + math.sqrt(1 - beta) * (1 - before) * noisy) / (1 - kept)
    return true - (noisy - beta / math.sqrt(1 - kept) * 0.3 * noisy) / math.sqrt(1 - beta)


def test_the_diffusion_score_is_the_geometric_mean_of_squared_backward_errors_in_the_worst_channel():
    model = built(NormativeDiffusion, lambda noisy, steps: 0.3 * noisy, scored_steps=(80, 200), scored_count=3)
    clean, generator = slices(), torch.Generator().manual_seed(5)
    errors = [backward_error(clean, torch.randn(clean.shape, generator=generator), t) ** 2 for t in (80, 140, 200)]
    expected = (math.prod(errors) ** (1 / 3)).amax(dim=1, keepdim=True)
    np.testing.assert_allclose(model(clean, generator.manual_seed(5)), expected, rtol=0.01, atol=1e-9)


def test_pyramid_noise_has_variance_one_and_reaches_further_with_a_higher_discount():
    torch.manual_seed(0)
    white, wide = (built(NormativeDiffusion, discount=d).pyramid_noise(torch.empty(50, 1, 64, 64)) for d in (0, 1))
    assert [float(white.var()), float(wide.var())] == pytest.approx([1, 1], rel=1e-3)
    assert abs(correlation(white, 8)) < 0.01 < 0.1 < correlation(wide, 8)


def test_steps_that_were_not_trained_on_cannot_be_scored():
    with pytest.raises(UserError, match="scored steps must lie within the trained ones"):
        built(NormativeDiffusion, trained_steps=(100, 300))


@pytest.mark.parametrize("chained", [False, True])
def test_disyre_adds_up_the_changes_of_cold_diffusions_steps(chained):
    healthy, ill = slices(), slices()
    ill[:, 0, 8:12, 5:9] += 0.4
    model = built(Disyre, restoration_steps=4, chained=chained)
    model.restore = lambda given, step: healthy
    # With a perfect network, a chained step t has γₜ / γ₉₉ of the anomaly left to remove. It is in one channel of two.
    severities = np.sqrt(np.cumprod(1 - np.linspace(1e-3, 0.2, 100)))[::-1]
    left = severities[[99, 74, 49, 24]].mean() / severities[99] if chained else 1
    np.testing.assert_allclose(model(ill), left * (ill - healthy)[:, :1] / 2, atol=1e-6)


def test_disyre_is_told_the_step_whose_severity_its_anomaly_has():
    model, clean, seen = built(Disyre), slices(50), {}
    model.with_anomaly = lambda given, others: given + 1
    model.restore = lambda given, steps: seen.update(severity=(given - clean)[:, 0, 0, 0], steps=steps) or given
    model.losses(clean[:, None])
    severities = np.sqrt(np.cumprod(1 - np.linspace(1e-3, 0.2, 100)))[::-1]
    np.testing.assert_allclose(seen["severity"], severities[seen["steps"]], atol=0.015)


@pytest.mark.parametrize(("share", "sign"), [(1, -1), (0, 1)])
def test_made_up_anomalies_are_local_and_leave_the_background_alone(share, sign):
    clean = slices(40)
    change = built(Disyre, darker_share=share).with_anomaly(clean, torch.zeros_like(clean)) - clean
    assert not change[:, :, :3].any()
    assert (sign * change).min() == 0
    assert 0.02 < float((change != 0).float().mean()) < 0.4


def test_a_voxels_score_does_not_depend_on_the_region_and_there_is_none_beyond_the_controls_box():
    image = slices(3).movedim(0, 1).numpy()
    model, everywhere = built(NormativeDiffusion, scored_count=1).eval(), np.ones(image.shape[1:], bool)
    model.start_from(Cohort(image[None], image.any(axis=0), Grid(image.shape[1:], np.eye(4))))
    whole = model.score(image, Region.of(everywhere)).view(everywhere.shape)
    assert whole[:, :3].isneginf().all() and whole[:, 3:].isfinite().all()
    everywhere[:2] = False
    assert torch.equal(model.score(image, Region.of(everywhere)), whole[2].flatten())


@pytest.mark.parametrize(("depth", "expected"), [(1, 0.4), (2, 0)], ids=["picture", "brain"])
def test_disyre_scores_black_in_a_picture_but_not_a_brains_background(depth, expected):
    image = np.full((2, depth, *SHAPE[1:]), 0.4, np.float32)
    model, everywhere = built(Disyre), np.ones(image.shape[1:], bool)
    model.start_from(Cohort(image[None], everywhere, Grid(image.shape[1:], np.eye(4))))
    model.restore = lambda given, step: torch.full_like(given, 0.4)
    image[..., 5, 5] = 0
    assert float(model.score(image, Region.of(everywhere)).max()) == pytest.approx(expected)


def test_the_dae_leaves_no_residual_beyond_the_controls_box():
    control = slices(3).movedim(0, 1).numpy()
    model, everywhere = built(DenoisingAutoEncoder).eval(), np.ones(control.shape[1:], bool)
    model.start_from(Cohort(control[None], control.any(axis=0), Grid(control.shape[1:], np.eye(4))))
    larger = np.where(control, control, np.float32(0.7))
    rebuilt = model.reconstruct(larger, Region.of(everywhere)).view(*everywhere.shape, 2)
    assert (rebuilt[:, :3] == 0.7).all()
