"""Absolute times on a GPU: training steps with their loading, the per-voxel bank, and one scan's map."""

import logging
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from torch.profiler import ProfilerActivity, profile

from benchmarks.cohorts import controls_and_scan
from benchmarks.timing import median_seconds
from uad_lightning.config.run import load_config
from uad_lightning.core.geometry import Grid
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.detectors import ScanView
from uad_lightning.runs.weights import build_model

WARM_UP, TIMED, PROFILED = 20, 100, 4
VAE_SHAPE, VAE_BATCH = (80, 96, 80), 24
PRESETS = ("sae", "jeanzad-15", "skip-ae", "recommended")


class Stopwatch(Callback):
    """Times some steps, then adds up the kernels of a few more, since the profiler slows the host."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: torch.Tensor, index: int) -> None:
        step, self.samples = trainer.global_step, batch.shape[0] * batch.shape[1]
        if step in (WARM_UP, WARM_UP + TIMED, WARM_UP + TIMED + PROFILED):
            torch.cuda.synchronize()
        if step == WARM_UP:
            self.start = time.perf_counter()
        elif step == WARM_UP + TIMED:
            self.seconds = (time.perf_counter() - self.start) / TIMED
            self.profiler = profile(activities=[ProfilerActivity.CUDA])
            self.profiler.start()
        elif step == WARM_UP + TIMED + PROFILED:
            self.profiler.stop()
            kernels = sum(event.self_device_time_total for event in self.profiler.key_averages())
            self.busy = kernels / 1e6 / PROFILED / self.seconds


def line(preset: str, controls: Cohort, scan: Scan, settings: dict[str, Any]) -> str:
    steps = WARM_UP + TIMED + PROFILED
    config = load_config(preset, {"data.subjects": "unused", "data.steps_per_epoch": steps, **settings})
    model, data, watch = build_model(config, 1, controls.grid), config.data.build(), Stopwatch()
    data.use(controls, controls, seed=0)
    arguments = config.trainer.arguments() | {"max_steps": steps, "limit_val_batches": 0, "max_time": None}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    Trainer(**arguments | quiet | {"callbacks": [watch]}).fit(model, data)

    model, detector = model.eval().requires_grad_(False).cuda(), config.detectors["default"].build()
    start = time.perf_counter()
    shards = [job() for job in detector.shards(model, controls, seed=0)]
    fit = time.perf_counter() - start
    (score,) = median_seconds(lambda: detector.score(ScanView(scan, model, seed=0), shards))
    sample = f"{watch.samples:,} of {'×'.join(map(str, model.input_shape[1:]))}"
    cells = (f"`{preset}`", sample, f"{1e3 * watch.seconds:.3g}", f"{watch.samples / watch.seconds:,.0f}")
    return "| " + " | ".join((*cells, f"{watch.busy:.0%}", f"{fit:.2g}", f"{1e3 * score:.3g}")) + " |"


def table(subjects: Path | None) -> Iterator[str]:
    """The lines of the table in docs/reference/performance.md."""
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    yield f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n"
    yield "| preset | batch | step (ms) | samples a second | GPU busy | detector fit (s) | one scan's map (ms) |"
    yield "| --- " * 7 + "|"
    with tempfile.TemporaryDirectory() as scratch:
        controls, scan = controls_and_scan(subjects, Path(scratch))
        for preset in PRESETS:
            yield line(preset, controls, scan, {})
    grid, brain = Grid(VAE_SHAPE, np.diag([2.0, 2, 2, 1])), np.ones(VAE_SHAPE, bool)
    volumes = np.random.default_rng(0).random((4 * VAE_BATCH, 1, *VAE_SHAPE), np.float32)
    scan = replace(scan, image=volumes[0], mask=brain, grid=grid)
    yield line("vae3d/vae", Cohort(volumes, brain * len(volumes), grid), scan, {"data.batch_size": VAE_BATCH})
