"""The patch networks: training, dense encoding, and scoring against a per-voxel bank."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from monai.data import DataLoader, PatchDataset
from monai.transforms import Compose, RandSpatialCropSamples, SqueezeDim
from pytorch_lightning import LightningModule, Trainer
from sklearn import svm
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.cohorts import CONTROLS, controls_and_scan
from benchmarks.timing import Row, median_seconds
from uad_lightning.core.geometry import Region
from uad_lightning.core.records import Cohort, Scan
from uad_lightning.data import PatchDataModule
from uad_lightning.detectors import OneClassSVM, PerVoxel, ScanView
from uad_lightning.detectors.standardising import SMALLEST_DEVIATION
from uad_lightning.models import JeanZAD, PatchAutoEncoder
from uad_lightning.networks import ConvSiamNew1
from uad_lightning.processes.threads import thread_count

SIZE, NU, BATCH = 15, 0.03, 1000
SHAPE = (1, SIZE, SIZE)


class PlainAutoEncoder(LightningModule):
    """Our network, run by torch alone."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*ConvSiamNew1().build(1, SIZE))

    def training_step(self, batch: Tensor) -> Tensor:
        return (self.layers(batch) - batch).square().sum() / len(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def fit(model: LightningModule, steps: int, **data: object) -> None:
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, **quiet).fit(model, **data)


def data_module(controls: Cohort, **settings: object) -> PatchDataModule:
    data = PatchDataModule(subjects=None, **settings)
    data.use(controls, controls, seed=0)
    return data


def training_row(controls: Cohort, model: PatchAutoEncoder, steps: int = 100) -> Row:
    peer_steps = steps // 10
    crops = RandSpatialCropSamples((1, SIZE, SIZE), BATCH)
    patches = PatchDataset(list(torch.from_numpy(controls.images)), crops, BATCH, Compose([SqueezeDim(1)]))
    ours = data_module(controls, batch_size=BATCH, group_size=1, colocated=False)
    loaders = [
        DataLoader(patches, batch_size=BATCH, num_workers=workers, collate_fn=plain_batch)
        for workers in (0, thread_count())
    ]
    *peers, own = median_seconds(
        *(lambda loader=loader: fit(PlainAutoEncoder(), peer_steps, train_dataloaders=loader) for loader in loaders),
        lambda: fit(model, steps, datamodule=ours),
        repeats=3,
    )
    peer = f"Lightning with MONAI's PatchDataset, best of 0 and {thread_count()} workers, scaled from a tenth"
    return Row(f"train on {steps * BATCH:,} patches, loading included", peer, min(peers) * steps / peer_steps, own)


def plain_batch(patches: list[Tensor]) -> Tensor:
    """Dropping MONAI's metadata makes the peer quicker."""
    return torch.stack([patch.as_tensor() for patch in patches])


def jeanzad_row(controls: Cohort, steps: int = 50) -> Row:
    data = data_module(controls, batch_size=32, group_size=CONTROLS)
    plain, own = median_seconds(
        *(lambda kind=kind: fit(kind(SHAPE), steps, datamodule=data) for kind in (PatchAutoEncoder, JeanZAD))
    )
    return Row(f"{steps} JeanZAD steps of 32×{CONTROLS} patches", "our plain auto-encoder", plain, own)


@torch.no_grad()
def encode_patchwise(model: PatchAutoEncoder, image: np.ndarray, voxels: np.ndarray) -> Tensor:
    padded = functional.pad(torch.from_numpy(image), [SIZE // 2] * 4)
    windows = padded.unfold(2, SIZE, 1).unfold(3, SIZE, 1).permute(1, 2, 3, 0, 4, 5)
    return torch.cat([model.encoder(windows[*batch.T]).flatten(1) for batch in torch.from_numpy(voxels).split(BATCH)])


def encoding_row(scan: Scan, model: PatchAutoEncoder) -> Row:
    voxels = np.argwhere(scan.mask)
    calls = lambda: encode_patchwise(model, scan.image, voxels), lambda: model.encode(scan.image, Region.of(scan.mask))
    torch.testing.assert_close(*(call() for call in calls), atol=1e-4, rtol=1e-4)
    peer, own = median_seconds(*calls, pause=0.05)
    return Row(f"encode a scan's {len(voxels):,} voxels", "the same network, patch by patch", peer, own)


def bank_row(controls: Cohort, scan: Scan, model: PatchAutoEncoder, sample: int = 4000) -> Row:
    detector = PerVoxel(OneClassSVM(NU, "margin"))
    shards = [job() for job in detector.shards(model, controls, seed=0)]
    voxels = np.argwhere(scan.mask)
    chosen = np.sort(np.random.default_rng(0).choice(len(voxels), sample, replace=False))
    points = torch.stack([encode_patchwise(model, image, voxels[chosen]) for image in controls.images], dim=1).numpy()
    mean = points.mean(1, keepdims=True)
    deviation = np.maximum(points.std(1, keepdims=True), SMALLEST_DEVIATION * abs(mean).max(2, keepdims=True))
    bank = [svm.OneClassSVM(nu=NU).fit(own) for own in (points - mean) / deviation]

    def theirs() -> np.ndarray:
        queries = (encode_patchwise(model, scan.image, voxels[chosen]).numpy()[:, None] - mean) / deviation
        return np.concatenate([one.decision_function(query) for one, query in zip(bank, queries, strict=True)])

    def ours() -> np.ndarray:
        return detector.score(ScanView(scan, model, seed=0), shards)

    np.testing.assert_allclose(-ours()[chosen] * NU * CONTROLS, theirs(), atol=3e-3)
    peer, own = median_seconds(theirs, ours)
    # Sending a bank of Python objects to joblib's processes takes longer than scoring it. Credit the peer with a
    # perfect split over the cores instead.
    label = f"patch by patch, then scikit-learn, scaled from {sample:,} voxels and divided by the cores"
    return Row("score a scan with the per-voxel bank", label, peer * len(voxels) / sample / thread_count(), own)


def rows(subjects: Path, scratch: Path) -> Iterator[Row]:
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.manual_seed(0)
    controls, scan = controls_and_scan(subjects, scratch)
    model = PatchAutoEncoder(SHAPE)
    yield training_row(controls, model)
    yield jeanzad_row(controls)
    yield encoding_row(scan, model.eval())
    yield bank_row(controls, scan, model)
