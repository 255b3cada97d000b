"""Levelling: bringing a scan to the level, bias field and contrast of the controls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from uad_lightning.core.channels import Contrast
from uad_lightning.core.errors import UserError
from uad_lightning.core.levels import MAX_NEGATIVE_SHARE, MEDIAN
from uad_lightning.core.records import common_brain
from uad_lightning.transforms.bias import FORMAT_1_PASSES, STIFF_FIRST, Polynomials

FLOOR = 0.02
FIT_VOXELS = 9000
BIAS_DEGREE = 3
CONTRAST_QUANTILES, T1_CONTRAST = (0.35, 0.8), 0.215
"""In a T1 these quantiles lie in grey and in white matter. Each scan is given this logarithm of their ratio."""
LESION_SIGNS = {"t1": -1, "flair": 1, "t2": 1, "other": 0}
GAMMA_LIMITS, GAMMA_PASSES = (0.35, 3.0), 3


@dataclass(frozen=True, eq=False)
class Correction:
    """What levels one channel of one scan: a `gain`, then an exponent, then division by a smooth field."""

    gain: Tensor
    gamma: float
    coefficients: Tensor
    polynomials: Polynomials

    def apply(self, image: Tensor) -> Tensor:
        """`image` is `[z, y, x]`. Zero stays zero."""
        return self._before_field(image) / self.polynomials.field(self.coefficients)

    def apply_at_anchors(self, samples: Tensor) -> Tensor:
        return self._before_field(samples) / self.polynomials.at_voxels(self.coefficients)

    def undo(self, levelled: Tensor) -> Tensor:
        """An image `[z, y, x]` of levelled intensities, as this scan's scanner would have shown it."""
        return _raised(levelled.clamp(min=0) * self.polynomials.field(self.coefficients), 1 / self.gamma) / self.gain

    def _before_field(self, values: Tensor) -> Tensor:
        return _raised((values * self.gain).clamp(min=0), self.gamma)


@dataclass(frozen=True, eq=False)
class Levels:
    """What the controls look like at some voxels, the anchors. A scan's corrections are found there alone."""

    shape: Tensor
    """`[3]`: that of the grid."""
    anchors: Tensor
    """`[m, 3]`."""
    degrees: Tensor
    """`[channels]`: the degree of each one's bias field."""
    standardised: Tensor
    """The channels that are brought to the standard contrast of a T1."""
    lesion_signs: Tensor
    """`[channels]`: -1 where lesions are mostly darker, 1 where they are brighter, and else 0. Format 1 has none."""
    levels: Tensor
    weights: Tensor
    """`[channels, m]`, as is `levels`: the controls' median at the anchors, and how well they agree there."""

    @classmethod
    def fit(
        cls,
        images: Iterable[Tensor],
        coverage: Tensor,
        contrasts: Sequence[Contrast],
        degrees: Sequence[int],
        standard_contrast: bool = True,
    ) -> Self:
        """Level the bias field that the controls' `images` share, then bring each to their median."""
        common = common_brain(coverage).nonzero()
        anchors = common[torch.linspace(0, len(common) - 1, min(FIT_VOXELS, len(common))).long()]
        given = torch.stack([image[:, *anchors.T] for image in images])
        medians = given.median(dim=2, keepdim=True).values
        if (medians <= 0).any() or (given < 0).float().mean(dim=2).max() > MAX_NEGATIVE_SHARE:
            raise UserError(
                "This method needs scans that are positive in the brain, which z-scored ones are not. "
                "Give it the original scans or set data.intensity to percentile, and choose another --out."
            )
        samples = (given * MEDIAN / medians).clamp(min=FLOOR)
        standardised = [index for index, contrast in enumerate(contrasts) if contrast == "t1" and standard_contrast]
        for channel, degree in enumerate(degrees):
            polynomials, own = Polynomials(coverage.shape, anchors, degree), samples[:, channel]
            own /= polynomials.at_voxels(polynomials.above(own.quantile(0.9, dim=0)))
            if channel in standardised:
                own[:] = _raised(own, _gamma(own).clamp(*GAMMA_LIMITS)[:, None])
        first = cls(
            torch.tensor(coverage.shape),
            anchors,
            torch.tensor(degrees),
            torch.tensor(standardised, dtype=torch.int64),
            torch.tensor([LESION_SIGNS[contrast] for contrast in contrasts]),
            **_aim(samples),
        )
        for channels in given:
            for channel, own in enumerate(channels):
                own[:] = first._correction(own, channel).apply_at_anchors(own).clamp(min=FLOOR)
        return replace(first, **_aim(given))

    def corrections(self, image: Tensor) -> list[Correction]:
        """One for each channel of a scan `[channels, z, y, x]`."""
        return [self._correction(samples, channel) for channel, samples in enumerate(image[:, *self.anchors.T])]

    def _correction(self, samples: Tensor, channel: int) -> Correction:
        """Contrast and bias field are found in turns, since a weak contrast looks like a field that is dark inside."""
        gain, polynomials = MEDIAN / samples.abs().mean().clamp(min=1e-30), self._polynomials[channel]
        passes, sign = (
            (STIFF_FIRST, float(self.lesion_signs[channel])) if len(self.lesion_signs) else (FORMAT_1_PASSES, 0)
        )

        def fitted(gamma: float) -> Correction:
            ratios = _raised((samples * gain).clamp(min=0), gamma).clamp(min=FLOOR) / self.levels[channel]
            return Correction(
                gain, gamma, polynomials.through(ratios, self.weights[channel], passes, sign), polynomials
            )

        found = fitted(1.0)
        for _ in range(GAMMA_PASSES if channel in self.standardised else 0):
            gamma = found.gamma * _gamma(found.apply_at_anchors(samples).clamp(min=FLOOR))
            found = fitted(float(gamma.clamp(*GAMMA_LIMITS)))
        return found

    @cached_property
    def _polynomials(self) -> list[Polynomials]:
        return [Polynomials(self.shape.tolist(), self.anchors, degree) for degree in self.degrees.tolist()]


def _aim(samples: Tensor) -> dict[str, Tensor]:
    """The `levels` and `weights` of the controls' `samples` `[scans, channels, m]`."""
    samples = samples * MEDIAN / samples.transpose(0, 1).flatten(1).median(dim=1, keepdim=True).values
    levels = samples.median(dim=0).values.clamp(min=FLOOR)
    return {"levels": levels, "weights": 1 / ((samples.std(dim=0, correction=0) / levels) ** 2 + 0.03**2)}


def _gamma(samples: Tensor) -> Tensor:
    """The exponents `[...]` that give positive T1 `samples` `[..., m]` the standard contrast."""
    grey, white = samples.quantile(samples.new_tensor(CONTRAST_QUANTILES), dim=-1)
    return T1_CONTRAST / (white / grey).log().clamp(min=1e-3)


def _raised(values: Tensor, gamma: Tensor | float) -> Tensor:
    return MEDIAN * (values / MEDIAN) ** gamma
