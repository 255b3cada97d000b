# Baseline with no training: the absolute voxel-wise z-score against the training controls
model:
  class_path: uad_lightning.models.FixedModel
data:
  class_path: uad_lightning.data.VolumeDataModule
  levelling: true
detectors:
  default: zscore
