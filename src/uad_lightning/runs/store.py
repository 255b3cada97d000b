"""Fitted detectors on disk: numbered shards of `.npy` arrays, and a manifest that is written last."""

import tokenize
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from uad_lightning.config.migrations import upgrade_detector
from uad_lightning.config.run import Config
from uad_lightning.config.schema import Part, dump, resolve
from uad_lightning.core.errors import UserError
from uad_lightning.detectors import Arrays, Detector
from uad_lightning.io.checksums import RESTORE, checksums, verify_files, with_checksum
from uad_lightning.io.disk import require_room, write_array
from uad_lightning.io.files import atomic, digest, discard, read_json, write_json
from uad_lightning.io.locks import lock
from uad_lightning.io.stored import CONFIG, DETECTOR_MANIFEST, FORMAT, MANIFEST, TRIVIAL_BASELINES
from uad_lightning.postprocess import Calibration, Postprocess
from uad_lightning.runs.folder import Run
from uad_lightning.runs.manifests import read_detector_manifest
from uad_lightning.runs.sharing import Job, Worker, share
from uad_lightning.runs.weights import Weights

PLAN, MEASURES = "plan.json", "measures"
SOURCES = {"weights": "checkpoints/best.ckpt", "preprocessing": CONFIG, "grid": MANIFEST}
"""The file of a run that each fingerprint comes from."""
ARRAYS = "[!.]*.np[yz]"
"""A shard's arrays. Those of an exported run may be compressed."""


@dataclass(frozen=True)
class Method:
    """A detector and the post-processing of its maps. A threshold holds only for the two together."""

    detector: Part[Detector]
    postprocess: Postprocess

    @classmethod
    def all_in(cls, config: Config) -> dict[str, Self]:
        """A trivial baseline is not post-processed, since excluding CSF would let it look at the scan."""
        return {
            name: cls(part, Postprocess() if name in TRIVIAL_BASELINES else config.postprocess)
            for name, part in config.detectors.items()
        }


def fingerprints(run: Run, weights: Weights) -> dict[str, str]:
    """Digests of the inputs of a fitted detector. It is valid only while they are unchanged."""
    return {
        "weights": weights.digest,
        "preprocessing": digest([run.channels, run.config.data.settings["intensity"]]),
        "grid": digest(run.manifest["grid"]),
    }


def stored_names(folder: Path) -> list[str]:
    """The complete detectors in `folder`."""
    return sorted(path.parent.name for path in folder.glob(f"*/{DETECTOR_MANIFEST}"))


