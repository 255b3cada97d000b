"""A normalising flow on feature maps."""

import math

import torch
from torch import Tensor, nn
from zuko.transforms import MonotonicAffineTransform

MAX_LOG_SCALE = 2.0


class Coupling(nn.Module):
    """Shuffles the channels, scales and shifts each, and lets one half scale and shift the other.

    The last of these comes from two convolutions with a ReLU between them. A new step only shuffles.
    """

    order: Tensor

    def __init__(self, channels: int, hidden: int, kernel: int) -> None:
        super().__init__()
        self.register_buffer("order", torch.randperm(channels))
        self.shift, self.log_scale = nn.Parameter(torch.zeros(channels)), nn.Parameter(torch.zeros(channels))
        first = nn.Conv2d(channels // 2, hidden, kernel, padding=kernel // 2)
        last = nn.Conv2d(hidden, channels, kernel, padding=kernel // 2)
        for weight in last.parameters():
            nn.init.zeros_(weight)
        self.conditioner = nn.Sequential(first, nn.ReLU(inplace=True), last)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """For `[n, h, w, channels]`, with an even number of channels: the output, and log |det| `[n]`."""
        shuffled = maps.gather(-1, self.order.expand_as(maps))
        kept, changed = torch.addcmul(self.shift, shuffled, self.log_scale.exp()).chunk(2, dim=-1)
        shift, scale = self.conditioner(kept.contiguous().movedim(-1, 1)).movedim(1, -1).float().chunk(2, dim=-1)
        changed, log_det = MonotonicAffineTransform(shift, scale, math.exp(-MAX_LOG_SCALE)).call_and_ladj(changed)
        positions = maps.shape[1] * maps.shape[2]
        return torch.cat([kept, changed], dim=-1), log_det.sum((1, 2, 3)) + positions * self.log_scale.sum()


class MapFlow(nn.Module):
    """`steps` couplings, whose kernels are 3×3 and 1×1 in turn. Its input is first standardised, channel by channel."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, channels: int, steps: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("deviation", torch.ones(channels))
        self.steps = nn.ModuleList(Coupling(channels, hidden, 1 if step % 2 else 3) for step in range(steps))

    def standardize_on(self, maps: Tensor) -> None:
        """A channel that hardly fires in `maps` is given a tenth of the mean deviation."""
        deviation, mean = torch.std_mean(maps.flatten(0, -2), dim=0, correction=0)
        self.mean.copy_(mean)
        self.deviation.copy_(deviation.maximum(deviation.mean() / 10).clamp(min=1e-12))

    def forward(self, maps: Tensor, noise: float = 0.0) -> tuple[Tensor, Tensor]:
        """For `[n, h, w, channels]`: the output, and log |det| `[n]` with respect to the standardised input.

        Gaussian noise of deviation `noise` is added to that input.
        """
        z, total = (maps.float() - self.mean) / self.deviation, self.mean.new_zeros(len(maps))
        if noise:
            z = z.add(torch.randn_like(z), alpha=noise)
        for step in self.steps:
            z, log_det = step(z)
            total = total + log_det
        return z, total
