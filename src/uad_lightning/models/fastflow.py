"""FastFlow (Yu et al. 2021; Pinon 2024, III.1.3)."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Weight
from uad_lightning.models.backbone import BackboneModel, resample
from uad_lightning.models.base import Losses
from uad_lightning.networks.coupling import MapFlow

STANDARDIZING_SLICES = 32


class FastFlow(BackboneModel):
    """For each layer of a frozen ResNet, a convolutional flow that takes healthy feature maps to white noise z.

    The loss is ½‖z‖² − log |det|, divided by the number of features. A voxel's score is ½z², averaged over channels,
    interpolated, and averaged over layers.

    Args:
        flow_steps: Couplings in each flow.
        hidden_ratio: The width of a coupling's convolutions, relative to the half of the channels that they see.
        noise: The deviation of Gaussian noise on the standardised features in the loss. ReLUs and the background give
            many equal values, on which the density would otherwise grow without bound.

    Example:
        >>> import torch
        >>> model = FastFlow(input_shape=(1, 32, 32), pretrained=False, layers=(1,), flow_steps=2)
        >>> list(model.losses(torch.rand(2, 1, 1, 32, 32)).terms)
        ['negative_log_likelihood']
    """

    def __init__(
        self,
        input_shape: tuple[int, ...],
        flow_steps: Annotated[int, Field(ge=1, le=64)] = 8,
        hidden_ratio: Annotated[float, Field(gt=0, le=8)] = 1.0,
        noise: Weight = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        if len(input_shape) != 3:
            raise UserError("FastFlow trains on slices. Set data.class_path to uad_lightning.data.SliceDataModule.")
        self.noise = noise
        self.flows = nn.ModuleList(MapFlow(w, flow_steps, max(int(w / 2 * hidden_ratio), 1)) for w in self.widths)

    def start_from(self, cohort: Cohort) -> None:
        super().start_from(cohort)
        scans, voxels = (
            np.linspace(0, n - 1, STANDARDIZING_SLICES, dtype=int) for n in (len(cohort), len(cohort.common_voxels))
        )
        slices = cohort.images[scans, :, cohort.common_voxels[voxels] // cohort.coverage[0].size]
        for flow, maps in zip(self.flows, self.layer_maps(torch.tensor(slices)), strict=True):
            flow.standardize_on(maps)  # type: ignore[operator]

    def losses(self, batch: Tensor) -> Losses:
        outputs = [
            flow(m, self.noise) for flow, m in zip(self.flows, self.layer_maps(batch.flatten(0, 1)), strict=True)
        ]
        total = torch.stack([z.square().sum() / 2 - log_det.sum() for z, log_det in outputs]).sum()
        return Losses({"negative_log_likelihood": total / sum(z.numel() for z, _ in outputs)})

    def forward(self, slices: Tensor) -> Tensor:
        """The scores `[n, y, x]` of `[n, channels, y, x]`."""
        scores = [
            resample(flow(maps)[0].square().mean(dim=-1, keepdim=True) / 2, *self.to_pixels(layer))
            for layer, (flow, maps) in enumerate(zip(self.flows, self.layer_maps(slices), strict=True))
        ]
        return torch.cat(scores, dim=-1).mean(dim=-1)

    def score(self, image: np.ndarray, region: Region) -> Tensor:
        return self.at_voxels(self, image, region)
