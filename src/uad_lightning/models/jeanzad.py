"""JeanZAD: an auto-encoder trained through a one-class SVM (Pinon 2024, V.3).

A group holds the patches of one place in n controls, and z₁ … zₙ are their latents. The first half fits a one-class
SVM with a Gaussian kernel k:

    α* = argmin ½ Σᵢⱼ αᵢαⱼ k(zᵢ, zⱼ)    where 0 ≤ αᵢ ≤ 1 / (ν·n/2) and Σαᵢ = 1

Its boundary is where Σⱼ α*ⱼ k(zⱼ, z) equals ρ*. The second half is just as healthy, so each of its latents pays for
lying outside that boundary:

    hinge(z) = max(0, ρ* − Σⱼ α*ⱼ k(zⱼ, z))
    loss = mean ‖x − x̂‖² + λ · mean hinge(z)

The encoder can lower the hinge in two ways, and the gradient is a mix of them, with β₁ + β₂ = 1:

- The *expander*, β₁, moves the first half, so that the boundary grows around the second. Its gradient passes through
  the SVM's solution α* and ρ*.
- The *compactor*, β₂, holds the boundary still and moves the second half inside it.

At β₁ = ½ the mix is half the true gradient of the hinge, and it is small, since the two nearly cancel. Both halves are
drawn alike and pass through one encoder, so its weights cannot spread the first half without spreading the second.
Standardised latents have the same hinge at any scale, so in that direction the two cancel exactly. Either one alone is
the gradient of no loss: it keeps stretching or shrinking the latents.

`solvers.ocsvm_hinge` solves the SVMs and differentiates their solutions.
"""

from typing import Any

from torch import Tensor

from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import PositiveShare, Share, Weight
from uad_lightning.models.base import Losses
from uad_lightning.models.latent_terms import LatentTerm, Progress, weighted_terms
from uad_lightning.models.patch import PatchAutoEncoder
from uad_lightning.solvers import ocsvm_hinge

MIN_GROUP_SIZE = 4


class OneClassTerm(LatentTerm):
    """λ · mean hinge(z). `weight` is λ, and `JeanZAD` describes the other arguments.

    Example:
        >>> import torch
        >>> latents = torch.randn(3, 20, 16, requires_grad=True)
        >>> OneClassTerm(expander=0)(latents, lambda: 0).terms["ocsvm"].backward()
        >>> latents.grad[:, :10].any(), latents.grad[:, 10:].any()  # The compactor moves only the second half.
        (tensor(False), tensor(True))
    """

    name = "ocsvm"

    def __init__(
        self,
        weight: Weight = 1.0,
        expander: Share = 1.0,
        final_expander: Share | None = None,
        nu: PositiveShare = 0.03,
        standardize: bool = True,
    ) -> None:
        super().__init__(weight)
        self.expander, self.final_expander, self.nu, self.standardize = expander, final_expander, nu, standardize

    def check_group_size(self, group_size: int) -> None:
        if group_size < MIN_GROUP_SIZE:
            raise UserError(
                f"JeanZAD needs groups of at least {MIN_GROUP_SIZE} patches, each from another control, but they "
                f"would hold {group_size}. Raise data.group_size, or give it at least {MIN_GROUP_SIZE} "
                "training controls."
            )

    def forward(self, latents: Tensor, progress: Progress) -> Losses:
        expander, scheduled = self.expander, {}
        if self.final_expander is not None:
            expander = min(max(expander + progress() * (self.final_expander - expander), 0.0), 1.0)
            scheduled["expander"] = latents.new_full((), expander)
        hinge = ocsvm_hinge(latents, self.nu, expander, self.standardize)
        logged = {"hinge": hinge.mean, **hinge.diagnostics, **scheduled}
        return Losses({"ocsvm": self.weight * hinge.mean}, {f"svm/{name}": value for name, value in logged.items()})


class JeanZAD(PatchAutoEncoder):
    """A patch auto-encoder whose loss is mean ‖x − x̂‖² + λ · mean max(0, ρ* − Σⱼ α*ⱼ k(zⱼ, z)).

    The first half of each group fits the SVM (α*, ρ*), and z runs over the second half.

    Args:
        ocsvm_weight: λ. `None` leaves the term out.
        expander: β₁, the share of the term's gradient that moves the first half, and with it the boundary. The rest,
            β₂ = 1 − β₁, is the compactor, which moves the second half.
        final_expander: If given, β₁ goes in a straight line from `expander` to this over the training.
        nu: The SVM's ν.
        standardize: Standardise each group's latents per dimension for the SVM, so that shrinking them gains nothing.
        similarity_weight: If given, the weight of a `SiameseTerm`.
        kl_weight: If given, the weight of a `VariationalTerm`.

    Example:
        >>> import torch
        >>> model = JeanZAD(input_shape=(1, 15, 15), expander=0.5)
        >>> list(model.losses(torch.rand(4, 20, 1, 15, 15)).terms)
        ['reconstruction', 'ocsvm']
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        ocsvm_weight: Weight | None = 1.0,
        expander: Share = 1.0,
        final_expander: Share | None = None,
        nu: PositiveShare = 0.03,
        standardize: bool = True,
        similarity_weight: Weight | None = None,
        kl_weight: Weight | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.add_terms(*weighted_terms(similarity_weight, kl_weight))
        if ocsvm_weight is not None:
            self.add_terms(OneClassTerm(ocsvm_weight, expander, final_expander, nu, standardize))
