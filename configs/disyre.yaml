# DISYRE: cold diffusion that learns to undo made-up anomalies (Naval Marimont et al. 2024)
model:
  class_path: uad_lightning.models.Disyre
  widths: [16, 32, 48, 64]
  restoration_steps: 2
  anomalies: 5
  radii: [0.02, 0.3]
  brightness: 0.35
  darker_share: 0.7
  optimizer: muon
  learning_rate: 4e-3
data:
  class_path: uad_lightning.data.SliceDataModule
  levelling: true
  validation_steps: 8
  transforms:
    - class_path: uad_lightning.transforms.RandContrast
    - class_path: uad_lightning.transforms.RandBiasField
      init_args: {strength: 0.5}
    - class_path: uad_lightning.transforms.RandSharpness
    - class_path: uad_lightning.transforms.RandNoise
detectors:
  default:
    class_path: uad_lightning.detectors.StandardisedScore
    shrinkage: 0.1
postprocess:
  smoothing_mm: 4
trainer:
  max_epochs: 14
  max_time: 00:00:05:00
