"""Run by torchrun: trains the given presets, and saves what the ranks are compared on, or why that failed."""

import gc
import os
import sys
import traceback
from pathlib import Path

import torch
from conformance.cases import settings_for
from conformance.running import Shared, built_models

from uad_lightning import train

STEPS = 4
"""Ranks that split each batch take them all, and others take half."""
TWO = {"trainer.accelerator": "cpu", "trainer.devices": 2, "trainer.log_every_n_steps": 2}
RANK = int(os.environ.get("RANK", 0))


def result_file(folder, preset, rank):
    return folder / f"{preset.replace('/', '-')}-{rank}.pt"


def trained(preset, shared, folder):
    batches, noise = [], []

    def watch(model):
        def losses(batch, original=model.losses):
            if model.training:
                batches.append(float(batch.double().square().sum()))
                noise.append(float(torch.rand((), dtype=torch.float64)))
            return original(batch)

        model.losses = losses

    settings = settings_for(preset, steps=STEPS) | TWO | {"data.batch_size": 4, "evaluation.after_training": "test"}
    with built_models(watch) as models:
        train(preset, folder / preset, shared.table(preset, ("T1w", "FLAIR")), settings)
    # Batch norm's statistics are each rank's own until DDP sends out the first rank's.
    state = {key: value for key, value in models[-1].state_dict().items() if "running_" not in key}
    return {"state": state, "batches": batches, "noise": noise}


def main(shared, folder, presets):
    for preset in presets:
        print(f"Rank {RANK} starts {preset}.", file=sys.stderr, flush=True)
        try:
            result = trained(preset, shared, folder)
        except Exception:
            result = {"error": traceback.format_exc()}
        torch.save(result, result_file(folder, preset, RANK))
    # If gloo's threads still hold tensors when the interpreter exits, they abort the process.
    gc.collect()
    torch.distributed.barrier()


if __name__ == "__main__":
    main(Shared(Path(sys.argv[1])), Path(sys.argv[2]), sys.argv[3:])
