"""What the models on a frozen ResNet share: its weights, its input, and where its features lie in a slice."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor
from torch.nn import functional

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.records import Cohort
from uad_lightning.models.base import Model
from uad_lightning.networks import timm_weights
from uad_lightning.networks.frozen_resnet import LAYOUTS, FrozenResNet
from uad_lightning.networks.layers import exact_convolutions

DEFAULT_TAG = "a1_in1k"
PIXELS_PER_PASS = {"cpu": 2**17, "cuda": 2**22}
"""On a CPU, activations that stay in its cache are the quickest."""


def _timm_name(name: str) -> str:
    architecture, dot, tag = name.partition(".")
    if architecture not in LAYOUTS or (dot and not tag.replace("_", "").isalnum()):
        raise ValueError(f"it should be one of {', '.join(LAYOUTS)}, perhaps with timm's tag: resnet50.{DEFAULT_TAG}")
    return name


class BackboneModel(Model):
    """A model on a ResNet's features of axial slices.

    Channels go in three at a time as red, green and blue, and a last group of one or two is repeated to fill them.
    The groups' features are stacked. The weights are stored with the run, which then needs no file or network.

    With random weights, feature i is centred on pixel i·stride. Trained filters have learnt to look almost half a
    stride further on, so their maps are stretched evenly over the slice, as in anomalib.

    Args:
        backbone: The architecture, and after a dot timm's tag for its pretrained weights.
        pretrained: Use trained weights, which are downloaded once. Otherwise they are random, from the run's seed.
        weights_file: A safetensors file of the architecture's weights, with timm's names, instead of the download.
        layers: The ResNet layers whose outputs are the features. Layers 1 to 4 have strides of 4, 8, 16 and 32
            pixels, and 0 is the stem, whose stride is 4.
        zoom: Slices are resized by this factor first. 2 gives twice as fine a map, for four times the work.
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        backbone: Annotated[str, AfterValidator(_timm_name)] = f"resnet18.{DEFAULT_TAG}",
        pretrained: bool = True,
        weights_file: Path | None = None,
        layers: Annotated[tuple[Annotated[int, Field(ge=0, le=4)], ...], Field(min_length=1)] = (1, 2, 3),
        zoom: Annotated[float, Field(ge=0.125, le=4)] = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        if weights_file and not pretrained:
            raise UserError("weights_file gives weights, and pretrained false asks for random ones. Set only one.")
        architecture, _, tag = backbone.partition(".")
        self._name, self._pretrained, self._file = f"{architecture}.{tag or DEFAULT_TAG}", pretrained, weights_file
        self.backbone = FrozenResNet(architecture, tuple(sorted(set(layers))))
        channels, self._plane = input_shape[0], input_shape[-2:]
        self._zoomed = [max(round(side * zoom), 1) for side in self._plane]
        groups = [np.resize(np.arange(start, min(start + 3, channels)), 3) for start in range(0, channels, 3)]
        self.register_buffer("_colours", torch.from_numpy(np.concatenate(groups)), persistent=False)
        self.widths = [width * len(groups) for width in self.backbone.widths]

    def prepare_data(self) -> None:
        if self._pretrained:
            path = self._file or timm_weights.fetch(self._name)
            self.backbone.load_timm(timm_weights.read(path), path)

    def start_from(self, cohort: Cohort) -> None:
        self.prepare_data()

    @torch.no_grad()
    def layer_maps(self, slices: Tensor) -> list[Tensor]:
        """For `[n, channels, y, x]`, each layer's features `[n, h, w, width]`."""
        if list(self._plane) != self._zoomed:
            slices = functional.interpolate(slices, self._zoomed, mode="bilinear", antialias=True)
        outputs = self.backbone(slices.index_select(1, self.get_buffer("_colours")).view(-1, 3, *self._zoomed))
        return [output.unflatten(0, (len(slices), -1)).permute(0, 3, 4, 1, 2).flatten(3) for output in outputs]

    def in_passes(self, function: Callable[[Tensor], Tensor], slices: np.ndarray) -> Tensor:
        """`function` of `slices` `[n, channels, y, x]`, a few at a time, on the model's device."""
        count = max(PIXELS_PER_PASS[self.device.type] // math.prod(self._zoomed), 1)
        with torch.no_grad(), exact_convolutions():
            parts = (torch.tensor(slices[at : at + count], device=self.device) for at in range(0, len(slices), count))
            return torch.cat([function(part) for part in parts])

    def at_voxels(self, function: Callable[[Tensor], Tensor], image: np.ndarray, region: Region) -> Tensor:
        """`[voxels]` from `function`, which turns whole slices into `[n, y, x]`."""
        slices, masks = self.slices_of(image, region)
        return self.in_passes(function, slices)[:, *region.box[1:]][torch.from_numpy(masks).to(self.device)]

    def map_shape(self, layer: int = 0) -> tuple[int, ...]:
        """h and w of the features of `layers[layer]`."""
        return tuple(math.ceil(side / self.backbone.strides[layer]) for side in self._zoomed)

    def to_pixels(self, layer: int = 0) -> list[np.ndarray]:
        """The matrices `[y, h]` and `[x, w]` that interpolate a map of `layers[layer]` at the slice's pixels."""
        stride, matrices = self.backbone.strides[layer], []
        for side, zoomed, size in zip(self._plane, self._zoomed, self.map_shape(layer), strict=True):
            places = (np.arange(side) + 0.5) / side
            matrices.append(
                _linear(places * size - 0.5 if self._pretrained else (places * zoomed - 0.5) / stride, size)
            )
        return matrices

    def to_first_layer(self, layer: int, bilinear: bool = False) -> list[np.ndarray]:
        """The matrices that bring a map of `layers[layer]` to the features of the first, which are the finest."""

        def places(fine: int, size: int) -> np.ndarray:
            if not self._pretrained:
                return np.arange(fine) * self.backbone.strides[0] / self.backbone.strides[layer]
            return (np.arange(fine) + 0.5) * size / fine - 0.5 if bilinear else np.arange(fine) * size // fine

        return [
            _linear(places(*sizes), sizes[1]) for sizes in zip(self.map_shape(), self.map_shape(layer), strict=True)
        ]

    @staticmethod
    def slices_of(image: np.ndarray, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """The slices `[n, channels, y, x]` that hold voxels of `region`, and its mask in each, cut to its box."""
        held = np.flatnonzero(region.mask.any(axis=(1, 2)))
        return image.swapaxes(0, 1)[held + region.corner[0]], region.mask[held]


def resample(maps: Tensor, along_y: np.ndarray, along_x: np.ndarray) -> Tensor:
    """`[n, h, w, d]` through the matrices `[y, h]` and `[x, w]`, to `[n, y, x, d]`."""
    rows, columns = (torch.from_numpy(matrix).to(maps.device, non_blocking=True) for matrix in (along_y, along_x))
    return (rows @ (columns @ maps).flatten(2)).unflatten(2, (len(columns), -1))


def _linear(places: np.ndarray, size: int) -> np.ndarray:
    """The matrix `[places, size]` that interpolates linearly between `size` values, and repeats those at the ends."""
    return (1 - np.abs(places.clip(0, size - 1)[:, None] - np.arange(size))).clip(min=0).astype(np.float32)
