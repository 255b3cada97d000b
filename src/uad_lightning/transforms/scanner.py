"""What differs between scanners. Each transform takes images `[n, channels, z, y, x]` whose brain median is 0.5."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uad_lightning.core.settings import Share, Weight
from uad_lightning.transforms.base import Transform
from uad_lightning.transforms.crops import WHITE
from uad_lightning.transforms.draws import Draws, Range, along_axes, blur


@dataclass(frozen=True)
class ScannerTransform(Transform):
    """A random change to each image of a batch.

    Args:
        prob: The share of images that change.
        strength: A factor on the change.
    """

    prob: Share = 0.9
    strength: Weight = 1.0

    def __call__(self, images: Tensor, spacing: Sequence[float] = (1.0, 1.0, 1.0)) -> Tensor:
        """`spacing` is the voxel size in mm."""
        draws = Draws(images, spacing)
        return torch.lerp(images, self.change(images, draws), self.strength * draws.bernoulli(self.prob)).abs()

    @abstractmethod
    def change(self, images: Tensor, draws: Draws) -> Tensor:
        """All the images, changed at full strength."""


@dataclass(frozen=True)
class RandContrast(ScannerTransform):
    """Another contrast between the tissues. The brightest keeps its level, as it does under bias correction.

    Args:
        gamma: The range of the exponent on darker voxels.
        unevenness: The range of the deviation of its logarithm over the brain.
        bump: The range of what is added around one random intensity, which moves one tissue against the others.
        fluid: The range of what is added to fluid.

    Example:
        >>> import torch
        >>> grey = torch.full((2, 1, 4, 4, 4), 0.44)
        >>> (RandContrast(prob=1, gamma=(2, 2), unevenness=(0, 0))(grey) < grey).all()
        tensor(True)
    """

    gamma: Range = (0.6, 1.6)
    unevenness: Range = (0.0, 0.35)
    bump: Range = (-0.035, 0.035)
    fluid: Range = (-0.08, 0.08)

    def change(self, images: Tensor, draws: Draws) -> Tensor:
        channels, dark = images.shape[1], images.clamp(1e-4, WHITE)
        uneven = (draws.field(draws.log_uniform(20, 50)) * draws.uniform(*self.unevenness)).exp()
        gamma = draws.log_uniform(*self.gamma, channels)
        images = images + WHITE * torch.exp(gamma * uneven * (dark / WHITE).log()) - dark
        top = (images - 0.55).clamp(0, 0.08) * draws.uniform(-0.6, 0.8, channels)
        bump = _triangle(images, draws.uniform(0.3, 0.52, channels), 0.1) * draws.uniform(*self.bump, channels)
        fluid = _triangle(images, 0.22, 0.2) * draws.uniform(*self.fluid, channels)
        return (images + top + bump + fluid) * (0.03 * (gamma - 1)).exp()


@dataclass(frozen=True)
class RandBiasField(ScannerTransform):
    """A smooth factor, such as what is left after bias correction.

    Args:
        gain: The deviation of the logarithm of a factor on the whole image.
        amplitude: The range of that of a field.
        width_mm: The range of the field's σ.

    Example:
        >>> import torch
        >>> images = torch.full((2, 1, 16, 16, 16), 0.5)
        >>> shaded = RandBiasField(prob=1, amplitude=(0.1, 0.1))(images, spacing=(4, 4, 4))
        >>> shaded.std() > 5 * shaded.diff().std()  # It changes slowly.
        tensor(True)
    """

    gain: float = 0.03
    amplitude: Range = (0.0, 0.06)
    width_mm: Range = (20.0, 60.0)

    def change(self, images: Tensor, draws: Draws) -> Tensor:
        channels = images.shape[1]
        field = draws.field(draws.log_uniform(*self.width_mm), channels) * draws.uniform(*self.amplitude)
        return images * (draws.normal(self.gain, channels) + field).exp()


@dataclass(frozen=True)
class RandSharpness(ScannerTransform):
    """Blurring by a share in `amount` of a Gaussian of 0.75 voxels. A negative share sharpens.

    Example:
        >>> import torch
        >>> images = torch.rand(2, 1, 16, 16, 16)
        >>> RandSharpness(prob=1, amount=(0.9, 0.9))(images).std() < images.std() / 2
        tensor(True)
    """

    amount: Range = (-0.9, 0.9)

    def change(self, images: Tensor, draws: Draws) -> Tensor:
        return torch.lerp(images, blur(images, 0.75), draws.uniform(*self.amount, images.shape[1]))


@dataclass(frozen=True)
class RandThickSlices(ScannerTransform):
    """Slices of a thickness in `thickness_mm` along one axis, interpolated back. Each channel has its own.

    Example:
        >>> import torch
        >>> images = torch.rand(2, 1, 16, 16, 16)
        >>> RandThickSlices(prob=1, thickness_mm=(6, 6))(images, spacing=(1, 1, 1)).std() < images.std() / 2
        tensor(True)
    """

    prob: Share = 0.35
    thickness_mm: Range = (2.0, 7.0)

    def change(self, images: Tensor, draws: Draws) -> Tensor:
        single = images.flatten(0, 1)[:, None]
        draws, matrices = Draws(single, draws.spacing), []
        chosen, thickness = draws.uniform(0, 3).floor().view(-1, 1, 1), draws.uniform(*self.thickness_mm).view(-1, 1, 1)
        for axis, (size, side) in enumerate(zip(draws.spacing, draws.shape, strict=True)):
            step, voxels = (thickness / size).clamp(min=1), torch.arange(side, device=images.device)
            centres = (torch.arange(side + 1, device=images.device) - torch.rand_like(step)) * step
            apart = (voxels[:, None] - centres).abs()
            profile = (step / 2 + 0.5 - apart).clamp(0, 1)
            sliced = (1 - apart / step).clamp(min=0) @ (profile / profile.sum(1, keepdim=True).clamp(min=1e-6)).mT
            sliced = sliced / sliced.sum(2, keepdim=True)
            matrices.append(torch.where(chosen == axis, sliced, torch.eye(side, device=images.device)))
        return along_axes(matrices, single).view_as(images)


@dataclass(frozen=True)
class RandChannelShift(ScannerTransform):
    """Each channel but the first moves by a share in `voxels` of a voxel along each axis, as after coregistration.

    Example:
        >>> import torch
        >>> images = torch.rand(1, 2, 8, 8, 8)
        >>> (RandChannelShift(prob=1)(images) != images).flatten(2).any(2)
        tensor([[False,  True]])
    """

    prob: Share = 0.6
    voxels: Range = (-0.5, 0.5)

    def change(self, images: Tensor, draws: Draws) -> Tensor:
        others = images[:, 1:]
        for axis in (axis for axis in (2, 3, 4) if images.shape[axis] > 1):
            others = others + torch.gradient(others, dim=axis)[0] * draws.uniform(*self.voxels, others.shape[1])
        return torch.cat([images[:, :1], others], dim=1)


@dataclass(frozen=True)
class RandNoise(ScannerTransform):
    """White noise, with a deviation in `deviation`.

    Example:
        >>> import torch
        >>> images = torch.full((2, 1, 16, 16, 16), 0.5)
        >>> round(float(RandNoise(prob=1, deviation=(0.02, 0.02))(images).std()), 2)
        0.02
    """

    deviation: Range = (0.002, 0.03)

    def change(self, images: Tensor, draws: Draws) -> Tensor:
        return images + draws.log_uniform(*self.deviation, images.shape[1]) * torch.randn_like(images)


def _triangle(values: Tensor, centre: Tensor | float, reach: float) -> Tensor:
    return (1 - (values - centre).abs() / reach).clamp(min=0)
