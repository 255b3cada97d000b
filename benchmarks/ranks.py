"""One budget of samples on one process and on two, each with one core."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.processes import measure
from benchmarks.timing import Row
from uad_lightning import evaluate

UAD = Path(sys.executable).with_name("uad")
EPOCHS = {"sae": 8, "recommended": 1}


def trained(preset: str, ranks: int, table: Path, out: Path) -> tuple[float, float]:
    """The seconds of the training loop, and the AU PR on the test patients."""
    # The limit is never reached. It makes the checkpoint hold the loop's time.
    trainer = {"accelerator": "cpu", "devices": ranks, "max_epochs": EPOCHS[preset], "max_time": "01:00:00:00"}
    flags = [f"--trainer.{name}={value}" for name, value in trainer.items()]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    pinned = ("taskset", "--cpu-list", cores, "env", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1", UAD)
    measure(*pinned, "train", "--config", preset, "--data.subjects", table, "--out", out, *flags)
    last = torch.load(out / "checkpoints/last.ckpt", weights_only=True)
    (overall,) = (row for row in evaluate(out).summary if (row["detector"], row["scope"]) == ("default", "overall"))
    return last["callbacks"]["Timer"]["time_elapsed"]["train"], overall["aupr_mean"]


def rows(subjects: Path, scratch: Path) -> Iterator[Row]:
    for preset in EPOCHS:
        (alone, their_aupr), (shared, aupr) = (trained(preset, n, subjects, scratch / f"{preset}-{n}") for n in (1, 2))
        work = f"a short training of `{preset}` on two processes of one core, to an AU PR of {aupr:.3f}"
        yield Row(work, f"one process of one core, to {their_aupr:.3f}", alone, shared)
