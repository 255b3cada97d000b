"""Pinaya's VQ-VAE of slices, with restoration by a transformer."""

from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from monai.networks.nets import VQVAE
from pydantic import Field
from scipy import ndimage
from torch import Tensor

from uad_lightning.core.geometry import Region
from uad_lightning.models.restoration import RestoringModel
from uad_lightning.models.slices import SliceEncoder
from uad_lightning.networks.codebook import Codebook
from uad_lightning.networks.volume import Width, Widths

MIN_WEIGHT = 1e-3
"""It is added to the mask, so that voxels far from any resampled code rank by their residual, and do not all tie."""


class VQVAETransformer(RestoringModel, SliceEncoder):
    """Restores the codes of whole slices (Pinaya et al. 2022; Pinon 2024, III.2.2.iii).

    A voxel's score is Σ |x − restored x| over channels, times the smoothed mask of the codes that were drawn again.

    Args:
        widths: The channels of each level. Each level halves the slice.
        residual_blocks: In each level, of both the encoder and the decoder.
        code_size: The length of a code's vector.
        mask_smoothing: The σ of the Gaussian over the enlarged mask, in voxels, within a slice.

    Example:
        >>> import torch
        >>> model = VQVAETransformer(input_shape=(1, 24, 20), widths=(8, 8))
        >>> list(model.losses(torch.rand(2, 1, 1, 24, 20)).terms)
        ['reconstruction', 'commitment']
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        widths: Widths = (16, 32, 32),
        residual_blocks: Annotated[int, Field(ge=0, le=16)] = 1,
        code_size: Width = 8,
        mask_smoothing: Annotated[float, Field(ge=0, le=1000)] = 5.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        self.reduction, self.latent_size, self.mask_smoothing = 2 ** len(widths), code_size, mask_smoothing
        channels, halve, double = input_shape[0], (2, 4, 1, 1), (2, 4, 1, 1, 0)
        network = VQVAE(2, channels, channels, widths, residual_blocks, widths, halve, double, embedding_dim=code_size)
        self.encoder, self.decoder = network.encoder, network.decoder
        self.codebook = Codebook(self.codes, code_size, self.decay)
        self.add_transformers(self.cells(input_shape), "Add a level to model.widths, or use smaller images.")

    def latents(self, images: Tensor) -> Tensor:
        return self.run_padded(self.encoder, images)

    def decode(self, vectors: Tensor) -> Tensor:
        return self._run(self.decoder, vectors, vectors.shape[2:])[..., : self.input_shape[1], : self.input_shape[2]]

    def features(self, slices: Tensor) -> Tensor:
        return self.quantized(self.latents(slices))

    def score(self, image: np.ndarray, region: Region) -> Tensor:
        return self.at_voxels(partial(self._score_slices, self.restoration_generator()), image, region)[:, 0]

    def _score_slices(self, generator: torch.Generator, slices: Tensor) -> Tensor:
        down, across = (self._spread(side) for side in slices.shape[2:])
        total = torch.zeros_like(slices[:, 0])
        for vectors, resampled in self.restorations(self.latents(slices), generator):
            total += (slices - self.decode(vectors)).abs().sum(1) * (down @ resampled.float() @ across.T + MIN_WEIGHT)
        return total[:, None] / len(self.transformers)

    def _spread(self, side: int) -> Tensor:
        """The matrix `[side, cells]` that enlarges the mask and smooths it along one axis."""
        cells = np.arange(side) // self.reduction
        smooth = ndimage.gaussian_filter(np.eye(cells[-1] + 1)[cells], (self.mask_smoothing, 0))
        return torch.tensor(smooth, dtype=torch.float32, device=self.device)
