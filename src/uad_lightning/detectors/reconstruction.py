"""Detectors that compare a scan with a healthy-looking version of it."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal

import numpy as np
from scipy import ndimage

from uad_lightning.core.channels import channel_contrast, channel_kind
from uad_lightning.core.geometry import Region
from uad_lightning.core.protocols import Reconstructor
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Share, Weight
from uad_lightning.core.tracers import rises_in_disease
from uad_lightning.detectors.base import UNSCORED, Arrays, Detector, ScanView
from uad_lightning.transforms.levelling import LESION_SIGNS

Residual = Literal["squared", "absolute", "darker", "brighter"]
RESIDUALS: dict[Residual, Callable[[np.ndarray], np.ndarray]] = {
    "squared": np.square,
    "absolute": np.abs,
    "darker": np.negative,
    "brighter": np.positive,
}


class ReconstructionError(Detector):
    """The difference between a voxel and its reconstruction, summed over channels.

    Where no control has brain, nothing can be rebuilt, so those voxels are not scored.

    Args:
        residual: `squared` or `absolute`; or signed, so that only `darker` or only `brighter` voxels score high.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.models import SliceAutoEncoder
        >>> scan, *controls = np.random.default_rng(0).normal(0.5, 0.01, (9, 1, 1, 16, 16))
        >>> scan[0, 0, 8, 5] = 3
        >>> model = SliceAutoEncoder(input_shape=(1, 16, 16)).eval()
        >>> scores = ReconstructionError().map_of(scan, controls, model)
        >>> np.argwhere(scores == scores.max()).tolist()
        [[0, 8, 5]]
    """

    needs: ClassVar[type] = Reconstructor

    def __init__(self, residual: Residual = "squared") -> None:
        self.residual = residual

    def shards(self, model: Any, controls: Cohort, seed: int) -> list[Callable[[], Arrays]]:
        return [lambda: {"brain": controls.coverage > 0, **self._fit(model, controls)}]

    def expected(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        return view.reconstruction

    def score(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,), mask = shards, view.scan.mask
        differences = self._scale((view.scan.image - self.expected(view, [fitted]))[:, mask], fitted, mask)
        return np.where(fitted["brain"][mask], self._scores(differences, fitted, view).sum(axis=0), UNSCORED)

    def _scores(self, differences: np.ndarray, fitted: Arrays, view: ScanView) -> np.ndarray:
        """`[channels, voxels]`, from the scaled `differences`."""
        return RESIDUALS[self.residual](differences)

    def _fit(self, model: Any, controls: Cohort) -> Arrays:
        return {}

    def _scale(self, differences: np.ndarray, fitted: Arrays, mask: np.ndarray) -> np.ndarray:
        """`differences` `[channels, voxels]` are those of the voxels in `mask`."""
        return differences


class ResidualZScore(ReconstructionError):
    """The difference from the reconstruction, in deviations of that same difference in the `val` controls.

    The model never trained on them, so they show where it errs on healthy people. They are not the controls that set
    the threshold.

    Args:
        residual: As for `ReconstructionError`.
        variance_smoothing_mm: The σ of a Gaussian over the voxel-wise variance, which few controls estimate poorly.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.models import SliceAutoEncoder
        >>> scan, *controls = np.random.default_rng(0).normal(0.5, 0.01, (9, 1, 1, 16, 16))
        >>> scan[0, 0, 8, 5] = 3
        >>> model = SliceAutoEncoder(input_shape=(1, 16, 16)).eval()
        >>> scores = ResidualZScore().map_of(scan, controls, model)
        >>> np.argwhere(scores == scores.max()).tolist()
        [[0, 8, 5]]
    """

    fits_on = "val"
    min_controls = 3

    def __init__(self, residual: Residual = "absolute", variance_smoothing_mm: Weight = 4.0) -> None:
        super().__init__(residual)
        self.variance_smoothing_mm = variance_smoothing_mm

    def _fit(self, model: Reconstructor, controls: Cohort) -> Arrays:
        brain = controls.coverage > 0
        mean, variance = np.zeros((2, *controls.images.shape[1:]))
        for image in controls.images:
            difference = image[:, brain] - model.reconstruct(image, Region.of(brain)).cpu().numpy().T.astype(np.float64)
            mean[:, brain] += difference / len(controls)
            variance[:, brain] += difference**2 / len(controls)
        variance = (variance - mean**2) * len(controls) / (len(controls) - 1)
        sigma = self.variance_smoothing_mm / controls.grid.voxel_size
        variance = np.stack([smoothed(channel, brain, sigma)[brain] for channel in variance])
        deviation = np.ones_like(mean)
        deviation[:, brain] = np.sqrt(variance.clip(min=1e-4 * variance.mean() + 1e-24))
        return {"mean": mean.astype(np.float32), "deviation": deviation.astype(np.float32)}

    def _scale(self, differences: np.ndarray, fitted: Arrays, mask: np.ndarray) -> np.ndarray:
        return (differences - fitted["mean"][:, mask]) / fitted["deviation"][:, mask]


class DirectedResidual(ResidualZScore):
    """The z-scored difference from the reconstruction, read as each channel's name suggests.

    Disease lowers the uptake of FDG, and raises that of amyloid and tau tracers, over regions far wider than the noise.
    So a PET channel's scores lean that way and are smoothed. A channel called `pet` is taken for FDG. Any other channel
    gives its absolute z-score. With too few `val` controls, the training controls take their place.

    Args:
        contrary_weight: What a change in the other direction counts for. 1 favours neither.
        pet_smoothing_mm: The σ of the Gaussian over a PET channel's scores.
        variance_smoothing_mm: As for `ResidualZScore`.
        directed_mri: Lean towards darker in a T1, and towards brighter in a FLAIR or a T2, as most lesions do.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.models import SliceAutoEncoder
        >>> scan, *controls = np.random.default_rng(0).normal(0.5, 0.01, (9, 1, 1, 16, 16))
        >>> scan[0, 0, 8, 5] = 3
        >>> model = SliceAutoEncoder(input_shape=(1, 16, 16)).eval()
        >>> scores = DirectedResidual().map_of(scan, controls, model)
        >>> np.argwhere(scores == scores.max()).tolist()
        [[0, 8, 5]]
    """

    or_train = True

    def __init__(
        self,
        contrary_weight: Share = 0.5,
        pet_smoothing_mm: Weight = 6.0,
        variance_smoothing_mm: Weight = 4.0,
        directed_mri: bool = False,
    ) -> None:
        super().__init__("absolute", variance_smoothing_mm)
        self.contrary_weight, self.pet_smoothing_mm, self.directed_mri = contrary_weight, pet_smoothing_mm, directed_mri

    def _fit(self, model: Reconstructor, controls: Cohort) -> Arrays:
        signs = [(1 if rises_in_disease(name) else -1) * (channel_kind(name) == "pet") for name in controls.channels]
        fitted = {**super()._fit(model, controls), "direction": np.array(signs, np.int8)}
        if self.directed_mri:
            fitted["mri_direction"] = np.array([LESION_SIGNS[channel_contrast(name)] for name in controls.channels])
        return fitted

    def _scores(self, differences: np.ndarray, fitted: Arrays, view: ScanView) -> np.ndarray:
        scores, mask = np.abs(differences), view.scan.mask
        known = fitted["brain"] & mask
        for channel, sign in enumerate(fitted["direction"] + fitted.get("mri_direction", 0)):
            scores[channel, sign * differences[channel] < 0] *= self.contrary_weight
        for channel in np.flatnonzero(fitted["direction"]):
            volume = np.zeros(mask.shape, np.float32)
            volume[mask] = scores[channel]
            scores[channel] = smoothed(volume, known, self.pet_smoothing_mm / view.scan.grid.voxel_size)[mask]
        return scores


class MeanImage(ReconstructionError):
    """The trivial baseline that gives every scan the same reconstruction: the training controls' mean.

    Example:
        >>> import numpy as np
        >>> scan, *controls = np.random.default_rng(0).normal(0.5, 0.01, (9, 1, 1, 16, 16))
        >>> scan[0, 0, 8, 5] = 3
        >>> scores = MeanImage().map_of(scan, controls)
        >>> np.argwhere(scores == scores.max()).tolist()
        [[0, 8, 5]]
    """

    needs = object

    def __init__(self, residual: Residual = "absolute") -> None:
        super().__init__(residual)

    def _fit(self, model: Any, controls: Cohort) -> Arrays:
        return {"mean": controls.mean.astype(np.float32)}

    def expected(self, view: ScanView, shards: Iterable[Arrays]) -> np.ndarray:
        (fitted,) = shards
        return fitted["mean"] * view.scan.mask


def smoothed(volume: np.ndarray, mask: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """A Gaussian mean over the voxels of `mask` alone, which holds only inside it."""
    total, weight = (ndimage.gaussian_filter(part, sigma) for part in (volume * mask, mask.astype(volume.dtype)))
    return np.divide(total, weight, out=total, where=mask)
