"""Exact voxel metrics of score maps: per scan, as torchmetrics classes, and summarised per site."""

from importlib import import_module
from typing import TYPE_CHECKING

from uad_lightning.metrics.outlines import OUTLINE_METRICS
from uad_lightning.metrics.ranks import VOXEL_METRICS
from uad_lightning.metrics.summary import summarise
from uad_lightning.metrics.truth import DETECTION_METRICS, Truth

if TYPE_CHECKING:
    from uad_lightning.metrics.accumulators import AUPR, AUPRO, AUPRO30, AUROC, AUROC30, BestDice, VoxelMetrics

__all__ = [
    "AUPR",
    "AUPRO",
    "AUPRO30",
    "AUROC",
    "AUROC30",
    "DETECTION_METRICS",
    "OUTLINE_METRICS",
    "VOXEL_METRICS",
    "BestDice",
    "Truth",
    "VoxelMetrics",
    "summarise",
]


def __getattr__(name: str) -> object:
    """The torchmetrics classes are imported on first use, so that `uad compare` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.accumulators"), name)
