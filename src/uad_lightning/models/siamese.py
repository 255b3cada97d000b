"""The siamese auto-encoder."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from uad_lightning.core.errors import UserError
from uad_lightning.core.settings import Weight
from uad_lightning.models.base import Losses
from uad_lightning.models.patch import PatchAutoEncoder


class SiameseAutoEncoder(PatchAutoEncoder):
    """Pulls together the latents of one place in two controls (Pinon 2024, II.3.1).

    A pair's loss is ‖x₁ − x̂₁‖² + ‖x₂ − x̂₂‖² − α·cos(z₁, z₂). It is halved here, to be a loss per patch.

    Args:
        similarity_weight: α.
    """

    def __init__(self, input_shape: tuple[int, ...], similarity_weight: Weight = 0.005, **kwargs: Any) -> None:
        super().__init__(input_shape, **kwargs)
        self.similarity_weight = similarity_weight

    def check_group_size(self, group_size: int) -> None:
        if group_size != 2:
            raise UserError(
                f"A siamese auto-encoder trains on pairs, but data.group_size is {group_size}. Set it to 2."
            )

    def latent_losses(self, latents: Tensor) -> Losses:
        cosine = functional.cosine_similarity(latents[:, 0], latents[:, 1]).mean()
        return Losses({"similarity": -self.similarity_weight / 2 * cosine}, {"cosine": cosine})
