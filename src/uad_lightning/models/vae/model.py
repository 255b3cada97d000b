"""The one auto-encoder of whole volumes. Its variants differ only in the parts of its loss."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from pytorch_lightning.callbacks import Timer
from torch import Tensor

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Positive
from uad_lightning.models.base import Losses, Model
from uad_lightning.models.cooldown import agreed_progress
from uad_lightning.models.vae.adversaries import Adversary
from uad_lightning.models.vae.distances import Distance, SquaredError
from uad_lightning.models.vae.parts import LossPart, Pass
from uad_lightning.models.vae.posteriors import GaussianPosterior, Posterior
from uad_lightning.models.vae.priors import Prior, StandardPrior, VampPrior
from uad_lightning.models.vae.reductions import Reduction
from uad_lightning.models.vae.regularisers import KLDivergence, Regulariser
from uad_lightning.networks.backbone import Backbone
from uad_lightning.networks.layers import exact_convolutions, full_precision
from uad_lightning.networks.slices import warm_batch_norms
from uad_lightning.networks.volume import StridedVolumeNetwork, VolumeArchitecture

WARM_UP = 0.05
"""The share of a cosine schedule's steps over which the learning rate rises."""


class VolumeAutoEncoder(Model):
    """Rebuilds whole volumes from one latent vector each (Hassanaly et al. 2023). By default it is a VAE.

    The loss is reduction(distance / (2 · decoder_variance) + regulariser) + adversary.

    Args:
        network: The layout of the encoder and decoder.
        posterior: q(z|x). By default a diagonal Gaussian.
        prior: p(z). By default N(0, I).
        regulariser: By default KL(q(z|x) ‖ p(z)).
        distance: The reconstruction term. By default the summed squared error.
        reduction: How the samples of z are combined. By default there is one.
        adversary: A critic and its terms. By default there is none.
        decoder_variance: σ² of p(x|z). The larger it is, the more the other terms weigh.
        standardize: Work on differences from the training controls' mean image, in units of their spread.
            Otherwise the decoder ends in a sigmoid, and intensities must lie in [0, 1].
        crop: Work on the bounding box of the training controls' brains. Beyond it, reconstructions are zero.
        schedule: `cosine` warms the learning rate up, then lowers it to zero at the last step.
        dense_rate: The step size of the encoder's dense layer, as a multiple of `learning_rate`. Adam moves each
            weight about equally far, so at the full rate its many inputs would throw the latents about.
        max_weights: A larger network is refused before it is allocated. Training takes 16 bytes a weight.

    Example:
        >>> import torch
        >>> model = VolumeAutoEncoder(input_shape=(1, 8, 8, 8))
        >>> list(model.losses(torch.rand(2, 1, 1, 8, 8, 8)).terms)
        ['reconstruction', 'kl']
    """

    box: Tensor

    def __init__(
        self,
        input_shape: tuple[int, ...],
        network: VolumeArchitecture | None = None,
        posterior: Posterior | None = None,
        prior: Prior | None = None,
        regulariser: Regulariser | None = None,
        distance: Distance | None = None,
        reduction: Reduction | None = None,
        adversary: Adversary | None = None,
        decoder_variance: Positive = 2.0,
        standardize: bool = True,
        crop: bool = True,
        schedule: Literal["cosine", "constant"] = "cosine",
        dense_rate: Positive = 0.2,
        max_weights: Positive = 3e8,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.architecture = network or StridedVolumeNetwork()
        self.posterior, self.prior = posterior or GaussianPosterior(), prior or StandardPrior()
        self.regulariser, self.distance = regulariser or KLDivergence(), distance or SquaredError()
        self.reduction, self.adversary = reduction or Reduction(), adversary
        self.decoder_variance, self.standardize, self.crop = decoder_variance, standardize, crop
        self.schedule, self.dense_rate = schedule, dense_rate
        self._check_size(max_weights)
        self._check_parts()
        self._build([[0, side] for side in input_shape[1:]])

    @property
    def parts(self) -> list[LossPart]:
        return [child for child in self.children() if isinstance(child, LossPart)]

    @property
    def weights_from_scans(self) -> list[str]:
        return ["prior.pseudo_inputs"] if isinstance(self.prior, VampPrior) else []

    def start_from(self, cohort: Cohort) -> None:
        if self.crop:
            self._build([[span.start, span.stop] for span in Region.of(cohort.coverage > 0).box])
        volumes = torch.from_numpy(cohort.images)[self._box]
        if not self.standardize and (level := float(volumes[0].clamp(min=0).square().mean().sqrt())) > 1:
            raise UserError(
                f"Without model.standardize the decoder's outputs lie in [0, 1], but intensities are near {level:.3g}. "
                "Set data.intensity to minmax."
            )
        self.backbone.measure(volumes)
        for part in self.parts:
            part.start_from(volumes)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The layers' sizes follow the stored box."""
        if (box := state_dict.get("box", self.box).tolist()) != self.box.tolist():
            self._build(box)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Batch norm's running statistics start from the first batch, and at first cover the last quarter of the steps.

        The decoder's first layer starts with a variance near 1e-6. From the usual running variance of 1, a short run
        would rebuild nothing but the mean image.
        """
        warm_batch_norms(self.backbone, self.global_step)

    def forward(self, volumes: Tensor) -> Tensor:
        """The reconstructions of `[n, *input_shape]`, from the posterior's centre."""
        encoded = self.backbone.encode(volumes[self._box])
        with full_precision(encoded):
            z = self.posterior.centre(encoded)
        rebuilt = torch.zeros_like(volumes)
        rebuilt[self._box] = self.backbone.decode(z)
        return rebuilt

    @torch.no_grad()
    def reconstruct(self, image: np.ndarray, region: Region) -> Tensor:
        volume = torch.tensor(image, dtype=torch.float32, device=self.device)
        with full_precision(volume), exact_convolutions():
            rebuilt = self(volume[None])[0]
        return rebuilt[:, *region.box][:, torch.tensor(region.mask, device=self.device)].T

    def losses(self, batch: Tensor) -> Losses:
        volumes = batch.flatten(0, 1)[self._box]
        encoded = self.backbone.encode(volumes)
        with full_precision(encoded):
            code = self.posterior(encoded, self.reduction.samples)
        step = Pass(volumes, code, self.backbone.decode(code.z), self.prior(self.backbone), self.backbone)
        with full_precision(encoded):
            terms = {"reconstruction": self.distance(step) / (2 * self.decoder_variance)}
            terms = self.reduction(terms | code.terms | self.regulariser(step))
        adversarial = self.adversary(step) if self.adversary else {}
        error = (step.rebuilt.detach() - volumes).square().sum() / (len(code.z) * batch.numel())
        return Losses(terms, {"mse": error}, {name: term.mean() for name, term in adversarial.items()})

    def parameter_groups(self) -> list[dict[str, Any]]:
        rates = dict.fromkeys(self.backbone.encoder[-1].parameters(), self.dense_rate)
        if self.adversary:
            rates |= dict.fromkeys(self.adversary.parameters(), self.adversary.learning_rate)
        groups: dict[float, list[Tensor]] = {}
        for weight in self.parameters():
            groups.setdefault(rates.get(weight, 1.0), []).append(weight)
        return [{"params": weights, "lr": rate * self.learning_rate} for rate, weights in groups.items()]

    def configure_optimizers(self) -> Any:
        optimizer = super().configure_optimizers()
        if self.schedule == "constant":
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        steps = steps if steps > 0 else math.inf
        timed = any(isinstance(one, Timer) for one in self.trainer.callbacks)  # type: ignore[attr-defined]
        if steps == math.inf and not timed:
            return optimizer

        def factor(step: int) -> float:
            done = max((step + self._step_offset) / steps, agreed_progress(self) if timed and step else 0)
            return min((done + 1 / steps) / WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2

        schedule = {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, factor), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def _build(self, box: list[list[int]]) -> None:
        """Make all layers anew, for the start and stop of each axis."""
        self.register_buffer("box", torch.tensor(box))
        self._box: tuple[Any, ...] = (..., *(slice(*span) for span in box))
        shape = torch.empty(self.input_shape, device="meta")[self._box].shape
        self.backbone = Backbone(self.architecture, tuple(shape), self.posterior.moments, self.standardize)
        for part in self.parts:
            part.build(self.backbone)
        self.to(self.device).train(self.training)

    def _check_size(self, limit: float) -> None:
        with torch.device("meta"), torch.random.fork_rng([]):
            halves = self.architecture.build(self.input_shape, self.posterior.moments * self.architecture.latent_size)
        if (count := sum(weight.numel() for half in halves for weight in half.parameters())) > limit:
            raise UserError(
                f"for scans of {'×'.join(map(str, self.input_shape[:0:-1]))} voxels this has {count:,} weights, "
                f"over model.max_weights ({limit:,.0f}). Coarsen the scans with `uad resample`, or raise that."
            )

    def _check_parts(self) -> None:
        """Refuse parts that do not go together now, by a trial on the smallest volumes, rather than in training."""
        if isinstance(self.prior, VampPrior) and self.posterior.moments != 2:
            raise UserError("The prior VampPrior needs a posterior with a variance, such as GaussianPosterior.")
        self._build([[0, 1]] * 3)
        with torch.no_grad():
            self.eval().losses(torch.zeros(2, 1, *self.input_shape))
        self.train()
