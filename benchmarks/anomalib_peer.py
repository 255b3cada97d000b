"""anomalib's PaDiM, as `padim.py` runs it: in a process of its own, with the packages of peers.txt on its path."""

import importlib.util
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.timing import median_seconds

BATCH_SIZES = (4, 32)
"""anomalib's default is 32, but small batches are quicker on a CPU. The better time counts."""


def import_torchvision() -> None:
    """Beside a CPU build of torch its compiled operators do not load, and it fails on declaring two. None is used."""
    for library in Path(importlib.util.find_spec("torchvision").origin).parent.glob("_C*.so"):
        with suppress(OSError):
            torch.ops.load_library(library)
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
    importlib.import_module("torchvision")


def fit(model: Any, normalize: Any, images: torch.Tensor, batch_size: int) -> None:
    model.train()
    for batch in images.split(batch_size):
        model(normalize(batch))
    model.fit()


def score(model: Any, normalize: Any, images: torch.Tensor, batch_size: int) -> torch.Tensor:
    model.eval()
    return torch.cat([model(normalize(batch)).anomaly_map[:, 0] for batch in images.split(batch_size)])


@torch.no_grad()
def main(folder: Path, backbone: str, weights: str, threads: int, repeats: int) -> None:
    torch.set_num_threads(threads)
    import_torchvision()
    from anomalib.models.image.padim.torch_model import PadimModel
    from safetensors.torch import load_file
    from torchvision.transforms.v2 import Normalize

    given = {name: torch.from_numpy(array) for name, array in np.load(folder / "given.npz").items()}
    model = PadimModel(backbone, pre_trained=False, n_features=len(given["chosen"]))
    network, state = model.feature_extractor.feature_extractor, load_file(weights)
    network.load_state_dict({name: state[name] for name in network.state_dict()})
    model.idx.copy_(given["chosen"])
    normalize = Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    seconds = [
        median_seconds(*(partial(work, model, normalize, images, size) for size in BATCH_SIZES), repeats=repeats)
        for work, images in ((fit, given["train"]), (score, given["test"]))
    ]
    layers = model.feature_extractor(normalize(given["test"][:2]))
    maps = score(model, normalize, given["test"], BATCH_SIZES[0])
    np.savez(folder / "found.npz", seconds=np.min(seconds, axis=1), maps=maps, **layers)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:4], *map(int, sys.argv[4:]))
