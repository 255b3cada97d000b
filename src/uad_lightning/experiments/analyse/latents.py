"""The three samples of latents of Pinon (2024, V.4.3), and their UMAP projections."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from uad_lightning.cohort.levelling import Leveller
from uad_lightning.cohort.reference import Reference
from uad_lightning.core.geometry import Region
from uad_lightning.core.protocols import SpatialEncoder
from uad_lightning.core.records import ScanRecord
from uad_lightning.experiments.analyse.lesions import Annotated, Row, places_mm, read_labels
from uad_lightning.io.files import digest
from uad_lightning.processes.threads import thread_map

PLOTS = ("subject", "label", "location")
HEALTHY_POINTS, POINTS_PER_LABEL = 1500, 400
MIN_POINTS, NEIGHBOURS = 5, 15
REPLICAS = (1, 2)
"""UMAP is stochastic, so each sample is projected with two seeds."""


@dataclass
class LatentSamples:
    """Collects, scan by scan, the latents of each of the `PLOTS`.

    - `subject`: `per_scan` healthy voxels of every scan;
    - `label`: voxels of each label, and healthy ones, of the scan called `patient`;
    - `location`: every scan's voxel at the flat index `voxel`.
    """

    model: SpatialEncoder
    per_scan: int
    patient: str | None
    voxel: int | None
    rows: dict[str, list[Row]] = field(default_factory=lambda: {plot: [] for plot in PLOTS})
    latents: dict[str, list[np.ndarray]] = field(default_factory=lambda: {plot: [] for plot in PLOTS})

    @classmethod
    def plan(cls, model: SpatialEncoder, records: Sequence[ScanRecord], usual: Reference, patient: str | None) -> Self:
        """Picks the patient with the most labels, then the most lesion, and the voxel that is most often a lesion."""
        masked, brain = [record for record in records if record.lesion], usual.mask
        frequency, loads = np.zeros(brain.shape, np.int32), {}
        masks = thread_map(lambda record: read_labels(record, brain, usual.grid), masked)
        for record, labels in zip(masked, masks, strict=True):
            frequency += labels != 0
            if (found := labels[labels != 0]).size:
                loads[record.name] = len(np.unique(found)), found.size
        voxel = None
        if loads:
            patient, tied = patient or max(loads, key=loads.__getitem__), np.argwhere(frequency == frequency.max())
            central = tied[np.square(tied - np.median(tied, axis=0)).sum(axis=1).argmin()]
            voxel = int(np.ravel_multi_index(central, brain.shape))
        return cls(model, -(-HEALTHY_POINTS // len(records)), patient, voxel)

    def add(self, one: Annotated, leveller: Leveller) -> None:
        scan, labels = one.scan, one.labels.ravel()
        rng, brain = np.random.default_rng(int(digest(scan.name), 16)), np.flatnonzero(scan.mask)

        def draw(label: int, count: int) -> np.ndarray:
            pool = brain[labels[brain] == label]
            return rng.choice(pool, min(count, len(pool)), replace=False)

        chosen = {"subject": draw(0, self.per_scan)}
        if scan.name == self.patient:
            chosen["label"] = np.concatenate([draw(label, POINTS_PER_LABEL) for label in np.unique(labels)])
        if self.voxel is not None and scan.mask.flat[self.voxel]:
            chosen["location"] = np.array([self.voxel])
        wanted = np.zeros(scan.mask.shape, bool)
        wanted.flat[np.concatenate(list(chosen.values()))] = True
        if not wanted.any():
            return
        latents, encoded = (
            self.model.encode(leveller.level(scan.image), Region.of(wanted)).float().cpu().numpy(),
            np.flatnonzero(wanted),
        )
        for plot, voxels in chosen.items():
            self.latents[plot].extend(latents[np.searchsorted(encoded, voxels)])
            places = places_mm(scan.grid, np.column_stack(np.unravel_index(voxels, scan.mask.shape)))
            self.rows[plot] += [
                {"plot": plot} | one.about | {"tissue": one.tissue(label)} | place
                for label, place in zip(labels[voxels].tolist(), places, strict=True)
            ]

    def projected(self, plot: str) -> list[Row]:
        """The plot's rows, each with its place in every replica. There are none if there are too few to project."""
        if len(self.rows[plot]) < MIN_POINTS:
            return []
        places = np.hstack([project(np.stack(self.latents[plot]), seed) for seed in REPLICAS])
        columns = [f"umap{seed}_{axis}" for seed in REPLICAS for axis in "xy"]
        return [
            row | dict(zip(columns, at, strict=True)) for row, at in zip(self.rows[plot], places.tolist(), strict=True)
        ]


def project(latents: np.ndarray, seed: int) -> np.ndarray:
    """`[n, d]` to `[n, 2]`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About TensorFlow, threads and small samples.
        from umap import UMAP

        # If most points were neighbours, UMAP would spread them evenly, whatever their distances.
        neighbours = min(NEIGHBOURS, max(len(latents) // 3, 3))
        return UMAP(n_neighbors=neighbours, random_state=seed).fit_transform(latents)
