"""The run folder: how one is opened, and what it holds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from uad_lightning.cohort.intensity import per_channel
from uad_lightning.cohort.leaks import reuse_faults
from uad_lightning.cohort.levelling import Leveller
from uad_lightning.cohort.reference import Reference
from uad_lightning.cohort.scans import ScanReader
from uad_lightning.cohort.table import read_table
from uad_lightning.config.identity import LOCAL_DEFAULTS, differences, flatten
from uad_lightning.config.migrations import upgrade_detector
from uad_lightning.config.run import Config, Overrides, resolve_config
from uad_lightning.config.schema import dump
from uad_lightning.core.errors import UserError, raise_faults
from uad_lightning.core.geometry import Grid
from uad_lightning.core.levels import MEDIAN
from uad_lightning.core.records import Cohort, Scan, ScanRecord, controls_in
from uad_lightning.io.checksums import verify_files
from uad_lightning.io.locks import lock
from uad_lightning.io.pretrained import locate_run, pretrained_name
from uad_lightning.io.stored import (
    CONFIG,
    DETECTOR_FOLDER,
    DETECTOR_MANIFEST,
    MANIFEST,
    REFERENCE,
    SUBJECTS,
    TRIVIAL_BASELINES,
)
from uad_lightning.registration import Recipe
from uad_lightning.registration.sampling import Image
from uad_lightning.registration.template import with_suvr
from uad_lightning.runs.manifests import (
    USED,
    read_detector_manifest,
    read_run_manifest,
    read_stored_config,
    subjects_digest,
)

LEVELS = f"{REFERENCE}/levels.npz"
ADJUSTABLE = (
    *LOCAL_DEFAULTS,
    "tracker.project",
    "tracker.entity",
    "tracker.name",
    "tracker.group",
    "tracker.method",
    "data.lesion_labels",
    "data.ignore_labels",
    "evaluation.false_alarm_rate",
)
"""What a command may override when it opens a run."""


@dataclass(frozen=True)
class Run:
    """An open run folder. `manifest` is its `run.json`."""

    path: Path
    config: Config
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path, overrides: Overrides | None = None, trust: bool = False) -> Self:
        """The run at `path`, or around it if that is a checkpoint. Nothing in it is executed."""
        path = locate_run(path)
        if not path.exists():
            raise UserError(
                f"{path} does not exist. Give the folder that `uad train --out` made, or a checkpoint in it."
            )
        candidates = path.absolute().parents if path.is_file() else [path]
        folder = next((folder for folder in candidates if (folder / MANIFEST).is_file()), None)
        if folder is None:
            raise UserError(
                f"{path} is not {'inside ' if path.is_file() else ''}a run folder: there is no {MANIFEST}. "
                "Give the folder that `uad train --out` made, or a checkpoint in it."
            )
        for name in overrides or {}:
            if name not in ADJUSTABLE:
                raise UserError(f"{name} cannot be set on a trained run. These can: {', '.join(ADJUSTABLE)}.")
        if not (folder / CONFIG).is_file():
            raise UserError(f"{folder / CONFIG} is missing. Restore it from a copy, or repeat the train command.")
        manifest = read_run_manifest(folder)
        stored = read_stored_config(folder, manifest)
        local = dict(LOCAL_DEFAULTS)
        if stored.get("tracker", {}).get("mode") == "disabled":
            del local["tracker.mode"]
        run = cls(folder, resolve_config(stored, {**local, **(overrides or {})}, trust), manifest)
        raise_faults(folder / CONFIG, run._edits())
        return run

    @classmethod
    def open_finished(cls, path: Path, overrides: Overrides | None, trust: bool) -> Self:
        """For commands that use the run's own detectors, which belong to its best weights."""
        run = cls.open(path, overrides, trust)
        if path.is_file():
            raise UserError(f"{path} is a file, and this command uses a run's best weights. Give {run.path} instead.")
        if not run.finished:
            raise UserError(
                f"{path} has not finished training. Repeat its train command, or evaluate one of its checkpoints."
            )
        return run

    @property
    def name(self) -> str:
        """The run's name on the command line."""
        return pretrained_name(self.path) or str(self.path)

    @property
    def exported(self) -> bool:
        """Whether it is a copy for sharing, which knows nothing of its subjects."""
        return bool(self.manifest.get("exported"))

    @property
    def derived(self) -> bool:
        """Whether it was exported or calibrated from another run, and so has no training scans."""
        return self.exported or self.manifest.get("recalibrated", False)

    @property
    def pretrained(self) -> str | None:
        """The name of the pretrained model that it is, or that it was calibrated or exported from."""
        return pretrained_name(self.path) or self.manifest.get("pretrained")

    @property
    def always_registers(self) -> bool:
        """Whether it comes from a pretrained model, whose space no user's scan is in, even on the same grid."""
        return self.pretrained is not None

    @property
    def claims_rate(self) -> bool:
        """Whether its controls can vouch for a false-alarm rate."""
        return self.manifest.get("claims_rate", True)

    @property
    def grid(self) -> Grid:
        return Grid.from_json(self.manifest["grid"])

    @cached_property
    def reader(self) -> ScanReader:
        return self.config.data.build().reader.on(self.grid)

    @cached_property
    def recipe(self) -> Recipe:
        """What makes a raw scan like the training controls."""
        reference, methods = self.reference, per_channel(self.reader.intensity, self.grid, len(self.channels))
        in_suvr = [name for name, method in zip(self.channels, methods, strict=True) if method == "suvr"]
        means = {name: Image(reference.mean(name).data / MEDIAN, self.grid) for name in in_suvr}
        return with_suvr(Recipe.from_json(self.manifest["recipe"]), means, Image(reference.mask, self.grid))

    @cached_property
    def reference(self) -> Reference:
        """What the training controls look like. It is stored the first time that it is needed."""
        if made := self.store_reference():
            return made
        verify_files(self.path, self.manifest.get("checksums", {}))
        return Reference.load(self.path / REFERENCE)

    def store_reference(self, scans: Iterable[Scan] | None = None) -> Reference | None:
        """Make the reference, unless it is there. `scans` are the training controls', read whole."""
        folder = self.path / REFERENCE
        if not folder.exists() and "checksums" not in self.manifest:
            with lock(self.path, REFERENCE):
                if not folder.exists():
                    return Reference.build(self.controls("train"), self.reader, folder, scans)
        return None

    @cached_property
    def leveller(self) -> Leveller:
        """What makes a scan as the model and the detectors see it."""
        if not self._levelled_channels:
            return Leveller()
        _ = self.reference  # This verifies its files.
        return Leveller.load(self._levelled_channels, self.path / LEVELS)

    def store_leveller(self, load: Callable[[Sequence[ScanRecord]], Cohort]) -> None:
        """Fit it on the training controls as `load` gives them, unless it is there or the run levels nothing."""
        path = self.path / LEVELS
        if self._levelled_channels and not path.exists() and "checksums" not in self.manifest:
            controls = load(self.controls("train"))
            self.store_reference()
            with lock(self.path, REFERENCE):
                if not path.exists():
                    Leveller.fit(self._levelled_channels, controls).save(path)

    @cached_property
    def _levelled_channels(self) -> list[int]:
        return self.config.data.build().levelled_channels(self.channels, self.grid)

    @property
    def channels(self) -> list[str]:
        return self.manifest["channels"]

    @property
    def finished(self) -> bool:
        return self.manifest["finished"]

    @property
    def holds_out(self) -> bool:
        """Whether it has any control in `val` or `calibration`."""
        if self.exported:
            return self.manifest["holds_out"]
        return any(self.manifest["controls"][split] != subjects_digest([]) for split in ("val", "calibration"))

    @property
    def training_controls(self) -> int:
        """The number of training controls. If the run's table is lost, it is that of all the people whom it used."""
        if "training_controls" in self.manifest:
            return self.manifest["training_controls"]
        if not (self.path / SUBJECTS).exists():
            return len(self.manifest["used_participants"])
        return len({record.participant_id for record in controls_in(self.records(), "train")})

    @property
    def best_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "best.ckpt"

    @property
    def last_checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def detectors(self) -> Path:
        return self.path / DETECTOR_FOLDER

    def records(self) -> list[ScanRecord]:
        """The rows of its table, of which an exported run has none."""
        return [] if self.exported else read_table(self.path / SUBJECTS, self.channels)

    def reuse_faults(self, records: Sequence[ScanRecord], purpose: str = "evaluation") -> list[str]:
        """A message for each of `records` whose person or scan went into this run."""
        if self.exported:
            return []
        ids, files, voxels = (self.manifest.get(name, ()) for name in USED)
        return reuse_faults(records, ids, files, voxels, purpose)

    def controls(self, split: str) -> list[ScanRecord]:
        """The controls of a split other than `test`, once their files are known to be those that the run began with."""
        if self.exported:
            raise UserError(
                f"This needs the {split} controls of {self.name}, but an exported run has none. Use a run that you "
                "trained, or one that `uad calibrate` made from this one and your own controls."
            )
        if self.manifest.get("raw_controls"):
            raise UserError(
                f"This needs the {split} controls of {self.name} on its grid, but it was calibrated on raw scans. "
                f"Prepare them with `uad preprocess TABLE --like {self.name}`, and calibrate on those."
            )
        records = controls_in(self.records(), split)
        remedy = f"Fitting a detector needs them: restore them, or correct their paths in {self.path / SUBJECTS}."
        try:
            same = subjects_digest(records) == self.manifest["controls"][split]
        except (OSError, UserError) as error:
            raise UserError(f"The run's {split} scans cannot be read ({error}). {remedy}") from error
        if not same:
            raise UserError(f"The run's {split} scans have changed since it was trained. {remedy}")
        return records

    def _edits(self) -> Iterator[str]:
        """How `config.yaml` differs from what was trained and fitted. Such a change would be ignored, or half made."""
        now, fitted = dump(self.config.on(self.grid)), self.manifest.get("settings", {})
        settings = flatten(now)
        for name in differences(fitted, settings):
            yield (
                f"{name} is {settings[name]}, but the run was trained with {fitted[name]}. "
                "Undo the edit. For the new value, train into another folder."
            )
        for name, detector in now["detectors"].items():
            if not (self.detectors / name / DETECTOR_MANIFEST).exists():
                continue
            fitted = flatten(upgrade_detector(read_detector_manifest(self.detectors / name))["method"])
            settings = flatten(
                {"detector": detector} | ({} if name in TRIVIAL_BASELINES else {"postprocess": now["postprocess"]})
            )
            for setting in differences(fitted, settings):
                yield (
                    f"{setting} is {settings[setting]}, but the detector {name} was fitted with {fitted[setting]}. "
                    f"Undo the edit. For the new value, add a detector: `uad fit {self.name} --detector {name} "
                    f"--name NEW_NAME --{setting} VALUE`."
                )
