"""What every part of the volume auto-encoder's loss shares, and the records that parts are given.

Shapes use `n` for the volumes of a batch, `samples` for the latents drawn for each, and `d` for the latent size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Size, Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from uad_lightning.core.settings import Component
from uad_lightning.networks.backbone import Backbone

Terms = dict[str, Tensor]
"""Weighted loss terms by name. Each is `[samples, n]`, or `[n]` or a scalar where it is the same for all."""


class LossPart(nn.Module, Component):
    """One replaceable part of the loss. Its constructor takes its settings."""

    def __init__(self) -> None:
        super().__init__()

    def build(self, backbone: Backbone) -> None:
        """Make the layers whose sizes follow the backbone's. A later call replaces them."""

    def start_from(self, volumes: Tensor) -> None:
        """See the training controls `[scans, *backbone.shape]` before training. They may be memory-mapped."""


@dataclass(frozen=True)
class Code:
    """A batch's latents.

    Args:
        z: What the decoder is given, `[samples, n, d]`.
        log_density: log q(z|x), `[samples, n]`, if the posterior has a density.
        gaussian: q(z|x) itself, if it is a diagonal Gaussian.
        terms: The posterior's own loss terms.
    """

    z: Tensor
    log_density: Tensor | None = None
    gaussian: Independent | None = None
    terms: Terms = field(default_factory=dict)


@dataclass(frozen=True)
class Pass:
    """A batch's way through the model: `volumes` `[n, *shape]`, their code, and `rebuilt` `[samples, n, *shape]`."""

    volumes: Tensor
    code: Code
    rebuilt: Tensor
    prior: Distribution
    backbone: Backbone


class _Normal(Normal):
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """The same draws as torch's, which first reads the deviations back from a GPU to check them."""
        return self.rsample(Size(sample_shape)).detach()


def diagonal_gaussian(mean: Tensor, deviation: Tensor) -> Independent:
    """Over the last axis. It checks no values: that would make a GPU wait, and the loss is checked anyway."""
    return Independent(_Normal(mean, deviation, validate_args=False), 1, validate_args=False)
