"""Synthetic brain scans with known lesions, made offline from MNI tissue maps, and dementia planted in healthy PET."""

from uad_lightning.simulation.cohort import CohortSimulator, SimulatedSubject
from uad_lightning.simulation.contrast import Modality
from uad_lightning.simulation.hypometabolism import DISEASES, Hypometabolism

__all__ = ["DISEASES", "CohortSimulator", "Hypometabolism", "Modality", "SimulatedSubject"]
