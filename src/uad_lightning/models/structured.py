"""The patch auto-encoder with the thesis's three terms on its latents, in any combination."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Independent, kl_divergence
from torch.nn import functional

from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import PositiveShare, Share, Weight
from uad_lightning.models.base import Losses
from uad_lightning.models.patch import PatchAutoEncoder
from uad_lightning.models.vae.parts import diagonal_gaussian
from uad_lightning.models.vae.posteriors import GaussianPosterior
from uad_lightning.networks.layers import Dense
from uad_lightning.solvers import ocsvm_hinge

MIN_SVM_GROUP_SIZE = 4
FIRST_LOG_VARIANCE = -4.0
"""The noise starts small, so that the decoder learns to use the latents before the KL term can empty them."""


class StructuredAutoEncoder(PatchAutoEncoder):
    """Adds a siamese, a variational and a one-class SVM term to the loss of a patch (Pinon 2024, II.3.1, V.2, V.3).

    A term whose weight is null is left out, and one whose weight is 0 is still computed and logged.
    The encoder gives z, or with a KL term its mean. That is what the other terms and the detectors see.

    Args:
        similarity_weight: α, in −α/2·cos(z₁, z₂), averaged over the pairs in a group. It is halved, because the
            thesis's loss is that of two patches.
        kl_weight: The weight of KL(N(z, σ²) ‖ N(0, 1)), summed over the latents. The decoder then trains on samples.
            log σ² is a linear function of z.
        ocsvm_weight: λ. The first half of each group fits an SVM, and each z of the second half costs
            λ·max(0, ρ − Σⱼαⱼk(zⱼ, z)).
        expander: β₁, the share of that term's gradient that moves the first half, through α* and ρ*. The rest,
            β₂ = 1 − β₁, is the compactor, which moves the second half.
        final_expander: If given, β₁ goes in a straight line from `expander` to this over the training.
        nu: The SVM's ν.
        standardize: Standardise each group's latents per dimension for the SVM, so that shrinking them gains nothing.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        similarity_weight: Weight | None = None,
        kl_weight: Weight | None = None,
        ocsvm_weight: Weight | None = None,
        expander: Share = 1.0,
        final_expander: Share | None = None,
        nu: PositiveShare = 0.03,
        standardize: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.similarity_weight, self.kl_weight, self.ocsvm_weight = similarity_weight, kl_weight, ocsvm_weight
        self.expander, self.final_expander, self.nu, self.standardize = expander, final_expander, nu, standardize
        self.replayable = ocsvm_weight is None  # The SVMs are solved on the host.
        if kl_weight is not None:
            self.log_variance = Dense(self._code_shape[0], self._code_shape[0])
            nn.init.zeros_(self.log_variance.weight)
            nn.init.constant_(self.log_variance.bias, FIRST_LOG_VARIANCE)

    def check_group_size(self, group_size: int) -> None:
        if self.ocsvm_weight is not None and group_size < MIN_SVM_GROUP_SIZE:
            raise UserError(
                f"JeanZAD needs groups of at least {MIN_SVM_GROUP_SIZE} patches, each from another control, but they "
                f"would hold {group_size}. Raise data.group_size, or give it at least {MIN_SVM_GROUP_SIZE} "
                "training controls."
            )
        if self.ocsvm_weight is None and self.similarity_weight is not None and group_size != 2:
            raise UserError(
                f"A siamese auto-encoder trains on pairs, but data.group_size is {group_size}. Set it to 2."
            )

    def sample(self, codes: Tensor) -> Tensor:
        return codes if self.kl_weight is None else self._posterior(codes).rsample().movedim(-1, 1).contiguous()

    def latent_losses(self, latents: Tensor) -> Losses:
        terms, diagnostics = {}, {}
        if self.similarity_weight is not None:
            diagnostics["cosine"] = _mean_cosine(latents)
            terms["similarity"] = -self.similarity_weight / 2 * diagnostics["cosine"]
        if self.kl_weight is not None:
            posterior = self._posterior(latents.reshape(-1, *self._code_shape))
            prior = diagonal_gaussian(torch.zeros_like(posterior.mean), torch.ones_like(posterior.mean))
            diagnostics["divergence"] = kl_divergence(posterior, prior).sum() / len(posterior.mean)
            terms["kl"] = self.kl_weight * diagnostics["divergence"]
        if self.ocsvm_weight is not None:
            expander = self._current_expander()
            hinge = ocsvm_hinge(latents, self.nu, expander, self.standardize)
            svm = {"hinge": hinge.mean, **hinge.diagnostics}
            if self.final_expander is not None:
                svm["expander"] = latents.new_full((), expander)
            terms["ocsvm"] = self.ocsvm_weight * svm["hinge"]
            diagnostics |= {f"svm/{name}": value for name, value in svm.items()}
        return Losses(terms, diagnostics)

    def _posterior(self, codes: Tensor) -> Independent:
        """For codes `[n, filters, *positions]`, with the filters moved to the last axis."""
        mean = codes.to(self.log_variance.weight.dtype).movedim(1, -1)
        return GaussianPosterior.distribution(torch.cat([mean, self.log_variance(mean)], dim=-1))

    def _current_expander(self) -> float:
        if self.final_expander is None:
            return self.expander
        return min(max(self.expander + self.progress * (self.final_expander - self.expander), 0.0), 1.0)


def _mean_cosine(latents: Tensor) -> Tensor:
    """Over all pairs within each group. For unit vectors, Σᵢ≠ⱼ uᵢ·uⱼ = ‖Σu‖² − Σ‖u‖²."""
    (groups, size, _), units = latents.shape, functional.normalize(latents, dim=-1, eps=1e-8)
    return (units.sum(1).square().sum() - units.square().sum()) / (groups * size * (size - 1))
