"""Exact voxel metrics of score maps: per scan, as torchmetrics classes, and summarised per site."""

from uad_lightning.metrics.accumulators import AUPR, AUPRO, AUPRO30, AUROC, AUROC30, BestDice, VoxelMetrics
from uad_lightning.metrics.ranks import VOXEL_METRICS
from uad_lightning.metrics.summary import summarise
from uad_lightning.metrics.truth import DETECTION_METRICS, Truth

__all__ = [
    "AUPR",
    "AUPRO",
    "AUPRO30",
    "AUROC",
    "AUROC30",
    "DETECTION_METRICS",
    "VOXEL_METRICS",
    "BestDice",
    "Truth",
    "VoxelMetrics",
    "summarise",
]
