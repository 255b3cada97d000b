"""What every data module shares: the subjects table, how scans are read, and batches that resume exactly."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Generator, Tensor
from torch.utils.data import DataLoader, DistributedSampler

from uad_lightning.cohort.cache import cached_cohort
from uad_lightning.cohort.checks import check_scans, own_reference
from uad_lightning.cohort.intensity import Intensities
from uad_lightning.cohort.leaks import training_faults
from uad_lightning.cohort.levelling import Leveller, levelled_channels
from uad_lightning.cohort.scans import Colour, ImageSize, ScanReader
from uad_lightning.cohort.splits import SUPERVISED_SHARES, split_if_needed
from uad_lightning.cohort.table import read_table
from uad_lightning.cohort.uptake import intensity_for
from uad_lightning.core.errors import UserError
from uad_lightning.core.geometry import Grid
from uad_lightning.core.levels import MEDIAN
from uad_lightning.core.records import Cohort, ScanRecord, controls_in
from uad_lightning.core.settings import Component, Count
from uad_lightning.data.augmentation import Augmentation, Transforms, control_maps
from uad_lightning.io.progress import log
from uad_lightning.models import Model
from uad_lightning.registration import Recipe

TRAINING, VALIDATION, AUGMENTATION = 0, 1, 2


class CohortDataModule(LightningDataModule, Component, ABC):
    """Serves batches drawn from the training and validation controls.

    `prepare_data` checks the table and its scans, and `setup` normalises them into one memory-mapped file. Each item
    of its MONAI datasets is a whole batch `[groups, group_size, *sample_shape]`, cut from that file in one read.

    A batch is a function of the seed, the rank and the batch's number alone. So ranks get different samples,
    validation sees the same ones each time, and a resumed run continues exactly. Under your own `Trainer`, the seed is
    that of `seed_everything`, or else 0.

    Several CPU processes split each batch where they can, and so train as one does. A batch of ours leaves much of a
    GPU idle, so splitting it would save little: each GPU takes whole batches, and an epoch has fewer steps.

    Args:
        subjects: The subjects table.
        channels: The table's columns to use as channels. By default, every column of images that is not a mask.
        intensity: How each scan's intensities are normalised: one method, or one for each channel. By default `median`;
            for PET, `suvr` if the training controls are in SUVR and `upper` if not; and `none` for 2D pictures.
        lesion_labels: The values that mark a lesion, where masks hold several.
        ignore_labels: The values in lesion masks that count in no metric.
        exclude_regions: Parts of a brain in MNI space to take out of its mask, for training, maps and metrics:
            `cerebellum`, `brain-stem`, or AAL3 names such as `Hippocampus_L` and `Thal`.
        image_size: The side of the square, in pixels, to which 2D pictures are resized for the model.
        colour: Whether the model sees 2D pictures in `grey` or `rgb`. `auto` is `rgb` if a training picture has colour.
        cache_dir: Where to keep normalised scans for later runs. By default they stay only while the run needs them.
        steps_per_epoch: Training batches between two validations and checkpoints. Several devices share them.
        validation_steps: Batches in each validation, likewise.
        allow_patients: Accept a table with patients in `train`, as supervised classifiers need, and leave them unused.
        transforms: Random changes to the training samples: those of `uad_lightning.transforms`, MONAI's, or any
            function of a tensor `[channels, *sides]` that keeps its shape.
        levelling: Give every scan that a model or a detector sees the bias field of the training controls, and every T1
            one contrast between grey and white matter. This is done only to channels that are named as weighted MRI,
            such as T1w and FLAIR, and whose `intensity` is `median`: never to PET, quantitative maps or pictures.
    """

    supervised: ClassVar[bool] = False
    """Whether batches hold patients too."""
    place_channels = 0
    """How many of a sample's last channels tell where it is from. Transforms leave those alone."""
    splits_batches = False
    """Whether a batch always has `batch_size` groups, and a part of them can be trained on alone."""
    batch_size: int

    def __init__(
        self,
        subjects: Path,
        channels: tuple[str, ...] | None = None,
        intensity: Intensities | None = None,
        lesion_labels: tuple[int, ...] | None = None,
        ignore_labels: tuple[int, ...] = (),
        exclude_regions: tuple[str, ...] = (),
        image_size: ImageSize = 256,
        colour: Colour = "auto",
        cache_dir: Path | None = None,
        steps_per_epoch: Count = 250,
        validation_steps: Count = 16,
        allow_patients: bool = False,
        transforms: Transforms = (),
        levelling: bool = False,
    ) -> None:
        super().__init__()
        self.subjects, self.channels, self.cache_dir = subjects, channels, cache_dir
        self.reader = ScanReader(intensity, lesion_labels, ignore_labels, exclude_regions, image_size, colour)
        self.steps_per_epoch, self.validation_steps = steps_per_epoch, validation_steps
        self.allow_patients = allow_patients or self.supervised
        self.transforms = [transforms] if callable(transforms) else transforms
        self.levelling = levelling
        self.leveller = Leveller()
        """After `setup` under your own `Trainer`, its `level` makes a new image as the model knows them."""
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        self._scans: dict[int, Cohort] = {}

    def read_records(self, seed: int) -> list[ScanRecord]:
        """The table's rows. If it has no splits, `seed` makes them."""
        table, patient_shares = Path(self.subjects), SUPERVISED_SHARES if self.supervised else None
        return split_if_needed(table, read_table(table, self.channels), seed, patient_shares=patient_shares)

    @cached_property
    def records(self) -> list[ScanRecord]:
        return self.read_records(self.seed)

    @cached_property
    def grid(self) -> Grid:
        """The one that the scans lie on. The first use checks them all."""
        records = self.records
        self.reader = replace(self.reader, intensity=self.reader.intensity or default_intensity(records))
        faults, reference = partial(self.table_faults, records), own_reference(records, self.reader)
        return check_scans(self.subjects, records, self.reader, table_faults=faults, reference=reference)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The `input_shape` of a model for these scans."""
        return self.input_shape(self.grid.colours or len(self.records[0].channels), self.grid)

    def levelled_channels(self, channels: Sequence[str], grid: Grid) -> list[int]:
        """The indices of those that `levelling` applies to."""
        return levelled_channels(channels, self.reader.intensity, grid) if self.levelling else []

    def table_faults(self, records: Sequence[ScanRecord]) -> list[str]:
        """Why nothing should be trained on these rows."""
        if found := training_faults(records, self.allow_patients):
            return found
        if any((record.split, record.group) == ("train", "control") for record in records):
            return []
        return ["there is no control in the train split. Training needs rows with split train and group control."]

    def prepare_data(self) -> None:
        """Check the table and the scans, and fill `cache_dir` if there is one."""
        if not self._scans:
            _ = self.sample_shape
            if self.cache_dir:
                self._load_through(Path(self.cache_dir))

    def setup(self, stage: str | None = None) -> None:
        """Map the scans into memory, and show them to the trainer's model if it is one of ours."""
        model = self.trainer.lightning_module if self.trainer else None
        if not self._scans:
            if isinstance(model, Model):
                self._check_model(model)
            # Files that are mapped outlast their folder.
            with TemporaryDirectory(prefix="uad-", ignore_cleanup_errors=True) as scratch:
                self._load_through(Path(self.cache_dir or scratch))
        if isinstance(model, Model):
            if stage == "fit":
                model.begin_training(self.training_cohort)
            self._cohorts = {stream: model.prepare_cohort(cohort) for stream, cohort in self._scans.items()}

    def validation_cohort(
        self, records: Sequence[ScanRecord], read: Callable[[Sequence[ScanRecord]], Cohort]
    ) -> Cohort | None:
        """The `val` scans as `read` gives them, or `None` if the training scans must serve instead."""
        training, validation = self.learns_from(records, "train"), self.learns_from(records, "val")
        if lacking := {str(one.group) for one in training} - {str(one.group) for one in validation}:
            log.info(
                "There is no %s in the val split, so the best weights are chosen on the training scans.", min(lacking)
            )
            return None
        return read(validation)

    def learns_from(self, records: Sequence[ScanRecord], split: str) -> list[ScanRecord]:
        """The scans of a split that batches are drawn from."""
        return [one for one in records if one.split == split and (self.supervised or one.group == "control")]

    @abstractmethod
    def input_shape(self, channels: int, grid: Grid) -> tuple[int, ...]:
        """The shape of one sample."""

    @abstractmethod
    def samples_per_group(self, controls: int) -> int:
        """The size of a training group, given the number of training controls."""

    @abstractmethod
    def draw(self, cohort: Cohort, rng: np.random.Generator) -> Tensor:
        """A batch `[groups, group_size, *input_shape]`."""

    def use(self, train: Cohort, val: Cohort, seed: int) -> None:
        """Set the scans to draw from."""
        self._scans, self.seed = {TRAINING: train, VALIDATION: val}, seed
        self._cohorts = self._scans

    @property
    def training_cohort(self) -> Cohort:
        return self._scans[TRAINING]

    def steps(self, stream: int) -> int:
        """The batches that each rank takes in an epoch of `TRAINING` or `VALIDATION`."""
        return self._share(self.steps_per_epoch if stream == TRAINING else self.validation_steps)

    @property
    def batches_per_step(self) -> int:
        """The batches that all ranks together take in a step."""
        return (self.trainer.world_size if self.trainer else 1) // self._parts

    def batch(self, stream: int, number: int, maps: Cohort | None = None) -> Tensor:
        """This rank's batch of that number, or the `maps` at its places. Training's numbers run on across epochs."""
        return self.draw(maps or self._cohorts[stream], self._rng(stream, number))

    def check_transforms(self, channels: int, grid: Grid) -> None:
        """Try the `transforms` on two flat samples, before any scan is loaded."""
        samples = torch.full((2, channels, *self.input_shape(channels, grid)[1:]), MEDIAN)
        self._augmentation(samples, grid, np.random.default_rng(0))

    def train_dataloader(self) -> DataLoader:
        return self._loader(TRAINING)

    def val_dataloader(self) -> DataLoader:
        return self._loader(VALIDATION)

    @property
    def _rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def _parts(self) -> int:
        """How many ranks split one batch. Each needs two groups, for batch norm."""
        if not (self.splits_batches and self.trainer and self.trainer.strategy.root_device.type == "cpu"):
            return 1
        common, most = math.gcd(self.trainer.world_size, self.batch_size), self.batch_size // 2
        return max((parts for parts in range(1, min(common, most) + 1) if common % parts == 0), default=1)

    @property
    def _place_in_step(self) -> int:
        """Which of the `batches_per_step` this rank trains on."""
        return self._rank // self._parts

    @cached_property
    def _control_maps(self) -> Cohort:
        return control_maps(self._cohorts[TRAINING])

    @cached_property
    def _augmentation(self) -> Augmentation:
        return Augmentation(self.transforms)

    def _share(self, batches: int) -> int:
        return math.ceil(batches / self.batches_per_step)

    def _load_through(self, cache: Path) -> None:
        grid = self.grid  # This settles the reader too.
        read = partial(cached_cohort, reader=self.reader, grid=grid, folder=cache)
        if channels := self.levelled_channels(list(self.records[0].channels), grid):
            self.leveller = Leveller.fit(channels, read(controls_in(self.records, "train")))
        read = partial(read, leveller=self.leveller)
        training = read(self.learns_from(self.records, "train"))
        self.use(training, self.validation_cohort(self.records, read) or training, self.seed)

    def _check_model(self, model: Model) -> None:
        name = type(model).__name__
        if tuple(model.input_shape) != self.sample_shape:
            raise UserError(
                f"{name} was built for samples of the shape {model.input_shape}, but those of {self.subjects} have "
                f"the shape {self.sample_shape}. Build it with input_shape=data.sample_shape."
            )
        if model.supervised != self.supervised:
            raise UserError(
                f"Only one of {name} and {type(self).__name__} works with patients. A supervised model needs a "
                "LabelledDataModule, and no other model can use one."
            )
        model.check_group_size(self.samples_per_group(len(self.learns_from(self.records, "train"))))

    def _served(self, stream: int, number: int) -> Tensor:
        def own(maps: Cohort | None = None) -> Tensor:
            return self.batch(stream, number, maps).chunk(self._parts)[self._rank % self._parts]

        if stream != TRAINING or not self.transforms:
            return own()
        batch, rng = own().clone(), np.random.default_rng([self.seed, AUGMENTATION, self._rank, number])
        maps = own(self._control_maps).flatten(0, 1) if self._augmentation.needs_maps else None
        images, grid = batch[:, :, : batch.shape[2] - self.place_channels], self._cohorts[stream].grid
        changed = self._augmentation(images.flatten(0, 1), grid, rng, self.training_cohort.channels, maps)
        images[:] = changed.reshape_as(images)
        return batch

    def _rng(self, stream: int, number: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, self._place_in_step, number])

    def _loader(self, stream: int) -> DataLoader:
        from monai import data  # Scoring needs no loader, and should not wait for MONAI.

        batches = data.Dataset(range(2**62), partial(self._served, stream))
        numbers = _BatchNumbers(self, self.steps(stream), advance=stream == TRAINING)
        # With no generator of its own, MONAI's loader would rewind torch's global one.
        return data.DataLoader(batches, batch_size=None, sampler=numbers, collate_fn=None, generator=Generator())


def default_intensity(records: Sequence[ScanRecord]) -> Intensities | None:
    """The scaling of PET, which depends on the units of the training controls. It is `None` for other scans."""
    controls = controls_in(records, "train")
    return intensity_for(controls, lambda: Recipe.of(controls).suvr_region is not None)


class _BatchNumbers(DistributedSampler[int]):
    """Numbers an epoch's batches from the trainer's count of batches done, which a checkpoint restores.

    Each rank draws its own batch for a number. The parent class tells Lightning not to share them out again.
    """

    def __init__(self, module: LightningDataModule, steps: int, advance: bool) -> None:
        self._module, self._steps, self._advance = module, steps, advance
        self.shuffle = advance

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[int]:
        trainer = self._module.trainer
        start = trainer.fit_loop.epoch_loop.batch_progress.total.completed if trainer and self._advance else 0
        yield from range(start, start + self._steps)
