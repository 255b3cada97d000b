"""The mean that training uses, against autograd's mean of the single losses."""

import pytest
import torch

from uad_lightning.solvers import ocsvm_hinge


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("with_losses", [0, 0.5])
def test_the_mean_and_its_gradient_are_those_of_the_losses(dtype, with_losses):
    latents = torch.randn(3, 21, 4, dtype=dtype, generator=torch.Generator().manual_seed(0), requires_grad=True)
    result = ocsvm_hinge(latents, 0.2, expander=0.7)
    rest = with_losses and with_losses * result.loss.square().sum()
    ours, plain = 3 * result.mean + rest, 3 * result.loss.mean() + rest
    assert ours == plain > 0
    torch.testing.assert_close(*(torch.autograd.grad(value, latents, retain_graph=True) for value in (ours, plain)))
