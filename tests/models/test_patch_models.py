from itertools import combinations

import numpy as np
import pytest
import torch
from phantoms import QUICK, maps, read_rows
from sklearn.svm import OneClassSVM
from torch.nn import functional

import uad_lightning
from uad_lightning import networks
from uad_lightning.config.run import load_config
from uad_lightning.core.coordinates import ShapeWithCoordinates
from uad_lightning.core.geometry import Grid, Region
from uad_lightning.core.records import Cohort
from uad_lightning.data import PatchDataModule
from uad_lightning.models import JeanZAD, PatchAutoEncoder, SiameseAutoEncoder, StructuredAutoEncoder
from uad_lightning.networks import ConvSiamNew1
from uad_lightning.runs.weights import build_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def following_size(name):
    return ConvSiamNew1(None, None) if name == "ConvSiamNew1" else getattr(networks, name)()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("channels", "size", "network"),
    [(1, 15, None), (3, 15, None), (2, 21, None), (2, 21, ConvSiamNew1(None, None)), (1, 9, ConvSiamNew1(None, None))],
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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("slices", "cubes"), [(5, False), (1, False), (5, True)])
@pytest.mark.parametrize("network", ["ConvSiamNew1", "SiamFullyConnected"])
def test_scoring_sees_the_patches_and_coordinates_of_training(network, slices, cubes, device, monkeypatch):
    monkeypatch.setattr("uad_lightning.models.patch.VOXELS_PER_PASS", 9)
    torch.manual_seed(0)
    grid = Grid((slices, 14, 11), np.eye(4))
    images = np.random.default_rng(0).random((1, 2, *grid.shape), dtype=np.float32)
    coverage = np.zeros(grid.shape, int)
    coverage[slices // 2 :, 6:, 2:] = 1
    data = PatchDataModule(subjects=None, patch_size=9, batch_size=40, group_size=1, cubes=cubes, coordinates=True)
    patches = data.draw(Cohort(images, coverage, grid), np.random.default_rng(0))[:, 0]
    centre = (slice(None), slice(2), *[4] * (2 + cubes))
    mask = np.isin(images[0, 0], patches[centre][:, 0])
    patches = patches[[patches[centre][:, 0].tolist().index(value) for value in images[0, 0][mask].tolist()]]

    model = StructuredAutoEncoder(data.input_shape(2, grid), kl_weight=1, network=following_size(network)).eval()
    with torch.no_grad():
        codes, rebuilt = model.encoder(patches).flatten(1), model(patches)
    assert rebuilt.shape == patches.shape
    model.to(device)
    torch.testing.assert_close(model.encode(images[0], Region.of(mask)).cpu(), codes, atol=2e-6, rtol=1e-5)
    found = model.reconstruct(images[0], Region.of(mask)).cpu()
    torch.testing.assert_close(found, rebuilt[centre], atol=1e-3 if device == "cuda" else 2e-6, rtol=0)


def test_coordinates_have_their_own_term_and_weight():
    model, batch = (
        PatchAutoEncoder(ShapeWithCoordinates((5, 15, 15)), coordinate_weight=0.25),
        torch.rand(4, 1, 5, 15, 15),
    )
    squares, terms = (model.eval()(batch[:, 0]) - batch[:, 0]) ** 2, model.losses(batch).terms
    torch.testing.assert_close(terms["reconstruction"], squares[:, :2].sum() / 4)
    torch.testing.assert_close(terms["coordinates"], squares[:, 2:].sum() / 4 / 4)


def test_the_kl_term_is_the_closed_form_of_the_samples_distribution():
    torch.manual_seed(0)
    model = StructuredAutoEncoder((1, 15, 15), kl_weight=2, network=networks.ConvSiamAlaverdyan(filters=3))
    with torch.no_grad():
        model.terms["kl"].log_variance.weight.normal_(0, 0.5)
        model.terms["kl"].log_variance.bias.normal_()
        codes = torch.randn(2, 3, 2, 2)
        samples = model.sample(codes.repeat(20_000, 1, 1, 1)).unflatten(0, (-1, 2))
        found = model.latent_losses(codes.view(2, 1, 12)).terms["kl"]
    variance = samples.var(0)
    assert ((samples.mean(0) - codes).abs() < 0.04 * variance.sqrt()).all()
    torch.testing.assert_close(found, 2 * (codes**2 + variance - 1 - variance.log()).sum() / 2 / 2, rtol=0.02, atol=0)


def test_the_siamese_term_of_a_group_is_the_mean_over_its_pairs():
    torch.manual_seed(0)
    latents = torch.randn(3, 5, 16) + 1
    cosines = [a @ b / (a.norm() * b.norm()) for group in latents for a, b in combinations(group, 2)]
    found = JeanZAD((1, 15, 15), similarity_weight=3).latent_losses(latents).terms["similarity"]
    torch.testing.assert_close(found, -1.5 * torch.stack(cosines).mean())


@pytest.mark.parametrize(("progress", "expander"), [(0, 0.9), (0.25, 0.7), (1, 0.1)])
def test_the_schedule_moves_the_gradient_from_expander_to_compactor(progress, expander, monkeypatch):
    monkeypatch.setattr(JeanZAD, "progress", progress)
    torch.manual_seed(0)
    latents = torch.randn(2, 12, 16, requires_grad=True)
    models = JeanZAD((1, 15, 15), expander=0.9, final_expander=0.1), JeanZAD((1, 15, 15), expander=expander)
    torch.testing.assert_close(*(torch.autograd.grad(m.latent_losses(latents).terms["ocsvm"], latents) for m in models))


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize(
    "network",
    ["ConvSiamNew1", "ConvSiamNew2", "ConvSiamAlaverdyan", "ConvSiamResidual", "ConvSiamChannel", "SiamFullyConnected"],
)
def test_each_networks_gradient_agrees_with_finite_differences(network, dims, monkeypatch):
    """Through the whole loss, where torch's batch norm can meet the strides that it gets wrong."""
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    torch.manual_seed(0)
    shape = ShapeWithCoordinates((4, 15, 15) if dims == 2 else (4, 9, 9, 9))
    model = SiameseAutoEncoder(shape, 5, kl_weight=1, network=following_size(network)).double()
    batch, weights = torch.rand(3, 2, *shape, dtype=torch.float64), list(model.encoder.parameters())
    start = torch.nn.utils.parameters_to_vector(weights).detach()

    def loss(step):
        torch.nn.utils.vector_to_parameters(start + step, weights)
        torch.manual_seed(0)
        return sum(model.losses(batch).terms.values())

    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss(0), weights)])
    step = 1e-8 * gradient / gradient.norm()
    assert (loss(step) - loss(-step)).item() / 2e-8 == pytest.approx(gradient.norm().item(), rel=1e-4)


