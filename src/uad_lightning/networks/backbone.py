"""An encoder and decoder, with the intensity scale that they work on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from uad_lightning.networks.volume import VolumeArchitecture

FIRST_SCALE, LAST_SCALE = 5e-4, 1e-2
"""The size of a standardised decoder's first and last weights at the start. With small first weights, a few steps
outweigh their random pattern, and batch norm makes up the scale. With small last ones, it starts at the mean image."""


class Backbone(nn.Module):
    """Maps volumes `[n, *shape]` to `moments` vectors of `latent_size` each, and latents back to volumes.

    With `standardize`, the encoder sees (x − mean) / unit, and the decoder's output y stands for mean + spread · y.
    `mean` and `spread` are each voxel's mean and standard deviation in the training controls, and `unit` is each
    channel's typical spread. Without it, the encoder sees x, the output is sigmoid(y), and `unit` is 1.
    """

    mean: Tensor
    spread: Tensor
    unit: Tensor

    def __init__(
        self, architecture: VolumeArchitecture, shape: tuple[int, ...], moments: int, standardize: bool
    ) -> None:
        super().__init__()
        self.shape, self.latent_size, self.standardize = shape, architecture.latent_size, standardize
        self.encoder, self.decoder = architecture.build(shape, moments * self.latent_size)
        self.register_buffer("unit", torch.ones(shape[0], 1, 1, 1))
        if standardize:
            self.register_buffer("mean", torch.zeros(shape))
            self.register_buffer("spread", torch.ones(shape))
            first, *_, last = (layer for layer in self.decoder if hasattr(layer, "weight"))
            for layer, scale in ((first, FIRST_SCALE), (last, LAST_SCALE)):
                for weight in layer.parameters():
                    nn.init.normal_(weight, std=scale)

    @torch.no_grad()
    def measure(self, volumes: Tensor) -> None:
        """Take the statistics of `volumes` `[scans, *shape]`, which may be memory-mapped: they are read by slice."""
        if self.standardize:
            for z, slices in enumerate(volumes.unbind(2)):
                self.spread[:, z], self.mean[:, z] = torch.std_mean(slices, dim=0, correction=0)
            for unit, spread in zip(self.unit, self.spread, strict=True):
                if spread.any():
                    unit.fill_(spread[spread > 0].square().mean().sqrt())

    def encode(self, volumes: Tensor) -> Tensor:
        return self.encoder(self.scale(volumes))

    def scale(self, volumes: Tensor) -> Tensor:
        """`volumes` as a network should see them."""
        return (volumes - self.mean) / self.unit if self.standardize else volumes

    def decode(self, latents: Tensor) -> Tensor:
        """Volumes `[..., *shape]` from latents `[..., latent_size]`, in the latents' precision."""
        output = self.decoder(latents.reshape(-1, self.latent_size)).to(latents.dtype)
        volumes = torch.addcmul(self.mean, self.spread, output) if self.standardize else output.sigmoid()
        return volumes.view(*latents.shape[:-1], *self.shape)

    @contextmanager
    def frozen_statistics(self) -> Iterator[None]:
        """Batch norm uses its running statistics and leaves them alone: for inputs that are not training scans."""
        training = self.training
        try:
            self.eval()
            yield
        finally:
            self.train(training)
