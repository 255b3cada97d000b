import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import QUICK, assert_same_maps, flags, read_rows, uad
from safetensors.torch import load_file, save, save_file
from scipy import ndimage
from torch.nn import functional

from uad_lightning import evaluate, fit, train
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.models import FastFlow, ResNetFeatures
from uad_lightning.networks.coupling import MapFlow
from uad_lightning.networks.frozen_resnet import FrozenResNet
from uad_lightning.networks.timm_weights import fetch
from uad_lightning.runs.weights import read_checkpoint

RANDOM = QUICK | {"model.pretrained": False, "evaluation.after_training": "test"}
SMALL = {"model.layers": 1, "model.features": 16}


def timm_layer1():
    """Weights for ResNet-18's stem and first layer, under timm's names, with batch norms that do something."""
    torch.manual_seed(0)
    state = {"fc.bias": torch.zeros(1000)}
    for name in ["{}1", *(f"layer1.{block}.{{}}{index}" for block in (0, 1) for index in (1, 2))]:
        state[name.format("conv") + ".weight"] = torch.randn((64, 3, 7, 7) if name == "{}1" else (64, 64, 3, 3)) / 20
        state |= {name.format("bn") + part: torch.rand(64) + 0.5 for part in (".weight", ".running_var")}
        state |= {name.format("bn") + part: torch.randn(64) / 5 for part in (".bias", ".running_mean")}
    return state


def test_the_backbone_is_a_resnet_written_out_by_hand():
    state, images = timm_layer1(), torch.rand(2, 3, 21, 30)

    def unit(x, name, stride=1):
        weight = state[name.format("conv") + ".weight"]
        norm = [state[f"{name.format('bn')}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")]
        return functional.batch_norm(functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2), *norm)

    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = functional.max_pool2d(unit((images - mean) / deviation, "{}1", stride=2).relu(), 3, 2, 1)
    for block in ("layer1.0.", "layer1.1."):
        x = (x + unit(unit(x, block + "{}1").relu(), block + "{}2")).relu()
    network = FrozenResNet("resnet18", (1,))
    network.load_timm(state, "test")
    torch.testing.assert_close(network.train()(images)[0], x, atol=1e-4, rtol=1e-4)


@settings(max_examples=12)
@given(st.integers(1, 5), st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.6, 1, 2]))
def test_a_latent_is_each_layers_map_at_that_voxels_place(channels, height, width, zoom):
    torch.manual_seed(0)
    model, rng = (
        ResNetFeatures((channels, height, width), layers=(1, 2), features=9, zoom=zoom, pretrained=False),
        np.random.default_rng(0),
    )
    image, mask = rng.random((channels, 4, height, width), "f4"), rng.random((4, height, width)) < 0.3
    mask[[0, 2]], mask[[1, 3], -1, -1] = False, True
    z, *plane = np.nonzero(mask)
    places = [
        (at + 0.5) * max(round(side * zoom), 1) / side - 0.5 for at, side in zip(plane, (height, width), strict=True)
    ]
    layers = model.layer_maps(torch.from_numpy(image.swapaxes(0, 1)))
    finest = [(at / 4).clip(0, side - 1) for at, side in zip(places, layers[0].shape[1:3], strict=True)]
    channel_maps = [(one, 2**layer) for layer, maps in enumerate(layers) for one in maps.unbind(-1)]
    expected = [
        ndimage.map_coordinates(one, [z, *(at / ratio for at in finest)], order=1, mode="nearest")
        for one, ratio in (channel_maps[index] for index in model.chosen)
    ]
    np.testing.assert_allclose(model.encode(image, Region.of(mask)).T, expected, atol=1e-4)


def test_random_features_lie_where_they_look():
    """With symmetric kernels, a spot's response must be centred on the spot."""
    model = ResNetFeatures((1, 160, 176), layers=(1, 2), features=3, pretrained=False)
    for name, weight in model.backbone.named_parameters():
        weight.fill_(1 / weight[0].numel() if name.endswith("weight") else 0)
    image = np.full((1, 1, 160, 176), 0.5, "f4")
    everywhere, spotted = Region.of(image[0] > 0), image.copy()
    spotted[..., 78:83, 86:91] = 1
    for change in (model.encode(spotted, everywhere) - model.encode(image, everywhere)).T:
        np.testing.assert_allclose(ndimage.center_of_mass(change.view(160, 176).numpy()), (80, 88), atol=0.05)