@pytest.mark.parametrize("size", [9, 15, 21, 27, 63])
@pytest.mark.parametrize(
    "preset", ["sae", "jeanzad-15", "vsae-coords", "paper/sae", "encoders/channel", "encoders/cubes"]
)
def test_the_patch_size_is_one_setting_and_leaves_16_latents(preset, size):
    config = load_config(preset, {"data.subjects": "x", "data.patch_size": size, "data.batch_size": 1})
    assert build_model(config, 1, Grid((4, 70, 70), np.eye(4))).latent_size == 16


def test_earlier_configs_keep_their_layers_and_state_dicts():
    stored = {"model.network.kernels": [5, 3, 3, 3], "model.network.strides": [1, 1, 3, 1], "data.patch_size": 21}
    for preset in ("sae", "jeanzad-15"):
        model = build_model(load_config(preset, {"data.subjects": "x", **stored}), 1, Grid((4, 30, 30), np.eye(4)))
        assert model.latent_size == 3 * 3 * 16
        layers = {f"encoder.{i}" for i in (0, 2, 3, 5, 6, 8, 9, 11)} | {f"decoder.{i}" for i in (0, 2, 3, 5, 6, 8, 9)}
        assert {name.rpartition(".")[0] for name in model.state_dict()} == layers


def test_a_variational_layer_of_format_1_loads_into_its_term():
    model = SiameseAutoEncoder((1, 15, 15), kl_weight=1)
    stored = {name.removeprefix("terms.kl."): torch.full_like(value, 3) for name, value in model.state_dict().items()}
    assert {"log_variance.weight", "log_variance.bias"} < stored.keys()
    model.load_state_dict(stored)
    assert (model.terms["kl"].log_variance.bias == 3).all()


def test_all_terms_combine_from_settings_alone_on_cubes(table, tmp_path):
    terms = {"model.similarity_weight": 0.005, "model.kl_weight": 1, "model.final_expander": 0}
    data = {"data.coordinates": True, "data.cubes": True, "data.patch_size": 9, "data.batch_size": 2}
    run = uad_lightning.train(
        "jeanzad-15", tmp_path / "run", table, QUICK | terms | data | {"evaluation.keep_images": True}
    )
    rows = [row for row in read_rows(run / "metrics.csv") if row["train/loss"]]
    names = ["reconstruction", "coordinates", "similarity", "kl", "ocsvm"]
    assert sum(float(rows[-1][f"train/{name}"]) for name in names) == pytest.approx(float(rows[-1]["train/loss"]), 1e-4)
    assert [float(row["train/svm/expander"]) for row in rows] == pytest.approx([0.9, 0.65, 0.4, 0.15], abs=1e-4)
    assert all(np.isfinite(scores).all() and scores.std() > 0 for scores in maps(run / "validation").values())
    assert len(list(run.glob("pictures/*.png"))) == 2
