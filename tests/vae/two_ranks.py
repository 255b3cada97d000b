"""Run by torchrun: trains every preset on this rank, and saves what the ranks are compared on."""

import gc
import sys
from pathlib import Path

import torch
from vae.tiny import NAMES, build, trainer


def train(name):
    (model, data), draws = build(name, scans=9), []
    model.posterior.register_forward_pre_hook(lambda *_: draws.append(float(torch.rand(()))))
    fitted = trainer(devices=2, strategy="ddp")
    fitted.fit(model, data)
    # Batch norm's statistics are each rank's own until DDP sends out the first rank's.
    state = {key: value for key, value in model.state_dict().items() if "running_" not in key}
    loss = fitted.callback_metrics["val/loss"]
    return fitted.global_rank, {"state": state, "draws": draws, "steps": fitted.global_step, "loss": loss}


if __name__ == "__main__":
    for preset in NAMES:
        rank, result = train(preset)
        torch.save(result, Path(sys.argv[1]) / f"{Path(preset).name}-{rank}.pt")
    # If gloo's threads still hold tensors when the interpreter exits, they abort the process.
    gc.collect()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