def test_trained_features_are_stacked_and_stretched_by_torchs_own_rules():
    model, slices = ResNetFeatures((1, 37, 22), layers=(1, 2), features=192), torch.rand(2, 1, 37, 22)
    fine, coarse = (maps.movedim(-1, 1) for maps in model.layer_maps(slices))
    stacked = torch.cat([fine, functional.interpolate(coarse, fine.shape[2:])], dim=1)[:, model.chosen]
    expected = functional.interpolate(stacked, (37, 22), mode="bilinear").movedim(1, -1).flatten(0, 2)
    found = model.encode(slices.swapaxes(0, 1).numpy(), Region.of(np.ones((2, 37, 22), bool)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_grey_is_three_equal_colours_and_further_channels_add_features():
    slices, models = torch.rand(2, 4, 12, 9), {}
    for channels in (1, 3, 4):
        torch.manual_seed(0)
        models[channels] = ResNetFeatures((channels, 12, 9), layers=(1,), features=4).layer_maps
    expected = torch.cat([models[3](slices[:, :3])[0], models[3](slices[:, [3, 3, 3]])[0]], dim=-1)
    torch.testing.assert_close(models[4](slices)[0], expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(models[1](slices[:, 3:])[0], expected[..., 64:], atol=1e-5, rtol=1e-4)


def test_the_flows_log_determinant_is_its_jacobians():
    torch.manual_seed(0)
    flow, maps = MapFlow(4, steps=3, hidden=5), torch.randn(1, 3, 2, 4)
    for weight in flow.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    jacobian = torch.autograd.functional.jacobian(lambda x: flow(x)[0], maps).reshape(24, 24)
    torch.testing.assert_close(flow(maps)[1][0], jacobian.slogdet().logabsdet, atol=1e-4, rtol=1e-4)


def test_a_new_fastflow_scores_and_loses_half_the_squared_z_score_of_its_features():
    model, image = FastFlow((1, 21, 13), layers=(1,), noise=0, pretrained=False), torch.rand(3, 1, 21, 13)
    (maps,) = model.layer_maps(image)
    model.flows[0].standardize_on(maps)
    deviation = maps.numpy().std((0, 1, 2))
    halves = np.square((maps.numpy() - maps.numpy().mean((0, 1, 2))) / deviation.clip(deviation.mean() / 10)) / 2
    assert model.losses(image[:, None]).terms["negative_log_likelihood"].item() == pytest.approx(halves.mean(), 1e-4)
    mask = np.zeros((3, 21, 13), bool)
    mask[::2, 4::4, 8::4] = True
    found = model.score(image.swapaxes(0, 1).numpy(), Region.of(mask))
    np.testing.assert_allclose(found, halves.mean(-1)[::2, 1:, 2:].ravel(), rtol=1e-3)


def lowest_auroc(run, detector="default"):
    rows = read_rows(run / "evaluation/metrics.tsv")
    return min(float(row["auroc"]) for row in rows if row["detector"] == detector and row["group"] == "patient")


@pytest.mark.parametrize("preset", ["padim", "resnet-ocsvm", "fastflow"])
def test_each_preset_finds_the_lesion_with_random_weights(preset, table, tmp_path):
    assert lowest_auroc(train(preset, tmp_path / "run", table, RANDOM)) > 0.8


def test_the_features_work_in_any_scope(table, tmp_path):
    run = train("padim", tmp_path / "run", table, RANDOM | SMALL | {"evaluation.after_training": "none"})
    for detector in ("loc", "gaussian-loc"):
        fit(run, detector)
    evaluate(run)
    assert min(lowest_auroc(run, "loc"), lowest_auroc(run, "gaussian-loc")) > 0.8


@pytest.mark.parametrize("preset", ["padim", "fastflow"])
def test_a_file_is_found_from_the_config_kept_unchanged_and_not_needed_again(preset, table, tmp_path):
    (tmp_path / "mine").mkdir()
    save_file(timm_layer1(), tmp_path / "mine/weights.safetensors")
    small = "features: 16" if preset == "padim" else "flow_steps: 2"
    (tmp_path / "mine/config.yaml").write_text(
        f"extends: {preset}\nmodel: {{weights_file: weights.safetensors, layers: [1], {small}}}"
    )
    run = train(tmp_path / "mine/config.yaml", tmp_path / "run", table, QUICK | {"evaluation.after_training": "test"})
    shutil.rmtree(tmp_path / "mine")
    evaluate(run, out=tmp_path / "again")
    assert_same_maps(run / "evaluation", tmp_path / "again")
    network, stored = FrozenResNet("resnet18", (1,)), read_checkpoint(run / "checkpoints/last.ckpt")["state_dict"]
    network.load_timm(timm_layer1(), "test")
    assert all(torch.equal(stored[f"backbone.{name}"], tensor) for name, tensor in network.state_dict().items())


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """The Hub's client, offline and with nothing downloaded."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("content", "changes", "message"),
    [
        (None, {}, "does not exist"),
        (b"PK\x03\x04 a zipped pickle", {}, "cannot be read as a safetensors"),
        (save(timm_layer1()), {"model.backbone": "resnet50"}, r"layer1.0.conv1.weight is \(64, 64, 3, 3\)"),
        (save(timm_layer1()), {"model.layers": "1,2"}, "layer2.0.conv1.weight is absent"),
        (save(timm_layer1() | {"layer1.2.bn1.bias": torch.ones(64)}), {}, "does not hold timm's resnet18"),
        (save(timm_layer1() | {"bn1.bias": torch.full([64], np.nan)}), {}, "NaN"),
        (None, {"model.pretrained": False}, "Set only one"),
        (None, {"model.backbone": "vit_base"}, "one of resnet18"),
        (None, {"model.backbone": "resnet18.a/../b"}, "one of resnet18"),
        (None, {"model.features": 65}, "only 64 channels"),
        (None, {"model.weights_file": None}, "not on this machine.*--model.weights_file.*--model.pretrained false"),
    ],
    ids=range(11),
)
def test_bad_weights_are_refused_before_a_run_is_made(content, changes, message, table, tmp_path, empty_cache):
    if content:
        (tmp_path / "weights").write_bytes(content)
    with pytest.raises(UserError, match=message):
        train("padim", tmp_path / "run", table, QUICK | SMALL | {"model.weights_file": tmp_path / "weights"} | changes)
    assert not (tmp_path / "run").exists()


def test_a_download_sends_no_token_or_telemetry_and_happens_once(empty_cache, monkeypatch):
    content, requests = save({"conv1.weight": torch.ones(2)}), []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append((self.path, str(self.headers).lower()))
            self.send_response(200 if "resnet18" in self.path else 503)
            for name, value in {"X-Repo-Commit": "a" * 40, "ETag": "b" * 64, "Content-Length": len(content)}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_private")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            path, first = fetch("resnet18.a1_in1k"), len(requests)
            assert (fetch("resnet18.a1_in1k"), len(requests)) == (path, first)
            with pytest.raises(UserError, match="cannot be downloaded"):
                fetch("resnet50.a1_in1k")
        finally:
            server.shutdown()
    assert len(requests) == first + 1  # no retries
    assert load_file(path)["conv1.weight"].tolist() == [1, 1]
    for asked, headers in requests:
        assert asked.endswith("/model.safetensors")
        assert not any(word in headers for word in ("authorization", "hf_private", "torch/", "agent/"))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["padim", "fastflow"])
def test_two_processes(preset, table, tmp_path):
    chosen = flags(RANDOM | {"data.subjects": table, "trainer.devices": 2, "trainer.accelerator": "cpu"})
    done = uad("train", "--config", preset, "--out", tmp_path / "run", *chosen)
    assert done.returncode == 0, done.stderr
    assert lowest_auroc(tmp_path / "run") > 0.8
