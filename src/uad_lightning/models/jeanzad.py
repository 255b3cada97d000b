"""JeanZAD: an auto-encoder trained through a one-class SVM."""

from typing import Any

from torch import Tensor

from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import PositiveShare, Share, Weight
from uad_lightning.models.base import Losses
from uad_lightning.models.patch import PatchAutoEncoder
from uad_lightning.solvers import ocsvm_hinge

MIN_GROUP_SIZE = 4


class JeanZAD(PatchAutoEncoder):
    """Penalises latents that fall outside an SVM fitted on the rest of their group (Pinon 2024, V.3).

    The first half of each group fits the SVM, and each z of the second half costs max(0, ρ − Σⱼαⱼk(zⱼ, z)).
    The loss is the mean reconstruction error of a patch plus λ times the mean of that cost.

    Args:
        ocsvm_weight: λ.
        expander: β₁, the share of the gradient that moves the first half, through α* and ρ*. The rest, β₂ = 1 − β₁,
            is the compactor, which moves the second half.
        nu: The SVM's ν.
        standardize: Standardise each group's latents per dimension, so that shrinking them gains nothing.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        ocsvm_weight: Weight = 1.0,
        expander: Share = 1.0,
        nu: PositiveShare = 0.03,
        standardize: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.ocsvm_weight, self.expander, self.nu, self.standardize = ocsvm_weight, expander, nu, standardize

    def check_group_size(self, group_size: int) -> None:
        if group_size < MIN_GROUP_SIZE:
            raise UserError(
                f"JeanZAD needs groups of at least {MIN_GROUP_SIZE} patches, each from another control, but they "
                f"would hold {group_size}. Raise data.group_size, or give it at least {MIN_GROUP_SIZE} "
                "training controls."
            )

    def latent_losses(self, latents: Tensor) -> Losses:
        hinge = ocsvm_hinge(latents, self.nu, self.expander, self.standardize)
        cost = hinge.loss.mean()
        diagnostics = {f"svm/{name}": value for name, value in {"hinge": cost, **hinge.diagnostics}.items()}
        return Losses({"ocsvm": self.ocsvm_weight * cost}, diagnostics)
