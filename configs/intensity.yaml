# Baseline with no training: bright voxels are anomalous (Pinon 2024, V.1.1)
model:
  class_path: uad_lightning.models.FixedModel
data:
  class_path: uad_lightning.data.VolumeDataModule
detectors:
  default: intensity
