"""A U-Net that learns to find lesions from healthy scans alone."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from uad_lightning.core.channels import channel_contrast, channel_kind
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Region
from uad_lightning.core.levels import MEDIAN
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Positive, Share, Weight
from uad_lightning.models.base import Losses, Model
from uad_lightning.models.cooldown import agreed_progress, cool_down
from uad_lightning.models.segmenter.examples import Examples
from uad_lightning.models.segmenter.template import Template
from uad_lightning.networks.layers import GuardedConv3d, exact_convolutions, full_precision
from uad_lightning.networks.own import AnySize, OwnNetwork
from uad_lightning.networks.unet import LightUNet
from uad_lightning.training.muon import Muon
from uad_lightning.transforms.crops import ControlMaps, Crops
from uad_lightning.transforms.lesions import Direction
from uad_lightning.transforms.levelling import BIAS_DEGREE

Widths = Annotated[tuple[Annotated[int, Field(ge=1, le=512)], ...], Field(min_length=1, max_length=6)]
Strength = Annotated[float, Field(ge=0, le=2)]

WARM_UP_STEPS, COOLDOWN = 30, 0.6
START_LOGIT = -3.0
BRIGHTEST = 1.1
DICE_SMOOTHING = 100


class LesionSegmenter(Model):
    """Segments made-up lesions in healthy crops, which are then changed as other scanners and older brains would be.

    The network sees a scan with its bias field levelled, beside the controls' mean and deviation at that place.
    A voxel's score is the log-odds of a lesion, averaged with that of the mirrored scan. Its latent is the last layer.

    Args:
        direction: Count only `darker` or only `brighter` changes. Give one value, or one for each channel.
        voxel_mm: Finer scans are averaged to about this voxel size, and their maps interpolated back.
        bias_degree: The degree of the polynomial that levels each scan's bias field; 0 only scales the scan.
            By default it is 3, but 0 for channels named as PET or as quantitative maps, whose slow changes are signal.
        standard_contrast: Give each channel that is named as a T1 the same contrast between grey and white matter.
        widths: The U-Net's channels at each level.
        disease_share: The share of crops whose lesions imitate tumours, infarcts and plaques. The others' have any
            look, as all do without a T1 channel or with a `direction`.
        scanner_changes: The strength of the changes in contrast, bias, sharpness, noise and brain mask.
        anatomy_changes: The strength of the registration errors and of the ageing.
        vessels: The share of crops that get bright vessels, and the share that get bright sinuses.
        coil_shading: The share of crops whose T1 gets broad bright patches. Lesions that look so are then missed.
        dice_weight: The weight of the soft Dice loss beside the cross-entropy.
        learning_rate: Muon's highest step size. It falls a hundredfold over the last 60% of training.
        network: Your own 3D module in place of that U-Net, such as one of MONAI's. It gets four channels for each of
            the scan's, and gives one, the log-odds. It must take volumes of any size. The model then has no latents.

    Example:
        >>> from pytorch_lightning import Trainer
        >>> from uad_lightning.data import CropDataModule
        >>> data = CropDataModule(subjects="subjects.tsv", crop_size=16, batch_size=2, validation_steps=1)
        >>> trainer = Trainer(max_steps=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(LesionSegmenter(data.sample_shape, widths=(4, 8)), datamodule=data)
        >>> "train/dice" in trainer.logged_metrics
        True
    """

    replayable = True

    def __init__(
        self,
        input_shape: tuple[int, ...],
        direction: tuple[Direction, ...] = ("any",),
        voxel_mm: Positive = 2.0,
        bias_degree: Annotated[int, Field(ge=0, le=6)] | None = None,
        standard_contrast: bool = True,
        widths: Widths = (16, 32, 48, 64),
        disease_share: Share = 0.625,
        scanner_changes: Strength = 1.0,
        anatomy_changes: Strength = 1.0,
        vessels: Share = 0.3,
        coil_shading: Share = 0.0,
        dice_weight: Weight = 0.2,
        learning_rate: Positive = 2.5e-3,
        network: OwnNetwork = None,
    ) -> None:
        super().__init__(input_shape, learning_rate)
        channels = input_shape[0]
        if len(direction) not in (1, channels):
            raise UserError(f"direction has {len(direction)} values. Give one, or one for each of {channels} channels.")
        self.directions = direction * (channels // len(direction))
        self.make_examples = Examples.of(
            self.directions, disease_share, anatomy_changes, vessels, scanner_changes, coil_shading
        )
        self.bias_degree, self.standard_contrast, self.dice_weight = bias_degree, standard_contrast, dice_weight
        self.template = Template(channels, voxel_mm)
        self.network: nn.Module
        self.head: nn.Module
        if network is None:
            self.network, self.head = LightUNet(4 * channels, widths), GuardedConv3d(widths[0], 1, 1)
            self.head.weight.data *= 0.1
            self.latent_size = widths[0]
        else:
            self.network, self.head = AnySize(network, (4 * channels, *input_shape[1:]), 1), nn.Identity()
            self.replayable = False

    def start_from(self, cohort: Cohort) -> None:
        measured = [channel_kind(name) in ("pet", "quantitative") for name in cohort.channels]
        usual = [0 if is_measured else BIAS_DEGREE for is_measured in measured]
        self._contrasts = list(map(channel_contrast, cohort.channels))
        degrees = usual if self.bias_degree is None else [self.bias_degree] * len(usual)
        self.template.fit(cohort, degrees, self.standard_contrast)
        # Kept on the host, as a step must not wait for the device.
        self._spacing = self.template.spacing.tolist()
        self._centre = self.template.anchors.float().mean(dim=0).tolist()

    def prepare_cohort(self, cohort: Cohort) -> Cohort:
        return self.template.prepare_all(cohort)

    def configure_optimizers(self) -> Any:
        return Muon(self.parameter_groups(), self.learning_rate, weight_decay=0.02)

    def on_train_batch_start(self, batch: Tensor, batch_idx: int) -> None:
        rate = self.learning_rate * min(1, (self.global_step + 1) / WARM_UP_STEPS)
        cool_down(self, rate, 1 - agreed_progress(self), COOLDOWN)

    @torch.no_grad()
    def examples(self, batch: Tensor) -> tuple[Tensor, ControlMaps, Tensor]:
        """Healthy crops with their indices, made into the network's examples: crops, the controls there, and labels."""
        images, indices = batch[:, 0, :-3], batch[:, 0, -3:]
        axes = zip(indices.unbind(1), self._centre, self._spacing, strict=True)
        position = torch.stack([(index - centre) * size for index, centre, size in axes], dim=1)
        controls = self.template.controls(indices.long())
        with full_precision(batch):
            crops = Crops(images, controls, position, self._spacing, self._contrasts)
            images, labels = self.make_examples(crops, self.global_rank * len(batch))
        images, labels, *maps = (torch.cat([v[::2].flip(4), v[1::2]]) for v in (images, labels, *controls))
        return images, ControlMaps(*maps), labels

    def losses(self, batch: Tensor) -> Losses:
        crops, controls, labels = self.examples(batch)
        logits = self._logits(crops, controls)
        with full_precision(logits):
            entropy = functional.binary_cross_entropy_with_logits(logits, labels, controls.brain)
        found = logits.sigmoid() * controls.brain
        shared, total = ((v.flatten(1).sum(1) + DICE_SMOOTHING) for v in (2 * found * labels, found**2 + labels**2))
        return Losses({"cross_entropy": entropy, "dice": self.dice_weight * (1 - shared / total).mean()})

    @torch.no_grad()
    def score(self, image: np.ndarray, region: Region) -> Tensor:
        scan, controls = self.template.prepare(image)[None], self.template.controls()
        with exact_convolutions():
            mirrored = self._logits(scan.flip(4), ControlMaps(*(values.flip(4) for values in controls))).flip(4)
            logits = (self._logits(scan, controls) + mirrored) / 2
        return self.template.restore(logits[0], image.shape[1:], region, -math.inf)[:, 0]

    @torch.no_grad()
    def encode(self, image: np.ndarray, region: Region) -> Tensor:
        with exact_convolutions():
            features = self._features(self.template.prepare(image)[None], self.template.controls())
        return self.template.restore(features[0], image.shape[1:], region, 0)

    def _logits(self, scans: Tensor, controls: ControlMaps) -> Tensor:
        return self.head(self._features(scans, controls)).float() + START_LOGIT

    def _features(self, scans: Tensor, controls: ControlMaps) -> Tensor:
        """The factors bring each input to a deviation of about 1."""
        scans, level = scans.clamp(max=BRIGHTEST), MEDIAN * controls.brain
        z = ((scans - controls.mean) / (controls.deviation + 0.03)).clamp(-6, 6)
        return self.network(
            torch.cat([6 * (scans - level), 6 * (controls.mean - level), 15 * controls.deviation, z], dim=1)
        )
