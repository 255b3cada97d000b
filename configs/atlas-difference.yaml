# Baseline with no training: squared difference from a template after histogram matching (Pinon 2024, V.1.2)
model:
  class_path: uad_lightning.models.FixedModel
data:
  class_path: uad_lightning.data.VolumeDataModule
detectors:
  default: atlas-difference
