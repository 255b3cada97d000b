"""Discriminators of latents and of volumes. Each returns logits `[n]`, positive for what it takes to be real.

They have no batch norm, through which a batch of real samples would give itself away.
"""

from torch import Tensor, nn

from uad_lightning.networks.layers import Dense
from uad_lightning.networks.volume import LEAK, Pad, channels_last, halvings


def latent_critic(latent_size: int, width: int, depth: int) -> nn.Sequential:
    """A perceptron with `depth` hidden layers, for `[n, latent_size]`."""
    inputs = [latent_size] + [width] * (depth - 1)
    hidden = [layer for size in inputs for layer in (Dense(size, width), nn.LeakyReLU(LEAK))]
    return nn.Sequential(*hidden, Dense(width, 1), nn.Flatten(0))


class VolumeCritic(nn.Module):
    """Strided convolutions for `[n, *shape]`, and a linear read-out of the last features, averaged over space."""

    def __init__(self, shape: tuple[int, ...], widths: tuple[int, ...]) -> None:
        super().__init__()
        self.pad = Pad(list(shape[1:]), 2 ** len(widths))
        self.convolutions = channels_last(nn.Sequential(*halvings(shape[0], widths, bias=True)))
        self.activation, self.read_out = nn.LeakyReLU(LEAK), Dense(widths[-1], 1)

    def forward(self, volumes: Tensor, layer: int | None = None) -> Tensor:
        """The logits or, given a `layer` counted from 1, the features `[n, width, z, y, x]` after it."""
        features = self.pad(volumes)
        for convolution in list(self.convolutions)[:layer]:
            features = self.activation(convolution(features))
        return features if layer else self.read_out(features.mean((2, 3, 4))).flatten()
