"""Whole volumes of controls and patients, for the supervised classifiers."""

import math
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort
from uad_lightning.core.settings import Count
from uad_lightning.data.module import TRAINING, CohortDataModule


class LabelledDataModule(CohortDataModule):
    """Each group is a control and then a patient, so every batch is balanced, however unequal the cohort is.

    Validation goes through the larger of the two in order, and through the smaller as often as that takes.

    Args:
        batch_size: Volumes in each step, on each device. Half are patients.
        validation_steps: The most batches in each validation.

    Example:
        >>> import numpy as np
        >>> from uad_lightning.core.geometry import Grid
        >>> from uad_lightning.core.records import Cohort
        >>> images = np.arange(3.0).reshape(3, 1, 1, 1, 1)
        >>> scans = Cohort(images, np.ones((1, 1, 1)), Grid((1, 1, 1), np.eye(4)), patients=(2,))
        >>> batch = LabelledDataModule(subjects="labelled.tsv", batch_size=4).draw(scans, np.random.default_rng(0))
        >>> sorted(batch.flatten(1).tolist())  # Each control is paired with the one patient.
        [[0.0, 2.0], [1.0, 2.0]]
    """

    supervised = True

    def __init__(
        self,
        batch_size: Annotated[int, Field(ge=4, le=4096, multiple_of=2)] = 8,
        steps_per_epoch: Count = 25,
        validation_steps: Count = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(steps_per_epoch=steps_per_epoch, validation_steps=validation_steps, **kwargs)
        self.pairs = batch_size // 2

    def input_shape(self, channels: int, grid: Grid) -> tuple[int, ...]:
        return channels, *grid.shape

    def samples_per_group(self, controls: int) -> int:
        return 2

    def steps(self, stream: int) -> int:
        if stream == TRAINING:
            return super().steps(stream)
        larger = max(map(len, _groups(self._cohorts[stream])))
        return min(math.ceil(larger / (self.pairs * self.batches_per_step)), super().steps(stream))

    def batch(self, stream: int, number: int, maps: Cohort | None = None) -> Tensor:
        if stream == TRAINING:
            return super().batch(stream, number, maps)
        cohort, start = self._cohorts[stream], (number * self.batches_per_step + self._place_in_step) * self.pairs
        places = start + np.arange(self.pairs)
        return _paired(cohort, [scans.take(places, mode="wrap") for scans in _groups(cohort)])

    def draw(self, cohort: Cohort, rng: np.random.Generator) -> Tensor:
        return _paired(cohort, [np.resize(rng.permutation(scans), self.pairs) for scans in _groups(cohort)])


def _groups(cohort: Cohort) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the controls, and of the patients."""
    return np.setdiff1d(np.arange(len(cohort)), cohort.patients), np.array(cohort.patients)


def _paired(cohort: Cohort, chosen: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(cohort.images[np.column_stack(chosen)])
