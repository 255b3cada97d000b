"""Synthetic brain scans with known lesions, made offline from the MNI tissue maps that nilearn ships."""

from uad_lightning.simulation.cohort import CohortSimulator, SimulatedSubject
from uad_lightning.simulation.contrast import Modality

__all__ = ["CohortSimulator", "Modality", "SimulatedSubject"]
