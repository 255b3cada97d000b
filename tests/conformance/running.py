"""Cohorts and runs that are made once, whichever of pytest's processes first asks for them."""

import shutil
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from math import ceil
from unittest.mock import patch

from conformance.cases import config_of, settings_for
from conformance.cohorts import SHAPE, write_cohort
from filelock import FileLock
from phantoms import read_rows, write_rows
from photos import write_set

from uad_lightning import index, train
from uad_lightning.runs.weights import Weights


def once(folder, make):
    """`folder`, after `make(folder)` has filled it. After a failure the next caller tries again, and fails itself."""
    done = folder.with_name(f"{folder.name}.done")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            done.touch()
    return folder


def scan_scores(folder):
    """An evaluation's scores of whole scans, by (detector, participant)."""
    rows = read_rows(folder / "metrics.tsv")
    return {(row["detector"], row["participant_id"]): float(row["scan_score"]) for row in rows}


@contextmanager
def built_models(prepare=lambda model: None):
    """The models that `train` builds meanwhile, each given to `prepare`. The last is the one that it trains."""
    workflow, models = import_module("uad_lightning.workflows.train"), []

    def build(*arguments, original=workflow.build_model):
        models.append(original(*arguments))
        prepare(models[-1])
        return models[-1]

    with patch.object(workflow, "build_model", build):
        yield models


class Shared:
    """What is in `folder`. Tests must leave it as it is."""

    def __init__(self, folder):
        self.folder = folder

    def table(self, preset, channels=("T1w",)):
        """The scans that the preset learns from and is tested on, in slices fine enough to hold its patches."""
        config = config_of(preset)
        zoom = ceil(config.data.settings.get("patch_size", 1) / min(SHAPE[:2]))
        if "window" in config.model.settings:  # SSIM's spans 20 pixels, which would be twice the lesion's width.
            zoom = 2
        folder = once(self.folder / f"cohort-{zoom}-{len(channels)}", lambda into: write_cohort(into, zoom, channels))
        return folder / ("labelled.tsv" if config_of(preset).model.kind.supervised else "subjects.tsv")

    def pictures(self):
        """The photographs' table, with one test picture, which has a stain."""

        def make(folder):
            rows = read_rows(index(write_set(folder), folder / "all.tsv"))
            kept = [row for row in rows if row["split"] != "test" or row["participant_id"] == "test_stain_0"]
            write_rows(folder / "subjects.tsv", kept)

        return once(self.folder / "pictures", make) / "subjects.tsv"

    def run(self, preset, changes=None):
        """A finished run. Its detectors and its `evaluation` come from the trained model itself, never reloaded."""
        settings = settings_for(preset, changes) | {"evaluation.after_training": "test"}

        def make(folder):
            def live(*arguments, load=Weights.load):
                return replace(load(*arguments), model=models[-1].eval().requires_grad_(False))

            with built_models() as models, patch.object(Weights, "load", live):
                train(preset, folder, self.table(preset), settings)

        return once(self.folder / "runs" / "-".join([preset, *(changes or {}).values()]), make)
