import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from uad_lightning import UserError
from uad_lightning.networks import (
    ConvSiamAlaverdyan,
    ConvSiamChannel,
    ConvSiamNew1,
    ConvSiamNew2,
    ConvSiamResidual,
    SiamFullyConnected,
    dense,
    fused,
)
from uad_lightning.networks.banded import run_on_patches
from uad_lightning.networks.dense import encode_densely

FollowingNew1 = partial(ConvSiamNew1, None, None)
NETWORKS = [FollowingNew1, ConvSiamNew2, ConvSiamAlaverdyan, ConvSiamResidual, ConvSiamChannel, SiamFullyConnected]


def layout(encoder):
    return [(layer.kernel_size[0], layer.stride[0]) for layer in encoder.modules() if isinstance(layer, nn.Conv2d)]


def with_random_norms(encoder):
    for layer in encoder.modules():
        if hasattr(layer, "running_var"):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.5, 1.5)
    return encoder.eval().requires_grad_(False)


def patch_by_patch(encoder, slices, size, mask, dims):
    depth = size if dims == 3 else 1
    cut = [slices[z : z + depth, :, y : y + size, x : x + size].transpose(0, 1) for z, y, x in mask.nonzero().tolist()]
    return encoder(torch.stack(cut) if dims == 3 else torch.stack(cut)[:, :, 0]).flatten(1)


def test_the_default_takes_a_patch_to_16_latents_and_back():
    encoder, decoder = ConvSiamNew1().build(channels=2, size=15)
    codes = encoder(torch.rand(5, 2, 15, 15))
    assert codes.shape == (5, 16, 1, 1)
    assert decoder(codes).shape == (5, 2, 15, 15)


@pytest.mark.parametrize("size", [13, 17])
def test_a_patch_that_the_strides_would_crop_is_refused(size):
    with pytest.raises(UserError, match="15 plus a multiple of 3"):
        ConvSiamNew1().build(1, size)


@pytest.mark.parametrize("network", NETWORKS[:-1])
def test_a_patch_too_small_for_a_networks_own_layers_is_refused(network):
    with pytest.raises(UserError, match="at least 9"):
        network().build(1, 7)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(("size", "dims"), [(size, 2) for size in (9, 11, 13, 15, 17, 21, 27, 63)] + [(9, 3), (15, 3)])
def test_every_network_rebuilds_every_size_from_few_latents(network, size, dims):
    encoder, decoder = network().build(2, size, dims)
    patches = torch.rand(2, 2, *[size] * dims)
    codes = encoder(patches)
    side = 3 if size == 9 and network in (ConvSiamNew2, ConvSiamAlaverdyan) else 1 + (network is ConvSiamAlaverdyan)
    assert codes.shape == (2, 16, *[side] * dims)
    rebuilt = decoder(codes)
    assert rebuilt.shape == patches.shape
    assert 0 <= rebuilt.min() <= rebuilt.max() <= 1


def test_layers_follow_the_patch_size_unless_they_are_given():
    assert layout(FollowingNew1().build(1, 9)[0]) == [(3, 1)] * 4
    assert layout(FollowingNew1().build(1, 15)[0]) == [(5, 1), (3, 1), (3, 3), (3, 1)]
    assert layout(FollowingNew1().build(1, 27)[0]) == [(5, 1), (3, 1), (3, 3), (7, 1)]
    assert layout(ConvSiamResidual().build(1, 15)[0]) == [(3, 1)] * 7
    # The thesis's 272 and 416 are 17×16 and 26×16.
    for network, side in [(ConvSiamNew1(), 17), (ConvSiamAlaverdyan(last_kernel=3), 26)]:
        assert network.build(3, 63)[0](torch.rand(2, 3, 63, 63)).shape == (2, 16, side, side)


@pytest.mark.parametrize("size", [9, 15, 17, 21, 63])
@pytest.mark.parametrize("network", [network for network in NETWORKS if network is not ConvSiamAlaverdyan])
def test_no_pixel_is_dropped(network, size):
    torch.manual_seed(0)
    encoder, patches = network().build(1, size)[0].eval(), torch.randn(4, 1, size, size, requires_grad=True)
    encoder(patches).square().sum().backward()
    assert patches.grad.abs().sum(0).all()


def test_each_channel_keeps_to_its_own_path_until_the_last_layer():
    paths, patches = ConvSiamChannel().build(3, 15)[0][:-3].eval(), torch.rand(2, 3, 15, 15)
    changed = patches.clone()
    changed[:, 1] += 1
    assert (paths(patches) != paths(changed)).any(0).flatten(1).any(1).tolist() == [False] * 8 + [True] * 8 + [
        False
    ] * 8


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(("size", "dims"), [(9, 2), (15, 2), (27, 2), (9, 3), (15, 3)])
def test_dense_latents_are_those_of_each_patch(network, size, dims, monkeypatch):
    torch.manual_seed(0)
    encoder = with_random_norms(network().build(2, size, dims)[0])
    mask = torch.rand(size + 1 if dims == 3 else 3, 2, 3) < 0.5
    slices = torch.rand(len(mask) + (size - 1) * (dims == 3), 2, size + 1, size + 2)
    monkeypatch.setitem(dense.VOXELS_AT_ONCE, "cpu", 2 * slices[0, 0].numel())
    monkeypatch.delattr(dense, "_by_slices" if network is SiamFullyConnected else "_by_patches")
    found = encode_densely(encoder, slices, size, mask, dims)
    torch.testing.assert_close(found, patch_by_patch(encoder, slices, size, mask, dims), atol=2e-5, rtol=1e-4)


