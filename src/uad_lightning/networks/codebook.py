"""A vector quantiser whose codes are all in use after a few steps."""

import torch
from monai.networks.layers import EMAQuantizer
from torch import Tensor, distributed

from uad_lightning.networks.layers import full_precision

MIN_USE = 0.03
"""A code that is chosen less often than this, relative to the average code, is started again."""
DISTANCES_PER_PASS = {"cpu": 2**19, "cuda": 2**26}


class Codebook(EMAQuantizer):
    """MONAI's quantiser, in which a code is the moving average of the vectors that chose it, on all ranks.

    Two things are added. Codes start, and unused ones start again, from vectors of the batch: from MONAI's random
    start, a few codes take all vectors for good. And it works in float32 on the CPU too.

    Called on `[n, size, rows, columns]`, it gives the quantised vectors, their mean squared distance, and the codes.
    """

    def __init__(self, codes: int, size: int, decay: float) -> None:
        super().__init__(2, codes, size, commitment_cost=1.0, decay=decay)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with full_precision(inputs):
            if self.training:
                self._restart_unused(self._vectors(inputs))
            return super().forward(inputs.float())

    def quantize(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, vectors = self.nearest(inputs), self._vectors(inputs)
        return vectors, vectors.new_zeros(len(vectors), self.num_embeddings).scatter_(1, codes.view(-1, 1), 1), codes

    def nearest(self, inputs: Tensor) -> Tensor:
        """The codes `[n, rows, columns]` of `[n, size, rows, columns]`, in bounded memory."""
        book = self.embedding.weight
        parts = self._vectors(inputs).split(max(DISTANCES_PER_PASS[inputs.device.type] // len(book), 1))
        with full_precision(inputs):
            lengths = book.square().sum(1)
            codes = [torch.addmm(lengths, part, book.T, alpha=-2).min(1).indices for part in parts]
        return torch.cat(codes).view(len(inputs), *inputs.shape[2:])

    def perplexity(self) -> Tensor:
        """The number of codes in use: the exponential of the entropy of their recent shares."""
        return torch.special.entr(self.ema_cluster_size / self.ema_cluster_size.sum().clamp(min=1e-12)).sum().exp()

    def _vectors(self, inputs: Tensor) -> Tensor:
        return inputs.detach().float().movedim(1, -1).reshape(-1, self.embedding_dim)

    def _restart_unused(self, vectors: Tensor) -> None:
        fresh = vectors[torch.randint(len(vectors), (self.num_embeddings,), device=vectors.device)]
        if distributed.is_initialized():
            distributed.broadcast(fresh, 0)
        uses, fair = self.ema_cluster_size, len(vectors) / self.num_embeddings
        unused = uses <= MIN_USE * uses.mean()
        uses.masked_fill_(unused, fair)
        self.ema_w.copy_(torch.where(unused[:, None], fair * fresh, self.ema_w))
        self.embedding.weight.copy_(torch.where(unused[:, None], fresh, self.embedding.weight))
