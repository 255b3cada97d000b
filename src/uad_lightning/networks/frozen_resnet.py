"""The first stages of a 2D ResNet, with weights that never change."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from uad_lightning.core.errors import UserError

LAYOUTS = {
    "resnet18": ("basic", (2, 2, 2, 2)),
    "resnet34": ("basic", (3, 4, 6, 3)),
    "resnet50": ("bottleneck", (3, 4, 6, 3)),
    "resnet101": ("bottleneck", (3, 4, 23, 3)),
}
PLANES = (64, 128, 256, 512)
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class FrozenResNet(nn.Module):
    """MONAI's ResNet, whose layers have timm's names, up to the last of `layers` (0 to 4). It starts out random.

    Batch norms are folded into the convolutions before them, so there is no training mode.
    Layer k has a stride of 2ᵏ⁺¹ pixels. Layer 0 is the stem, whose stride is 4.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, architecture: str, layers: tuple[int, ...]) -> None:
        super().__init__()
        self.architecture, self.layers = architecture, layers
        expansion = 1 if LAYOUTS[architecture][0] == "basic" else 4
        self.widths = [PLANES[layer - 1] * expansion if layer else PLANES[0] for layer in layers]
        self.strides = [max(2 ** (layer + 1), 4) for layer in layers]
        self.stages = _folded(self._unfolded())
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None], persistent=False)
        self.register_buffer("deviation", torch.tensor(IMAGENET_DEVIATION)[:, None, None], persistent=False)

    def load_timm(self, state: Mapping[str, Tensor], source: object) -> None:
        """Take the weights of timm's or torchvision's network of this architecture. Later layers may be absent."""
        network = self._unfolded()
        ours, given = (
            {name: tensor for name, tensor in tensors.items() if self._uses(name)}
            for tensors in (network.state_dict(), state)
        )
        for name in ours | given:
            needed, found = (tuple(tensors[name].shape) if name in tensors else "absent" for tensors in (ours, given))
            if found != needed:
                raise UserError(
                    f"{source} does not hold timm's {self.architecture}: its {name} is {found}, not {needed}. "
                    "Set model.backbone to the architecture that it does hold."
                )
            if not given[name].isfinite().all():
                raise UserError(f"{source} has NaN or infinite values in {name}. Use other weights.")
        network.load_state_dict(given, strict=False)
        self.stages.load_state_dict(_folded(network).state_dict())

    def forward(self, images: Tensor) -> list[Tensor]:
        """For RGB `[n, 3, y, x]` in about [0, 1], the output `[n, width, h, w]` of each of `layers`."""
        outputs = [((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)]
        for stage in self.stages:
            outputs.append(stage(outputs[-1]))
        return [outputs[layer + 1] for layer in self.layers]

    def _uses(self, name: str) -> bool:
        parts = ("conv1.", "bn1.", *(f"layer{layer + 1}." for layer in range(max(self.layers))))
        return name.startswith(parts) and not name.endswith("num_batches_tracked")

    def _unfolded(self) -> nn.Module:
        from monai.networks.nets import ResNet

        (block, depths), last = LAYOUTS[self.architecture], max(self.layers)
        unused = [1] * (len(PLANES) - last)  # MONAI builds all four layers
        network = ResNet(
            block,
            [*depths[:last], *unused],
            [*PLANES[:last], *unused] if last else list(PLANES),
            spatial_dims=2,
            conv1_t_stride=2,
            feed_forward=False,
            bias_downsample=False,
        )
        for layer in range(last, len(PLANES)):
            delattr(network, f"layer{layer + 1}")
        return network.eval()


def _folded(network: nn.Module) -> nn.Sequential:
    """The stem, then each layer."""
    for parent in list(network.modules()):
        for name, norm in list(parent.named_children()):
            if isinstance(norm, nn.BatchNorm2d):
                before = name.replace("bn", "conv") if name.startswith("bn") else "0"
                setattr(parent, before, fuse_conv_bn_eval(getattr(parent, before), norm))
                setattr(parent, name, nn.Identity())
    parts = dict(network.named_children())
    # Pooling and ReLU commute, and this order leaves ReLU a quarter of the values.
    stem = nn.Sequential(parts["conv1"], parts["maxpool"], parts["act"])
    stages = nn.Sequential(stem, *(part for name, part in parts.items() if name.startswith("layer")))
    return stages.train().requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
