"""JeanZAD: an auto-encoder trained through a one-class SVM."""

from typing import Any

from uad_lightning.core.settings import Weight
from uad_lightning.models.structured import StructuredAutoEncoder


class JeanZAD(StructuredAutoEncoder):
    """Penalises latents that fall outside an SVM fitted on the rest of their group (Pinon 2024, V.3).

    The first half of each group fits the SVM, and each z of the second half costs max(0, ρ − Σⱼαⱼk(zⱼ, z)).
    The loss is the mean reconstruction error of a patch plus λ times the mean of that cost.

    Args:
        ocsvm_weight: λ.
    """

    def __init__(self, input_shape: tuple[int, ...], ocsvm_weight: Weight | None = 1.0, **kwargs: Any) -> None:
        super().__init__(input_shape, ocsvm_weight=ocsvm_weight, **kwargs)