@dataclass(frozen=True)
class DetectorStore:
    """The folder of one detector. To fill it, every worker calls `fit`, then `calibrate`."""

    folder: Path
    fingerprints: dict[str, str]

    @property
    def complete(self) -> bool:
        return (self.folder / DETECTOR_MANIFEST).exists()

    def manifest(self) -> dict[str, Any]:
        """Refuses a detector that was fitted for something else, or whose files are not as they were written."""
        manifest = self.check_fingerprints()
        remedy = f"Restore it from a copy, or delete {self.folder} and fit it again with `uad fit`."
        if manifest["shards"] != self._sizes(len(manifest["shards"])):
            raise UserError(f"A file of the detector {self.folder.name} is missing or cut short. {remedy}")
        verify_files(self.folder, manifest.get("checksums", {}), remedy)
        if "checksums" not in manifest:
            for _ in self.shards(len(manifest["shards"])):  # Format 1 has none, but each header must be readable.
                pass
        return manifest

    def method(self, trust: bool) -> Method:
        return resolve(Method, self.check_fingerprints()["method"], f"detectors.{self.folder.name}", trust)

    def shards(self, count: int) -> Iterator[Arrays]:
        """Map one shard at a time, which bounds both memory and open files."""
        for index in range(count):
            yield {path.stem: _read_array(path) for path in self._arrays(index)}

    def check_fingerprints(self) -> dict[str, Any]:
        """The manifest, unless the detector was fitted for something else. Its arrays are not read."""
        manifest = upgrade_detector(read_detector_manifest(self.folder))
        for name, expected in self.fingerprints.items():
            if manifest[name] != expected:
                raise UserError(
                    f"The detector {self.folder.name} was fitted on other {name} than the run has, so its "
                    f"{SOURCES[name]} has changed. Restore that from a copy, or train again into a new folder."
                )
        return manifest

    def fit(self, method: Method, fits: Sequence[Callable[[], Arrays]], worker: Worker) -> None:
        """Store the result of each of `fits`. What an interrupted fit of the same method left is kept."""
        plan = self.plan(method, len(fits))
        with lock(self.folder, "manifest"):
            if self.complete:
                return
            if not (self.folder / PLAN).exists() or read_json(self.folder / PLAN) != plan:
                for leftover in [*self.folder.glob("shard-*"), self.folder / MEASURES]:
                    discard(leftover)
                write_json(self.folder / PLAN, plan)
        sizes: list[int] = []

        def checked(fit: Callable[[], Arrays]) -> Arrays:
            """The shards that are still to come are taken to be like those that this process has made."""
            arrays, left = fit(), len(fits) - len(list(self.folder.glob("shard-*")))
            sizes.append(sum(array.nbytes for array in arrays.values()))
            require_room(self.folder, left * sum(sizes) / len(sizes), f"The rest of the detector {self.folder.name}")
            return arrays

        jobs = [
            Job(self._shard(index).exists, partial(self.write_shard, index, partial(checked, fit)))
            for index, fit in enumerate(fits)
        ]
        share(jobs, self.folder, worker, f"Fitting detector {self.folder.name}")

    def calibrate(
        self,
        measures: Sequence[Callable[[], Any]],
        combine: Callable[[list[Any]], Calibration],
        rate: float,
        worker: Worker,
    ) -> None:
        """Take each control's measure, which JSON can hold, and complete the detector with their combination."""

        def job(path: Path, measure: Callable[[], Any]) -> Job:
            return Job(lambda: path.exists() or self.complete, lambda: write_json(path, measure()))

        paths = [self.folder / MEASURES / f"{index}.json" for index in range(len(measures))]
        share(
            list(map(job, paths, measures)), self.folder, worker, f"Calibrating detector {self.folder.name}", MEASURES
        )
        with lock(self.folder, "manifest"):
            if self.complete:
                return
            self.finish(read_json(self.folder / PLAN), combine(list(map(read_json, paths))), rate)
            self.tidy()

    def plan(self, method: Method, shards: int) -> dict[str, Any]:
        return {"format": FORMAT, **self.fingerprints, "method": dump(method), "shards": shards}

    def finish(self, plan: dict[str, Any], calibration: Calibration, rate: float) -> None:
        threshold = {"false_alarm_rate": rate, "threshold": calibration.threshold(rate)}
        self.write_manifest(plan | threshold | {"calibration": calibration.to_json()}, plan["shards"])

    def write_shard(self, index: int, fit: Callable[[], Arrays], compressed: bool = False) -> None:
        arrays, shard = fit(), self._shard(index)
        try:
            with atomic(shard) as draft:
                draft.mkdir()
                for name, array in arrays.items():
                    if compressed:
                        np.savez_compressed(draft / f"{name}.npz", array=array)
                    else:
                        write_array(draft / f"{name}.npy", array)
        except OSError:
            if not shard.exists():  # Where locks do not reach across nodes, another rank may have made it too.
                raise

    def write_manifest(self, manifest: dict[str, Any], shards: int) -> None:
        """Complete the detector, with the sizes and checksums that its files have now."""
        files = {"shards": self._sizes(shards), "checksums": checksums(self.folder, f"shard-*/{ARRAYS}")}
        write_json(self.folder / DETECTOR_MANIFEST, with_checksum(manifest | files))

    def tidy(self) -> None:
        """Delete what only an unfinished fit needs, if this one is complete."""
        if self.complete and (self.folder / PLAN).exists():
            discard(self.folder / MEASURES)
            (self.folder / PLAN).unlink(missing_ok=True)

    def _shard(self, index: int) -> Path:
        return self.folder / f"shard-{index:04d}"

    def _arrays(self, index: int) -> list[Path]:
        return sorted(self._shard(index).glob(ARRAYS))

    def _sizes(self, count: int) -> list[dict[str, int]]:
        return [{path.stem: path.stat().st_size for path in self._arrays(index)} for index in range(count)]


def detector_stores(run: Run, weights: Weights) -> dict[str, DetectorStore]:
    """The stores of the run's fitted detectors, and of those that its config says it must have."""
    names = sorted({*stored_names(run.detectors), *run.config.detectors})
    return {name: DetectorStore(run.detectors / name, fingerprints(run, weights)) for name in names}


def _read_array(path: Path) -> np.ndarray:
    try:
        if path.suffix == ".npy":
            return np.asarray(np.load(path, mmap_mode="r"))
        with np.load(path) as archive:
            return archive["array"]
    except (ValueError, TypeError, EOFError, SyntaxError, tokenize.TokenError) as error:
        raise UserError(f"{path} is damaged. {RESTORE}") from error
