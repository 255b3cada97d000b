"""anomalib's PaDiM, if it is given `chosen` channels, or else its PatchCore. `features.py` runs this in a process of
its own, with the packages of peers.txt on its path.
"""

import importlib.util
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.timing import median_seconds

CORESET_SHARE = 0.1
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
    if hasattr(model, "fit"):
        model.fit()
    else:
        model.subsample_embedding(CORESET_SHARE)


def score(model: Any, normalize: Any, images: torch.Tensor, batch_size: int) -> torch.Tensor:
    model.eval()
    return torch.cat([model(normalize(batch)).anomaly_map[:, 0] for batch in images.split(batch_size)])


@torch.no_grad()
def main(folder: Path, backbone: str, weights: str, threads: int, repeats: int) -> None:
    torch.set_num_threads(threads)
    import_torchvision()
    from anomalib.models.image.padim.torch_model import PadimModel
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel
    from safetensors.torch import load_file
    from torchvision.transforms.v2 import Normalize

    given = {name: torch.from_numpy(array) for name, array in np.load(folder / "given.npz").items()}
    if "chosen" in given:
        model = PadimModel(backbone, pre_trained=False, n_features=len(given["chosen"]))
        model.idx.copy_(given["chosen"])
    else:
        model = PatchcoreModel(("layer2", "layer3"), backbone, pre_trained=False, num_neighbors=1)
    network, state = model.feature_extractor.feature_extractor, load_file(weights)
    network.load_state_dict({name: state[name] for name in network.state_dict()})
    normalize = Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    seconds = [
        median_seconds(*(partial(work, model, normalize, images, size) for size in BATCH_SIZES), repeats=repeats)
        for work, images in ((fit, given["train"]), (score, given["test"]))
    ]
    found = model.feature_extractor(normalize(given["test"][:2]))
    if "chosen" not in given:
        features = model.generate_embedding({name: model.feature_pooler(maps) for name, maps in found.items()})
        distances, _ = model.nearest_neighbors(model.reshape_embedding(features), 1)
        found = {"bank": model.memory_bank, "distances": distances}
    maps = score(model, normalize, given["test"], BATCH_SIZES[0])
    np.savez(folder / "found.npz", seconds=np.min(seconds, axis=1), maps=maps, **found)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:4], *map(int, sys.argv[4:]))
