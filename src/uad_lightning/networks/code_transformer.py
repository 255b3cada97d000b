"""The probability of each code in a grid given those before it, and the resampling of the unlikely ones."""

from contextlib import nullcontext
from typing import Any, Literal

import torch
from monai.networks.nets import DecoderOnlyTransformer
from monai.utils.ordering import Ordering
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.networks.layers import full_precision

Path = Literal["raster_scan", "s_curve", "random"]
SYMMETRIES = 8
EMBEDDING_DEVIATION = 0.02


def ordering(path: Path, symmetry: int, grid: tuple[int, int]) -> Tensor:
    """The flat indices of `grid` along `path`. Symmetry 0 starts at the first corner, and 1 at the opposite one."""
    if path == "random":
        return torch.randperm(grid[0] * grid[1])  # MONAI's would not follow the run's seed.
    reverse, transpose, mirror = (bool(symmetry >> bit & 1) for bit in range(3))
    walk = Ordering(path, 2, (1, *grid), (reverse, reverse != mirror), ((1, 0),) if transpose else None)
    return torch.from_numpy(walk.get_sequence_ordering())


class CodeTransformer(nn.Module):
    """A causal transformer over grids of codes `[n, rows, columns]`, which it reads in one `order`."""

    order: Tensor
    network: Any

    def __init__(self, codes: int, order: Tensor, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.codes, self.heads = codes, heads
        self.register_buffer("order", order)
        self.network = DecoderOnlyTransformer(
            codes + 1, len(order), width, depth, heads, use_combined_linear=True, use_flash_attention=True
        )
        for block in self.network.blocks:
            # Neither is used. The first would get no gradient, which DDP refuses, and the second fills checkpoints.
            del block.norm_cross_attn, block.get_submodule("attn").causal_mask
        # From torch's deviation of 1, Adam's small steps would take long to tell places and codes apart.
        for table in (self.network.token_embeddings, self.network.position_embeddings.embedding):
            nn.init.normal_(table.weight, std=EMBEDDING_DEVIATION)

    def forward(self, grids: Tensor) -> Tensor:
        """−log p of each code given those before it: `[n, length]`, in reading order."""
        tokens = self._tokens(grids)
        # The CPU's attention is slower in bfloat16 than in float32.
        with full_precision(tokens) if tokens.device.type == "cpu" else nullcontext():
            logits = self.network(tokens[:, :-1])[..., : self.codes].float()
        return -logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]

    @torch.no_grad()
    def restore(self, grids: Tensor, threshold: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The restored grids, and the mask of the codes that were drawn again, from a `generator` on the CPU.

        Those are the codes whose probability in the given grid is below `threshold`, except the first, which has no
        context. Each is drawn given the restored codes before it.
        """
        tokens, unlikely = self._tokens(grids), (-self(grids)).exp() < threshold
        unlikely[:, 0] = False
        draws = torch.rand(unlikely.shape, generator=generator).to(grids.device)
        rows = unlikely.any(1).nonzero()[:, 0]
        tokens[rows] = self._resample(tokens[rows], unlikely[rows], draws[rows])
        back = self.order.argsort()
        return tokens[:, 1:][:, back].view_as(grids), unlikely[:, back].view_as(grids)

    def _tokens(self, grids: Tensor) -> Tensor:
        """The start token, then the codes in order."""
        return functional.pad(grids.flatten(1)[:, self.order], (1, 0), value=self.codes)

    def _resample(self, tokens: Tensor, unlikely: Tensor, draws: Tensor) -> Tensor:
        """Keys and values are kept, so all steps together cost one pass, and it stops only where a code is drawn."""
        size = self.network.attn_layers_dim // self.heads
        cache = draws.new_empty(len(self.network.blocks), 2, len(tokens), self.heads, len(self.order), size)
        start = 0
        for place in unlikely.any(0).nonzero()[:, 0].tolist():
            states, rows = self._advance(tokens[:, start : place + 1], start, cache), unlikely[:, place].nonzero()[:, 0]
            cumulative = self.network.to_logits(states[rows])[:, : self.codes].softmax(-1).cumsum(-1)
            tokens[rows, place + 1] = (cumulative[:, :-1] <= draws[rows, place, None]).sum(-1)
            start = place + 1
        return tokens

    def _advance(self, tokens: Tensor, start: int, cache: Tensor) -> Tensor:
        """The state `[n, width]` after `tokens`, which follow the `start` tokens in `cache` and are added to it."""
        stop = start + tokens.shape[1]
        visible = tokens.new_ones(stop - start, stop, dtype=torch.bool).tril(start)
        states = self.network.token_embeddings(tokens) + self.network.position_embeddings.embedding.weight[start:stop]
        for block, kept in zip(self.network.blocks, cache, strict=True):
            projected = block.attn.input_rearrange(block.attn.qkv(block.norm1(states)))
            kept[..., start:stop, :] = projected[1:]
            keys, values = kept[..., :stop, :]
            attended = functional.scaled_dot_product_attention(projected[0], keys, values, visible)
            states = states + block.attn.out_proj(block.attn.out_rearrange(attended))
            states = states + block.mlp(block.norm2(states))
        return states[:, -1]
