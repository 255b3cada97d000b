# Diffusion model, scored by the errors of its backward steps at low noise (ANDi; Frotscher et al. 2023)
model:
  class_path: uad_lightning.models.NormativeDiffusion
  widths: [16, 32, 48, 64]
  scale: 5
  discount: 1
  trained_steps: [20, 250]
  scored_count: 4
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
  default: standardised
postprocess:
  smoothing_mm: 5
trainer:
  max_epochs: 14
  max_time: 00:00:05:00
