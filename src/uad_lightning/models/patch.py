"""The patch auto-encoder that the siamese auto-encoder and JeanZAD extend."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from uad_lightning.core.geometry import Region
from uad_lightning.models.base import Losses, Model
from uad_lightning.networks.banded import run_on_patches
from uad_lightning.networks.dense import encode_densely
from uad_lightning.networks.patch import ConvSiamNew1, PatchArchitecture

VOXELS_PER_PASS = 2**21
PATCHES_PER_DECODE = {"cpu": 2**10, "cuda": 2**16}


class PatchAutoEncoder(Model):
    """Rebuilds axial patches. The loss is a patch's summed squared error, averaged over patches.

    A patch's latent, and its rebuilt centre, belong to the voxel at its centre.

    Args:
        network: The layout of the encoder and decoder.
    """

    def __init__(self, input_shape: tuple[int, ...], network: PatchArchitecture | None = None, **kwargs: Any) -> None:
        super().__init__(input_shape, **kwargs)
        channels, self.patch_size, _ = input_shape
        self.encoder, self.decoder = (network or ConvSiamNew1()).build(channels, self.patch_size)
        with torch.no_grad():
            self._code_shape = self.encoder.eval()(torch.zeros(1, *input_shape)).shape[1:]
        self.encoder.train()

    @property
    def latent_size(self) -> int:
        return self._code_shape.numel()

    def forward(self, patches: Tensor) -> Tensor:
        """The reconstructions of `[n, channels, size, size]`."""
        return run_on_patches(self.decoder, run_on_patches(self.encoder, patches))

    def latent_losses(self, latents: Tensor) -> Losses:
        """Further terms, on float32 latents `[groups, group_size, latent_size]`."""
        return Losses({})

    def losses(self, batch: Tensor) -> Losses:
        patches = batch.flatten(0, 1)
        codes = run_on_patches(self.encoder, patches)
        error = (run_on_patches(self.decoder, codes).float() - patches).square().sum() / len(patches)
        further = self.latent_losses(codes.float().reshape(*batch.shape[:2], -1))
        return Losses({"reconstruction": error, **further.terms}, further.diagnostics)

    @torch.no_grad()
    def encode(self, image: np.ndarray, region: Region) -> Tensor:
        # TF32 would make a GPU's latents differ from a CPU's by more than some voxels vary between controls.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            slabs = [self._encode_slab(image, slab) for slab in region.slabs(VOXELS_PER_PASS)]
        return torch.cat(slabs) if len(slabs) > 1 else slabs[0]

    @torch.no_grad()
    def reconstruct(self, image: np.ndarray, region: Region) -> Tensor:
        centre = self.patch_size // 2
        codes = self.encode(image, region).unflatten(1, self._code_shape).split(PATCHES_PER_DECODE[self.device.type])
        return torch.cat([run_on_patches(self.decoder, part)[..., centre, centre].clone() for part in codes])

    def _encode_slab(self, image: np.ndarray, slab: Region) -> Tensor:
        """Only the slab and its margin are read. Beyond the image's edge, patches hold zeros, as in training."""
        margin = self.patch_size // 2
        depth, *plane = slab.box
        crop, padding = [], [(0, 0), (0, 0)]
        for span, side in zip(plane, image.shape[2:], strict=True):
            crop.append(slice(max(span.start - margin, 0), min(span.stop + margin, side)))
            padding.append((crop[-1].start - (span.start - margin), span.stop + margin - crop[-1].stop))
        slices = np.pad(image[:, depth, *crop].swapaxes(0, 1), padding)
        mask = torch.from_numpy(slab.mask.copy()).to(self.device)
        return encode_densely(self.encoder, torch.from_numpy(slices).to(self.device), self.patch_size, mask)
