import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from uad_lightning import UserError
from uad_lightning.networks import ConvSiamNew1, fused
from uad_lightning.networks.banded import run_on_patches
from uad_lightning.networks.dense import encode_densely


def test_the_default_takes_a_patch_to_16_latents_and_back():
    encoder, decoder = ConvSiamNew1().build(channels=2, size=15)
    codes = encoder(torch.rand(5, 2, 15, 15))
    assert codes.shape == (5, 16, 1, 1)
    assert decoder(codes).shape == (5, 2, 15, 15)


@pytest.mark.parametrize("size", [13, 17])
def test_a_patch_that_the_strides_would_crop_is_refused(size):
    with pytest.raises(UserError, match="15 plus a multiple of 3"):
        ConvSiamNew1().build(1, size)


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
