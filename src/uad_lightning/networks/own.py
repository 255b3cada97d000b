"""A network of the user's own, such as one of MONAI's, in the place of ours."""

from contextlib import nullcontext
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.core.errors import UserError
from uad_lightning.core.foreign import AnyClass
from uad_lightning.networks.layers import full_precision

OwnNetwork = Annotated[nn.Module | None, AnyClass(nn.Module)]

HALVES = (("encoder", "decoder"), ("encode", "decode"))
"""What an auto-encoder may call them. MONAI uses the second pair."""


def patch_halves(network: nn.Module, shape: tuple[int, ...]) -> tuple[nn.Sequential, nn.Sequential]:
    """Its encoder and decoder, for patches of `shape`. Strides may enlarge an odd patch, so the result is cropped."""
    for names in HALVES:
        encoder, decoder = (getattr(network, name, None) for name in names)
        if isinstance(encoder, nn.Module) and isinstance(decoder, nn.Module):
            between = getattr(network, "intermediate", nn.Identity())
            halves = nn.Sequential(encoder, between), nn.Sequential(decoder, _Crop(shape[1:]))
            check_output(nn.Sequential(*halves), shape, shape)
            return halves
    raise UserError(
        f"network is a {type(network).__name__}, but a patch model needs one with two modules called encoder and "
        "decoder, or encode and decode, as monai.networks.nets.AutoEncoder has."
    )


def check_output(network: nn.Module, given: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Refuse a network that does not turn samples of the shape `given` into ones of the shape `expected`."""
    rule = f"network must turn a tensor of the shape {(2, *given)} into one of the shape {(2, *expected)}"
    modes = {layer: layer.training for layer in network.modules()}
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            found = network.eval()(next(network.parameters(), torch.empty(0)).new_zeros(2, *given))
    except Exception as error:
        raise UserError(f"{rule}, but fails on it ({error}). Check its channels and strides.") from error
    finally:
        for layer, training in modes.items():
            layer.training = training
    if not isinstance(found, Tensor) or found.shape[1:] != expected:
        gives = tuple(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
        raise UserError(f"{rule}, but gives {gives}. Check its channels and strides.")


class AnySize(nn.Module):
    """Runs a network that takes crops of `shape` on whole volumes too, and gives `channels` at each of their voxels.

    Sides are padded to a multiple of the highest power of two that divides the crop's, as the network's strides do.
    """

    def __init__(self, network: nn.Module, shape: tuple[int, ...], channels: int) -> None:
        super().__init__()
        self.network, self.multiple = network, max(shape[1:]) & -max(shape[1:])
        z, y, x = (side + -side % self.multiple for side in shape[1:])
        for sides in ((z, y, x), (z, y, x + self.multiple)):
            check_output(network, (shape[0], *sides), (channels, *sides))

    def forward(self, volumes: Tensor) -> Tensor:
        z, y, x = volumes.shape[2:]
        padded = functional.pad(volumes, [end for side in (x, y, z) for end in (0, -side % self.multiple)])
        # The network's coarsest layers may be thinner than `MIN_MIXED_SIDE`.
        with full_precision(volumes) if volumes.device.type == "cpu" else nullcontext():
            return self.network(padded)[..., :z, :y, :x]


class _Crop(nn.Module):
    def __init__(self, sides: tuple[int, ...]) -> None:
        super().__init__()
        self.box: tuple[Any, ...] = (..., *map(slice, sides))

    def forward(self, values: Tensor) -> Tensor:
        return values[self.box]
