"""Invertible maps of latents `[..., size]`. Each returns its output and log |det ∂output/∂input| `[...]`.

Each starts near the identity, and is invertible for any value of its parameters.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from zuko.flows import MaskedAutoregressiveTransform

START = 1e-2
"""The scale of the parameters that take a new flow away from the identity."""
SOFTPLUS_OF_ONE = math.log(math.e - 1)


class PlanarFlow(nn.Module):
    """z + û·tanh(wᵀz + b), where û is u moved along w until wᵀû > −1 (Rezende and Mohamed 2015, A.1)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.u = nn.Parameter(START * torch.randn(size))
        self.w = nn.Parameter(torch.randn(size) / math.sqrt(size))
        self.b = nn.Parameter(torch.zeros(()))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        overlap = self.w @ self.u
        bounded = functional.softplus(overlap + SOFTPLUS_OF_ONE) - 1
        direction = self.u + (bounded - overlap) * self.w / (self.w @ self.w)
        step = torch.tanh(z @ self.w + self.b)
        return z + step[..., None] * direction, torch.log1p((1 - step.square()) * bounded)


class RadialFlow(nn.Module):
    """z + β(z − c) / (α + ‖z − c‖), with α > 0 and β > −α (Rezende and Mohamed 2015, A.2)."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.randn(size))
        self.shape = nn.Parameter(START * torch.randn(2))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        alpha, total = functional.softplus(self.shape)
        offset = z - self.centre
        reach = alpha + offset.norm(dim=-1)
        gain = (total - alpha) / reach
        return z + gain[..., None] * offset, (z.shape[-1] - 1) * gain.log1p() + (gain * alpha / reach).log1p()


class AutoregressiveFlow(nn.Module):
    """zᵢ·exp(sᵢ) + mᵢ, where a masked perceptron gives s and m from the z before i, or after it if `reverse`."""

    def __init__(self, size: int, hidden: tuple[int, ...], reverse: bool) -> None:
        super().__init__()
        order = torch.arange(size)
        self.transform = MaskedAutoregressiveTransform(
            size, order=order.flip(0) if reverse else order, hidden_features=hidden
        )
        for weight in self.transform.hyper[-1].parameters():
            nn.init.normal_(weight, std=START)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        return self.transform().call_and_ladj(z)