@given(
    st.sampled_from([2, 3]),
    st.integers(1, 2),
    st.lists(st.tuples(st.booleans(), st.integers(1, 3), st.integers(1, 2)), min_size=1, max_size=3),
    st.sampled_from([0.02, 1.0]),
)
def test_any_stack_of_unpadded_layers_encodes_densely(dims, side, layers, density):
    torch.manual_seed(0)
    convolution, pool = (nn.Conv2d, nn.MaxPool2d) if dims == 2 else (nn.Conv3d, nn.MaxPool3d)
    encoder = nn.Sequential(*(pool(k, s) if pools else convolution(2, 2, k, s) for pools, k, s in layers))
    size = side
    for _, kernel, stride in reversed(layers):
        size = size * stride + kernel - 1  # with a remainder at each stride
    mask = torch.rand(2, 3, 4) < density
    mask[1, 2, 0] = True
    slices = torch.rand(2 + (size - 1) * (dims == 3), 2, size + 2, size + 3)
    found = encode_densely(encoder, slices, size, mask, dims)
    torch.testing.assert_close(found, patch_by_patch(encoder, slices, size, mask, dims))


def test_a_padded_encoder_gets_patches_in_small_batches(monkeypatch):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(1, 2, 5, 5, padding=1), nn.GELU(), nn.BatchNorm2d(2)).eval()
    slices, mask, batches = torch.rand(2, 1, 12, 13), torch.ones(2, 8, 9, dtype=torch.bool), []
    expected = patch_by_patch(encoder, slices, 5, mask, 2)
    encoder.register_forward_hook(lambda _, inputs, __: batches.append(len(inputs[0])))
    monkeypatch.setitem(dense.VOXELS_AT_ONCE, "cpu", 10 * 5 * 5)
    torch.testing.assert_close(encode_densely(encoder, slices, 5, mask), expected)
    assert max(batches) == 10


@given(
    st.sampled_from([5, 6, 8, 24]),
    st.integers(1, 3),
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 2), st.integers(1, 4)), min_size=1, max_size=3),
)
def test_the_banded_route_gives_torchs_values_gradients_and_statistics(batch, channels, layers):
    torch.manual_seed(0)
    size = 2
    for kernel, stride, _ in reversed(layers):
        size = (size - 1) * stride + kernel
    encoder, decoder = ConvSiamNew1(*zip(*layers, strict=True)).build(channels, size)
    plain = (encoder + decoder).double()
    banded = copy.deepcopy(plain)
    patches = torch.rand(batch, channels, size, size, dtype=torch.float64)
    expected, found = plain(patches), run_on_patches(banded, patches)
    for output in (expected, found):
        (output - patches).square().sum().backward()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close([p.grad for p in banded.parameters()], [p.grad for p in plain.parameters()])
    torch.testing.assert_close(banded.state_dict(), plain.state_dict())


@given(st.integers(0, 1000), st.sampled_from([0.02, 0.5, 1.0]), st.sampled_from([0.1, 30]), st.integers(1, 40))
def test_the_fused_kernel_gives_torchs_latents_for_any_mask_and_intensity(seed, density, intensity, columns):
    torch.manual_seed(seed)
    encoder, _ = ConvSiamNew1((3, 2, 3), (2, 1, 1), (5, 3, 6)).build(channels=2, size=9)
    for tensor in encoder.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    slices, mask = torch.randn(3, 2, 7 + 8, columns + 8) * intensity, torch.rand(3, 7, columns) < density
    patches = slices.unfold(2, 9, 1).unfold(3, 9, 1).permute(0, 2, 3, 1, 4, 5)[mask]
    assert fused.supports(encoder, 9)
    found = encode_densely(encoder.eval(), slices, 9, mask)
    expected = encoder.double()(patches.double()).flatten(1).float()
    torch.testing.assert_close(found, expected, atol=2e-6 * max(1, intensity), rtol=1e-5)
    assert torch.equal(encode_densely(encoder.float(), slices, 9, torch.ones_like(mask))[mask.flatten()], found)


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_the_fused_kernel_gives_the_same_bits_on_any_number_of_threads(threads, monkeypatch):
    torch.manual_seed(0)
    encoder, slices = ConvSiamNew1().build(1, 15)[0].eval(), torch.rand(6, 1, 18, 20)
    mask = torch.rand(6, 4, 6) < torch.tensor([0, 0.1, 1, 0, 0.5, 0])[:, None, None]
    expected = encode_densely(encoder, slices, 15, mask)
    monkeypatch.setattr(fused, "thread_count", lambda: threads)
    assert torch.equal(encode_densely(encoder, slices, 15, mask), expected)
