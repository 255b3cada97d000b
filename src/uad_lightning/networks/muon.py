"""An optimiser that orthogonalises each layer's momentum (Jordan et al. 2024)."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
ADAM_RMS = 0.2
"""Updates are scaled to this root mean square, so that learning rates mean about what they do for Adam."""


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with `match_rms_adamw`, for weights of any shape: a kernel is a matrix with a row per filter.

    torch's own takes only matrices, and works in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, params: Iterable[Any], lr: float, momentum: float = 0.9, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in (weight for weight in group["params"] if weight.grad is not None):
                    if not self.state[weight]:
                        self.state[weight]["average"] = torch.zeros_like(weight)
                    average = self.state[weight]["average"].lerp_(weight.grad, 1 - group["momentum"])
                    matrix = weight.grad.lerp(average, group["momentum"]).reshape(len(weight), -1)
                    scale = group["lr"] * ADAM_RMS * max(matrix.shape) ** 0.5
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.sub_(orthogonalise(matrix).view(weight.shape), alpha=scale)
        return loss


def orthogonalise(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values moved to about 1, and its singular vectors kept."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
