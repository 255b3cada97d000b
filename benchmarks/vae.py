"""A 3D VAE's training step at the paper's size, against Pythae with the same network."""

import copy
import math
from collections.abc import Iterator

import torch
from pythae.models import VAE, VAEConfig
from pythae.models.base.base_utils import ModelOutput
from pythae.models.nn import BaseDecoder, BaseEncoder
from torch import Tensor, nn

from benchmarks.timing import Row, median_seconds
from uad_lightning.config.devices import native_precision
from uad_lightning.models import VolumeAutoEncoder
from uad_lightning.networks.layers import FoldedConv3d, FoldedConvTranspose3d

SHAPE, BATCH = (1, 80, 96, 80), 8
PLAIN = {FoldedConv3d: nn.Conv3d, FoldedConvTranspose3d: nn.ConvTranspose3d}


def plain(layers: nn.Sequential) -> nn.Sequential:
    """The same weights in torch's own convolutions and default memory order, as a user of Pythae writes them."""
    twin = copy.deepcopy(layers).to(memory_format=torch.contiguous_format)
    for layer in twin:
        layer.__class__ = PLAIN.get(type(layer), type(layer))
    return twin


class Encoder(BaseEncoder):
    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = plain(layers)

    def forward(self, volumes: Tensor) -> ModelOutput:
        mean, log_variance = self.layers(volumes).chunk(2, dim=1)
        return ModelOutput(embedding=mean, log_covariance=log_variance)


class Decoder(BaseDecoder):
    def __init__(self, layers: nn.Sequential) -> None:
        super().__init__()
        self.layers = plain(layers)

    def forward(self, z: Tensor) -> ModelOutput:
        smallest = self.layers[:2](z).contiguous()
        return ModelOutput(reconstruction=self.layers[2:](smallest).sigmoid())


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    # Pythae halves the squared error, which is a decoder variance of 1.
    ours = VolumeAutoEncoder(
        SHAPE, decoder_variance=1, standardize=False, schedule="constant", dense_rate=1, learning_rate=1e-5
    )
    backbone = ours.backbone
    config = VAEConfig(input_dim=SHAPE, latent_dim=backbone.latent_size)
    peer = VAE(config, Encoder(backbone.encoder), Decoder(backbone.decoder))
    our_optimizer, peer_optimizer = ours.configure_optimizers(), torch.optim.Adam(peer.parameters(), 1e-5)
    volumes, mixed = torch.rand(BATCH, *SHAPE), native_precision("cpu") == "bf16-mixed"
    our_losses, peer_losses = [], []

    def step(optimizer: torch.optim.Optimizer, loss: Tensor) -> float:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def our_step() -> None:
        torch.manual_seed(len(our_losses))
        with torch.autocast("cpu", enabled=mixed):
            terms = ours.losses(volumes[:, None]).terms
        our_losses.append(step(our_optimizer, terms["reconstruction"] + terms["kl"]))

    def peer_step() -> None:
        torch.manual_seed(len(peer_losses))
        peer_losses.append(step(peer_optimizer, peer({"data": volumes}).loss))

    seconds = median_seconds(peer_step, our_step)
    if not all(math.isclose(a, b, rel_tol=0.01) for a, b in zip(our_losses, peer_losses, strict=True)):
        raise RuntimeError(f"The losses disagree: ours are {our_losses}, and Pythae's {peer_losses}.")
    work = f"3D VAE training step, {BATCH} volumes of 80×96×80, {'bfloat16' if mixed else 'float32'}"
    yield Row(work, "Pythae with the same network", *seconds)
