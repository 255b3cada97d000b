"""From healthy crops to the segmenter's labelled examples."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from uad_lightning.core.levels import MEDIAN
from uad_lightning.transforms import anatomy, scanner
from uad_lightning.transforms.crops import Crops
from uad_lightning.transforms.diseases import RandDiseases
from uad_lightning.transforms.draws import blur
from uad_lightning.transforms.lesions import Direction, RandLesions

BIAS_SIGMA_VOXELS = 10


@dataclass(frozen=True)
class Examples:
    """The transforms in their order. Vessels and scanners come after the lesions, and are labelled as normal."""

    deformation: anatomy.RandDeformation
    ageing: tuple[anatomy.RandAtrophy, anatomy.RandTissueLevels]
    diseases: RandDiseases
    lesions: RandLesions
    disease_share: float
    vessels: anatomy.RandVessels
    shading: anatomy.RandCoilShading
    scanners: tuple[scanner.ScannerTransform, ...]
    rim: anatomy.RandRim
    absorbed: float = 0.5

    @classmethod
    def of(
        cls,
        directions: tuple[Direction, ...],
        disease_share: float,
        ageing: float,
        vessels: float,
        scanners: float,
        shading: float = 0.0,
    ) -> Self:
        """`ageing` and `scanners` are the strengths of those changes."""
        shift = [scanner.RandChannelShift(strength=scanners)] if len(directions) > 1 else []
        return cls(
            anatomy.RandDeformation(ageing),
            (anatomy.RandAtrophy(ageing), anatomy.RandTissueLevels(scanners)),
            RandDiseases(),
            RandLesions(directions),
            disease_share if set(directions) == {"any"} else 0,
            anatomy.RandVessels(vessels),
            anatomy.RandCoilShading(shading),
            (
                scanner.RandContrast(strength=scanners),
                scanner.RandBiasField(strength=scanners),
                scanner.RandBiasField(0.5, scanners, gain=0, amplitude=(0, 0.035), width_mm=(3, 14)),
                *shift,
                scanner.RandSharpness(strength=scanners),
                scanner.RandThickSlices(strength=min(scanners, 1)),
                scanner.RandNoise(strength=scanners),
            ),
            anatomy.RandRim(0.3 * (scanners > 0)),
        )

    def __call__(self, crops: Crops, before: int = 0) -> tuple[Tensor, Tensor]:
        """The changed images, and their labels `[n, 1, z, y, x]` in [0, 1]. Lower ranks hold `before` crops."""
        count = len(crops.images)
        share = self.disease_share if "t1" in crops.contrasts else 0
        diseased = round(share * (before + count)) - round(share * before)
        parts: list[tuple[RandDiseases | RandLesions, slice]] = [
            (self.diseases, slice(0, diseased)),
            (self.lesions, slice(diseased, count)),
        ]
        placed = [(plant, part, plant.place(crops[part])) for plant, part in parts if part.start < part.stop]
        pull = torch.cat([mass.pull for *_, mass in placed])
        healthy = replace(crops, images=self.deformation(crops.images, crops, pull))
        for change in self.ageing:
            healthy = replace(healthy, images=change(healthy.images, healthy))
        painted = [plant.paint(healthy[part], mass) for plant, part, mass in placed]
        images, labels = map(torch.cat, zip(*painted, strict=True))
        # Levelling takes a part of a large lesion for a bias field.
        absorbed = blur(images - healthy.images, BIAS_SIGMA_VOXELS) * crops.draws.uniform(
            0, self.absorbed, images.shape[1]
        )
        images = self.vessels(images * torch.exp(-absorbed / MEDIAN), healthy)
        images = self.shading(images, healthy)
        for transform in self.scanners:
            images = transform(images, crops.spacing)
        return self.rim(images, healthy) * crops.controls.brain, labels
