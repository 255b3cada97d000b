"""What a model may offer to a detector. Images are `[channels, z, y, x]`, and may be memory-mapped."""

from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from uad_lightning.core.geometry import Region

if TYPE_CHECKING:
    from torch import Tensor


@runtime_checkable
class SpatialEncoder(Protocol):
    """A model with a feature vector for each voxel."""

    @property
    def latent_size(self) -> int: ...

    def encode(self, image: np.ndarray, region: Region) -> "Tensor":
        """The features `[voxels, latent_size]` of the voxels of `region`."""


@runtime_checkable
class Reconstructor(Protocol):
    """A model that rebuilds the image."""

    def reconstruct(self, image: np.ndarray, region: Region) -> "Tensor":
        """The rebuilt values `[voxels, channels]` of the voxels of `region`."""


@runtime_checkable
class VoxelScorer(Protocol):
    """A model with an anomaly score of its own."""

    def score(self, image: np.ndarray, region: Region) -> "Tensor":
        """The float32 scores `[voxels]` of the voxels of `region`. Higher is more anomalous."""


@runtime_checkable
class ScanScorer(Protocol):
    """A model with one score for a whole scan."""

    def score_scan(self, image: np.ndarray) -> "Tensor":
        """A float32 scalar. Higher is more anomalous."""
