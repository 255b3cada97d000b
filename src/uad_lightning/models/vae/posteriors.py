"""Posteriors: from the encoder's output `[n, moments · d]` to latents."""

from abc import ABC, abstractmethod
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.distributions import Independent

from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import Weight
from uad_lightning.models.vae.parts import Code, LossPart, diagonal_gaussian
from uad_lightning.networks.backbone import Backbone
from uad_lightning.networks.flows import AutoregressiveFlow, PlanarFlow, RadialFlow
from uad_lightning.networks.volume import Width, Widths

MAX_LOG_VARIANCE = 12.0


class Posterior(LossPart, ABC):
    """q(z|x). `moments` is the number of encoder outputs for each latent dimension."""

    moments = 1

    @abstractmethod
    def forward(self, encoded: Tensor, samples: int) -> Code:
        """Draw `samples` latents for each volume."""

    def centre(self, encoded: Tensor) -> Tensor:
        """The latents `[n, d]` that reconstructions are made from. No noise is drawn."""
        return self(encoded, 1).z[0]


class PointPosterior(Posterior):
    """z is the encoder's output, as in a plain auto-encoder.

    Example:
        >>> import torch
        >>> PointPosterior()(torch.tensor([[1.0, 2.0]]), samples=1).z
        tensor([[[1., 2.]]])
    """

    def forward(self, encoded: Tensor, samples: int) -> Code:
        return Code(encoded.expand(samples, -1, -1))


class GaussianPosterior(Posterior):
    """N(μ, diag σ²), sampled as μ + σε (Kingma and Welling 2014).

    Example:
        >>> import torch
        >>> gaussian = GaussianPosterior()(torch.tensor([[1.0, 2.0, 0.0, 0.0]]), samples=1).gaussian
        >>> gaussian.mean, gaussian.stddev
        (tensor([[1., 2.]]), tensor([[1., 1.]]))
    """

    moments = 2

    @staticmethod
    def distribution(encoded: Tensor) -> Independent:
        """log σ² is bounded smoothly, so that it keeps a gradient and its exponential stays finite."""
        mean, unbounded = encoded.chunk(2, dim=-1)
        return diagonal_gaussian(mean, (MAX_LOG_VARIANCE / 2 * torch.tanh(unbounded / MAX_LOG_VARIANCE)).exp())

    def forward(self, encoded: Tensor, samples: int) -> Code:
        gaussian = self.distribution(encoded)
        z = gaussian.rsample((samples,))
        return Code(z, gaussian.log_prob(z), gaussian)

    def centre(self, encoded: Tensor) -> Tensor:
        return self.distribution(encoded).mean


class FlowPosterior(Posterior):
    """A Gaussian sample z₀ sent through flows: log q(z) = log q₀(z₀) − Σ log |det|. The centre takes the same way."""

    moments = 2

    @abstractmethod
    def make_flows(self, size: int) -> list[nn.Module]:
        """The flows in order, for latents of this size."""

    def build(self, backbone: Backbone) -> None:
        self.flows = nn.ModuleList(self.make_flows(backbone.latent_size))

    def forward(self, encoded: Tensor, samples: int) -> Code:
        gaussian = GaussianPosterior.distribution(encoded)
        start = gaussian.rsample((samples,))
        z, log_determinant = self.transport(start)
        return Code(z, gaussian.log_prob(start) - log_determinant)

    def centre(self, encoded: Tensor) -> Tensor:
        return self.transport(GaussianPosterior.distribution(encoded).mean)[0]

    def transport(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """`z` `[..., d]` after all the flows, and their summed log-determinants `[...]`."""
        total = z.new_zeros(z.shape[:-1])
        for flow in self.flows:
            z, log_determinant = flow(z)
            total = total + log_determinant
        return z, total


class LinearFlowPosterior(FlowPosterior):
    """Planar and radial flows, in the order of `flows` (Rezende and Mohamed 2015).

    Example:
        >>> import torch
        >>> from uad_lightning.models import VolumeAutoEncoder
        >>> model = VolumeAutoEncoder(input_shape=(1, 8, 8, 8), posterior=LinearFlowPosterior(("planar", "radial")))
        >>> list(model.losses(torch.rand(2, 1, 1, 8, 8, 8)).terms)
        ['reconstruction', 'kl']
    """

    def __init__(self, flows: tuple[Literal["planar", "radial"], ...] = ("planar", "radial", "planar")) -> None:
        super().__init__()
        self.kinds = flows

    def make_flows(self, size: int) -> list[nn.Module]:
        return [PlanarFlow(size) if kind == "planar" else RadialFlow(size) for kind in self.kinds]


class AutoregressivePosterior(FlowPosterior):
    """Inverse autoregressive flow (Kingma et al. 2016): `blocks` masked perceptrons, in alternating order.

    Example:
        >>> import torch
        >>> from uad_lightning.models import VolumeAutoEncoder
        >>> model = VolumeAutoEncoder(input_shape=(1, 8, 8, 8), posterior=AutoregressivePosterior(hidden=(16,)))
        >>> list(model.losses(torch.rand(2, 1, 1, 8, 8, 8)).terms)
        ['reconstruction', 'kl']
    """

    def __init__(self, blocks: Annotated[int, Field(ge=1, le=64)] = 2, hidden: Widths = (128, 128, 128)) -> None:
        super().__init__()
        self.blocks, self.hidden = blocks, hidden

    def make_flows(self, size: int) -> list[nn.Module]:
        if size < 2:
            raise UserError("An autoregressive flow needs a network.latent_size of 2 or more.")
        return [AutoregressiveFlow(size, self.hidden, reverse=block % 2 == 1) for block in range(self.blocks)]


class QuantizedPosterior(Posterior):
    """Each piece of the latent vector becomes its nearest code (van den Oord et al. 2017).

    Gradients pass straight through. A code is the moving average of the pieces that chose it, on all ranks.

    Args:
        codes: The size of the codebook, which all pieces share.
        code_size: The length of a piece.
        commitment: The weight of ‖encoder's output − codes‖².
        decay: The share of the moving average that each step keeps.

    Example:
        >>> import torch
        >>> code = QuantizedPosterior(codes=2, code_size=4).eval()(torch.randn(50, 4), samples=1)
        >>> len(code.z[0].round(decimals=3).unique(dim=0)), list(code.terms)
        (2, ['commitment'])
    """

    def __init__(
        self,
        codes: Width = 512,
        code_size: Width = 4,
        commitment: Weight = 0.25,
        decay: Annotated[float, Field(gt=0, lt=1)] = 0.99,
    ) -> None:
        from monai.networks.layers import EMAQuantizer  # Other models should not wait for MONAI.

        super().__init__()
        self.code_size, self.commitment = code_size, commitment
        self.quantizer = EMAQuantizer(2, codes, code_size, commitment_cost=1.0, decay=decay)
        # From MONAI's start of zero, the first step would throw every unused code far away.
        self.quantizer.ema_cluster_size.fill_(1)

    def build(self, backbone: Backbone) -> None:
        if backbone.latent_size % self.code_size:
            raise UserError(
                f"posterior.code_size is {self.code_size}, but must divide the latent size, {backbone.latent_size}."
            )

    def forward(self, encoded: Tensor, samples: int) -> Code:
        quantized, mean_square, _ = self.quantizer(encoded.reshape(-1, self.code_size, 1, 1))
        terms = {"commitment": self.commitment * encoded.shape[1] * mean_square}
        return Code(quantized.reshape_as(encoded).expand(samples, -1, -1), terms=terms)
