# VQ-VAE of slices whose unlikely codes are drawn again by a transformer (Pinaya et al. 2022)
model:
  class_path: uad_lightning.models.VQVAETransformer
  learning_rate: 2e-3
  symmetries: 2
data:
  class_path: uad_lightning.data.SliceDataModule
  validation_steps: 8
  shift: 0.03
  brightness: 0.1
  contrast: 0.1
detectors:
  default: own
  reconstruction: reconstruction
trainer:
  max_epochs: 12
  precision: auto
