"""Fitted detectors on disk: numbered shards of `.npy` arrays, and a manifest that is written last."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from uad_lightning.core.errors import UserError
from uad_lightning.core.files import atomic, digest, read_json, write_json
from uad_lightning.detectors import Arrays, Detector
from uad_lightning.runs.folder import FORMAT, Run, check_format
from uad_lightning.runs.schema import Part, dump, resolve
from uad_lightning.runs.sharing import Job, Worker, lock, share
from uad_lightning.runs.weights import Weights

MANIFEST, PLAN = "manifest.json", "plan.json"


def fingerprints(run: Run, weights: Weights) -> dict[str, str]:
    """What a fitted detector is only valid for."""
    return {
        "weights": weights.digest,
        "preprocessing": digest([run.channels, run.config.data.settings["intensity"]]),
        "grid": digest(run.manifest["grid"]),
    }


@dataclass(frozen=True)
class DetectorStore:
    """The folder of one detector."""

    folder: Path
    fingerprints: dict[str, str]

    @property
    def complete(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def manifest(self) -> dict[str, Any]:
        """Refuses a detector that was fitted for something else."""
        manifest = read_json(self.folder / MANIFEST)
        check_format(manifest, self.folder)
        for name, expected in self.fingerprints.items():
            if manifest[name] != expected:
                raise UserError(
                    f"The detector in {self.folder} was fitted on other {name} than the run has now. Restore the "
                    "run's files, or delete that folder and fit it again with `uad fit`."
                )
        return manifest

    def part(self, trust: bool) -> Part[Detector]:
        return resolve(Part[Detector], self.manifest()["detector"], f"detectors.{self.folder.name}", trust)

    def write(self, part: Part[Detector], fits: Sequence[Callable[[], Arrays]], worker: Worker) -> None:
        """Do this worker's share of the `fits` that are not yet stored. Returns when the detector is complete."""
        plan = {"format": FORMAT, **self.fingerprints, "detector": dump(part), "shards": len(fits)}
        with lock(self.folder, "manifest"):
            if self.complete:
                return
            if not (self.folder / PLAN).exists() or read_json(self.folder / PLAN) != plan:
                for leftover in self.folder.glob("shard-*"):
                    shutil.rmtree(leftover)
                write_json(self.folder / PLAN, plan)
        jobs = [Job(self._shard(i).exists, partial(self._write_shard, i, fit)) for i, fit in enumerate(fits)]
        if jobs:
            share(jobs, self.folder, worker, f"Fitting detector {self.folder.name}")
        with lock(self.folder, "manifest"):
            if not self.complete:
                sizes = [{p.stem: p.stat().st_size for p in sorted(self._shard(i).iterdir())} for i in range(len(fits))]
                write_json(self.folder / MANIFEST, plan | {"shards": sizes})
            (self.folder / PLAN).unlink(missing_ok=True)

    def verify(self) -> list[list[str]]:
        """The names of each shard's arrays, once every file is known to have the size that was written."""
        shards = self.manifest()["shards"]
        for index, sizes in enumerate(shards):
            for name, size in sizes.items():
                path = self._shard(index) / f"{name}.npy"
                if not path.is_file() or path.stat().st_size != size:
                    raise UserError(
                        f"{path} is missing or cut short. Copy the run again, or delete {self.folder} and fit it again "
                        "with `uad fit`."
                    )
        return [list(sizes) for sizes in shards]

    def shards(self, names: Sequence[Sequence[str]]) -> Iterator[Arrays]:
        """Map one shard at a time, which bounds both memory and open files."""
        for index, arrays in enumerate(names):
            yield {name: np.asarray(np.load(self._shard(index) / f"{name}.npy", mmap_mode="r")) for name in arrays}

    def _shard(self, index: int) -> Path:
        return self.folder / f"shard-{index:04d}"

    def _write_shard(self, index: int, fit: Callable[[], Arrays]) -> None:
        arrays = fit()
        with atomic(self._shard(index)) as draft:
            draft.mkdir()
            for name, array in arrays.items():
                np.save(draft / f"{name}.npy", array, allow_pickle=False)


def stored_names(folder: Path) -> list[str]:
    """The complete detectors in `folder`."""
    return sorted(path.parent.name for path in folder.glob(f"*/{MANIFEST}"))
