"""Plain `nn.Module`s, and fast ways to run them."""

from uad_lightning.networks.banded import run_on_patches
from uad_lightning.networks.dense import encode_densely
from uad_lightning.networks.patch import ConvSiamNew1, PatchArchitecture
from uad_lightning.networks.volume import StridedVolumeNetwork, UpsamplingVolumeNetwork, VolumeArchitecture

__all__ = [
    "ConvSiamNew1",
    "PatchArchitecture",
    "StridedVolumeNetwork",
    "UpsamplingVolumeNetwork",
    "VolumeArchitecture",
    "encode_densely",
    "run_on_patches",
]
