"""Trains a small run in several ways on two processes, and saves what each rank saw."""

import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from phantoms import QUICK

from uad_lightning import train
from uad_lightning.models import SiameseAutoEncoder

SETTINGS = QUICK | {
    "data.steps_per_epoch": 20,
    "data.batch_size": 7,  # Two processes cannot split it, and so take whole batches, as GPUs do.
    "detectors.default": "reconstruction",
    "evaluation.after_training": "none",
    "trainer.accelerator": "cpu",
    "trainer.max_time": "01:00:00:00",
}
SPLIT = {"data.batch_size": 8, "data.steps_per_epoch": 3}


class Stopped(Exception):
    pass


def watched(table, out, settings=(), stop_at=None, seconds_per_step=1e-3):
    """The weights, the batch, the progress and the number of broadcasts so far, before each step and at the end."""
    seen, models = {"weights": [], "progress": [], "broadcasts": [], "batches": []}, []

    def note(model, batch=None, *_):
        if model.global_step == stop_at:
            raise Stopped
        models[:] = [model]
        seen["batches"].append(batch)
        seen["weights"].append(torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone())
        with patch.object(type(model), "device", torch.device("cuda")):
            seen["replays_on_a_gpu"] = model._replays
        seen["progress"].append(model.progress)
        seen["broadcasts"].append(tensors.call_count + objects.call_count)

    def now():
        """The second rank's clock runs twice as fast."""
        return models[0].global_step * seconds_per_step * (1 + models[0].global_rank) if models else 0.0

    with (
        patch.multiple(SiameseAutoEncoder, on_train_batch_start=note, on_train_end=note),
        patch("torch.distributed.broadcast", wraps=torch.distributed.broadcast) as tensors,
        patch("torch.distributed.broadcast_object_list", wraps=torch.distributed.broadcast_object_list) as objects,
        patch("pytorch_lightning.callbacks.timer.time", SimpleNamespace(monotonic=now)),
        suppress(Stopped),
    ):
        train("sae", out, table, SETTINGS | dict(settings))
    return seen


if __name__ == "__main__":
    table, folder = map(Path, sys.argv[1:])
    two = {"trainer.devices": 2}
    seen = {
        "whole": watched(table, folder / "whole", two),
        "stopped": watched(table, folder / "resumed", two, stop_at=13),
        "resumed": watched(table, folder / "resumed", two),
        "ddp": watched(table, folder / "ddp", two | {"trainer.strategy": "ddp_find_unused_parameters_true"}),
        "moved": watched(table, folder / "moved", two),
        "timed": watched(table, folder / "timed", two | {"trainer.max_time": "00:00:00:06"}, seconds_per_step=1),
        "max_steps": watched(table, folder / "max_steps", two | {"trainer.max_steps": 12}),
        "split": watched(table, folder / "split", two | SPLIT),
    }
    torch.save(seen, folder / f"{torch.distributed.get_rank()}.pt")
