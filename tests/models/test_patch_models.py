import numpy as np
import pytest
import torch
from sklearn.svm import OneClassSVM
from torch.nn import functional

from uad_lightning.core.geometry import Region
from uad_lightning.models import JeanZAD, PatchAutoEncoder, SiameseAutoEncoder
from uad_lightning.networks import ConvSiamNew1

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("channels", "size", "network"),
    [(1, 15, None), (3, 15, None), (2, 21, None), (1, 9, ConvSiamNew1((3, 3, 3, 3), (1, 1, 1, 1)))],
)
def test_dense_and_patchwise_results_agree_up_to_the_edges(channels, size, network, device, monkeypatch):
    monkeypatch.setattr("uad_lightning.models.patch.VOXELS_PER_PASS", 300)
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = PatchAutoEncoder((channels, size, size), network)
    model(torch.rand(50, channels, size, size))  # moves the batch-norm statistics off their start
    model.eval()
    image, mask = rng.random((channels, 5, 23, 17), dtype=np.float32), rng.random((5, 23, 17)) < 0.3
    mask[1, :9], mask[2], mask[3, :, 6:] = False, False, False
    padded = functional.pad(torch.from_numpy(image), [size // 2] * 4)
    patches = torch.stack([padded[:, z, y : y + size, x : x + size] for z, y, x in np.argwhere(mask)])
    with torch.no_grad():
        codes = model.encoder(patches)
        centres = model.decoder(codes)[..., size // 2, size // 2]
    model.to(device)
    torch.testing.assert_close(model.encode(image, Region.of(mask)).cpu(), codes.flatten(1), atol=2e-6, rtol=1e-5)
    torch.testing.assert_close(
        model.reconstruct(image, Region.of(mask)).cpu(), centres, atol=1e-3 if device == "cuda" else 2e-6, rtol=0
    )


def test_the_siamese_loss_is_half_the_thesis_loss_of_a_pair():
    torch.manual_seed(0)
    model, pairs = SiameseAutoEncoder((2, 15, 15), similarity_weight=0.3).eval(), torch.rand(7, 2, 2, 15, 15)
    expected = 0
    for pair in pairs:
        codes = model.encoder(pair)
        first, second = codes.flatten(1)
        expected += ((model.decoder(codes) - pair) ** 2).sum() - 0.3 * first @ second / (first.norm() * second.norm())
    torch.testing.assert_close(sum(model.losses(pairs).terms.values()), expected / 7 / 2)


def test_the_jeanzad_term_is_the_mean_hinge_of_scikit_learns_svm():
    torch.manual_seed(0)
    latents = torch.randn(3, 20, 16)
    hinges = []
    for group in latents.numpy():
        svm = OneClassSVM(nu=0.2, tol=1e-9).fit(group[:10])
        hinges.append(np.maximum(0, -svm.decision_function(group[10:]) / (0.2 * 10)))
    model = JeanZAD((1, 15, 15), ocsvm_weight=7, nu=0.2, standardize=False)
    assert float(model.latent_losses(latents).terms["ocsvm"]) == pytest.approx(7 * np.mean(hinges), rel=1e-4)


def test_losses_stay_float32_in_mixed_precision():
    with torch.autocast("cpu", torch.bfloat16):
        terms = JeanZAD((1, 15, 15)).losses(torch.rand(2, 8, 1, 15, 15)).terms
    assert {term.dtype for term in terms.values()} == {torch.float32}


@pytest.mark.parametrize(("kind", "group_size"), [(SiameseAutoEncoder, 2), (JeanZAD, 12)])
def test_the_gradient_of_all_terms_is_that_of_the_plain_network(kind, group_size, monkeypatch):
    torch.manual_seed(0)
    model, batch = kind((2, 15, 15)), torch.rand(6, group_size, 2, 15, 15)

    def gradient():
        return torch.cat(
            [
                g.flatten()
                for g in torch.autograd.grad(sum(model.losses(batch).terms.values()), list(model.parameters()))
            ]
        )

    found = gradient()
    monkeypatch.setattr("uad_lightning.networks.banded.MAX_FOLDED_CHANNELS", 0)
    assert (found - gradient()).norm() < 1e-3 * found.norm()
