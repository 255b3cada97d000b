"""Models of whole axial slices, and the auto-encoders among them."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.settings import Share
from uad_lightning.models.base import Losses, Model
from uad_lightning.models.cooldown import agreed_progress, cool_down
from uad_lightning.networks.layers import MIN_MIXED_SIDE, exact_convolutions, full_precision
from uad_lightning.networks.own import OwnNetwork, check_output
from uad_lightning.networks.slices import SliceNetwork, warm_batch_norms
from uad_lightning.networks.volume import Widths

PIXELS_PER_PASS = 2**20


class SliceModel(Model):
    """A base for methods that work slice by slice. Slices of any size are padded with zeros for the network."""

    reduction: int = 1
    """The voxels of a slice along one side of a cell of the network's coarsest layer."""

    def __init__(self, input_shape: tuple[int, ...], **kwargs: Any) -> None:
        super().__init__(input_shape, **kwargs)
        if len(input_shape) != 3:
            raise UserError("this model trains on slices. Set data.class_path to uad_lightning.data.SliceDataModule.")

    def cells(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of the coarsest layer, for slices of this shape."""
        return math.ceil(shape[-2] / self.reduction), math.ceil(shape[-1] / self.reduction)

    def _run(self, network: Callable[[Tensor], Any], values: Tensor, cells: tuple[int, ...]) -> Any:
        """`network(values)`, in full precision where the CPU's bfloat16 cannot be trusted."""
        values = values.to(memory_format=torch.channels_last)
        if values.device.type != "cpu" or min(cells) >= MIN_MIXED_SIDE:
            return network(values)
        with full_precision(values):
            return network(values)

    def run_padded(self, network: Callable[[Tensor], Any], slices: Tensor) -> Any:
        """`network` of the slices `[n, channels, y, x]`, padded at their ends to a multiple of `reduction`."""
        rows, columns = (-side % self.reduction for side in slices.shape[2:])
        return self._run(network, functional.pad(slices, (0, columns, 0, rows)), self.cells(slices.shape))

    @torch.no_grad()
    def at_voxels(self, compute: Callable[[Tensor], Tensor], image: np.ndarray, region: Region) -> Tensor:
        """`[voxels, d]` from `compute`, which turns whole slices into `[n, d, y, x]` and may leave the padding on."""
        depth, *plane = region.box
        slices, step, found = image[:, depth].swapaxes(0, 1), max(PIXELS_PER_PASS // image[0, 0].size, 1), []
        with exact_convolutions():
            for start in range(0, len(slices), step):
                values = compute(torch.tensor(slices[start : start + step], dtype=torch.float32, device=self.device))
                mask = torch.tensor(region.mask[start : start + step], device=self.device)
                found.append(values[:, :, *plane].movedim(1, -1)[mask])
        return torch.cat(found)


class SliceEncoder(SliceModel):
    """What the auto-encoders of slices share. A voxel's latent is interpolated from the coarsest layer."""

    latent_size: int

    @abstractmethod
    def features(self, slices: Tensor) -> Tensor:
        """The coarsest layer `[n, latent_size, rows, columns]` for `[n, channels, y, x]`."""

    def reconstruct(self, image: np.ndarray, region: Region) -> Tensor:
        return self.at_voxels(self, image, region)

    def encode(self, image: np.ndarray, region: Region) -> Tensor:
        def enlarged(slices: Tensor) -> Tensor:
            return functional.interpolate(self.features(slices), scale_factor=self.reduction, mode="bilinear")

        return self.at_voxels(enlarged, image, region)


class SliceAutoEncoder(SliceEncoder):
    """A convolutional auto-encoder of slices (Pinon 2024, III.3.2), or with `skips` that of Baur et al. (III.2.2).

    Args:
        widths: The channels after each of the encoder's layers.
        strides: Each layer's stride.
        kernel: The odd side of every kernel.
        skips: The layers, counted from 1, whose output is also added to the decoder's features of that size.
        distance: The loss is the mean of this error over voxels.
        cooldown: The last share of training, over which the learning rate falls a hundredfold.
        network: Your own module from slices to slices, such as one of MONAI's, in place of these layers. Slices are
            padded for it to a multiple of the product of `strides`. The model then has no latents.

    Example:
        >>> import torch
        >>> from monai.networks.nets import UNet
        >>> network = UNet(2, in_channels=1, out_channels=1, channels=(4, 8), strides=(2,))
        >>> SliceAutoEncoder(input_shape=(1, 27, 21), network=network)(torch.rand(2, 1, 27, 21)).shape
        torch.Size([2, 1, 27, 21])
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        widths: Widths = (16, 32, 64, 64),
        strides: tuple[Annotated[int, Field(ge=1, le=4)], ...] = (2, 2, 2, 2),
        kernel: Annotated[int, Field(ge=1, le=15)] = 5,
        skips: tuple[int, ...] = (),
        distance: Literal["squared", "absolute"] = "squared",
        cooldown: Share = 0.3,
        network: OwnNetwork = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        if len(widths) != len(strides):
            raise UserError(f"widths and strides need one value per layer, but have {len(widths)} and {len(strides)}.")
        if kernel % 2 == 0 or kernel < max(strides):
            raise UserError(f"kernel is {kernel}, but must be odd, and at least the largest stride.")
        if not all(0 < layer < len(widths) for layer in skips):
            raise UserError(f"skips is {list(skips)}, but can only name layers from 1 up to before the last.")
        self.reduction, self.distance, self.cooldown = math.prod(strides), distance, cooldown
        if network is None:
            self.latent_size, network = widths[-1], SliceNetwork(input_shape[0], widths, strides, kernel, skips)
        else:
            padded = (input_shape[0], *(cells * self.reduction for cells in self.cells(input_shape)))
            check_output(network, padded, padded)
        self.network: Any = network

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        warm_batch_norms(self.network, self.global_step)
        cool_down(self, self.learning_rate, 1 - agreed_progress(self), self.cooldown)

    def forward(self, slices: Tensor) -> Tensor:
        """The reconstructions of `[n, channels, y, x]`."""
        return self.run_padded(self.network, slices)[..., : slices.shape[2], : slices.shape[3]]

    def features(self, slices: Tensor) -> Tensor:
        return self.run_padded(self.network.encode, slices)[-1]

    def losses(self, batch: Tensor) -> Losses:
        slices = batch.flatten(0, 1)
        error = self(slices).float() - slices
        return Losses({"reconstruction": (error.square() if self.distance == "squared" else error.abs()).mean()})
