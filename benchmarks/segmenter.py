"""Training steps of `recommended`, against MONAI's U-Net of like size with MONAI's transforms."""

from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
from monai import transforms
from monai.data import DataLoader, Dataset, set_track_meta
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from torch import Tensor

from benchmarks.cohorts import controls_and_scan
from benchmarks.timing import Row, median_seconds
from uad_lightning.config.devices import native_precision
from uad_lightning.data import CropDataModule
from uad_lightning.models import LesionSegmenter

SIDE, BATCH, STEPS = 32, 8, 10
BOTH, INPUTS = ("image", "label"), 4
"""Our network sees four maps for each channel, so the peer's gets as many."""


def monai_transforms() -> transforms.Compose:
    """The nearest that MONAI has to our changes of anatomy and scanner. It is spared the making of lesions."""
    return transforms.Compose(
        [
            transforms.RandSpatialCropd(BOTH, SIDE),
            transforms.RandFlipd(BOTH, 0.5, 2),
            transforms.Rand3DElasticd(BOTH, (4, 6), (20, 60), prob=1, scale_range=[0.05] * 3),
            transforms.RandAdjustContrastd("image", 1, (0.7, 1.4)),
            transforms.RandBiasFieldd("image", prob=1),
            transforms.RandGaussianSmoothd("image", prob=0.5),
            transforms.RandGaussianNoised("image", 1, std=0.02),
        ]
    )


def rows(subjects: Path, scratch: Path) -> Iterator[Row]:
    torch.manual_seed(0)
    controls, _ = controls_and_scan(subjects, scratch)
    mixed, rng = native_precision("cpu") == "bf16-mixed", np.random.default_rng(0)
    ours, data = LesionSegmenter((1, SIDE, SIDE, SIDE)), CropDataModule(SIDE, BATCH, subjects=None)
    ours.start_from(controls)
    prepared = ours.prepare_cohort(controls)
    peer, loss = UNet(3, INPUTS, 1, (16, 32, 48, 64), (2, 2, 2), num_res_units=2), DiceCELoss(sigmoid=True)
    our_optimizer, peer_optimizer = ours.configure_optimizers(), torch.optim.AdamW(peer.parameters())

    set_track_meta(False)  # Dropping its metadata makes the peer quicker.
    scans = [{"image": image, "label": (image > 0.6).float()} for image in torch.tensor(controls.images)]
    batches = chain.from_iterable(
        repeat(DataLoader(Dataset(scans, monai_transforms()), batch_size=BATCH, drop_last=True))
    )

    def our_loss() -> Tensor:
        batch = data.draw(prepared, rng)
        with torch.autocast("cpu", enabled=mixed):
            return sum(ours.losses(batch).terms.values())

    def peer_loss(mixed: bool) -> Tensor:
        batch = next(batches)
        with torch.autocast("cpu", enabled=mixed):
            logits = peer(batch["image"].repeat(1, INPUTS, 1, 1, 1))
        return loss(logits.float(), batch["label"])

    def steps(optimizer: torch.optim.Optimizer, find_loss, *arguments: bool) -> None:
        for _ in range(STEPS):
            find_loss(*arguments).backward()
            optimizer.step()
            optimizer.zero_grad()

    *theirs, own = median_seconds(
        *(lambda one=one: steps(peer_optimizer, peer_loss, one) for one in {False, mixed}),
        lambda: steps(our_optimizer, our_loss),
        repeats=3,
    )
    set_track_meta(True)
    sizes = (
        f"{sum(weight.numel() for weight in network.parameters()) / 1e6:.2f} M weights" for network in (ours, peer)
    )
    work = f"a training step of `recommended` ({next(sizes)}), augmentation included"
    yield Row(work, f"MONAI's `UNet` ({next(sizes)}) and transforms", min(theirs) / STEPS, own / STEPS)
