# Feature auto-encoder: rebuilds a pretrained ResNet's early feature maps, scored by SSIM (Meissen et al. 2022)
model:
  class_path: uad_lightning.models.FeatureAutoEncoder
  layers: [0, 1, 2]
  widths: [64, 96, 128]
  kernel: 3
  dropout: 0
  optimizer: muon
  learning_rate: 4e-3
data:
  class_path: uad_lightning.data.SliceDataModule
  levelling: true
  validation_steps: 8
detectors:
  default:
    class_path: uad_lightning.detectors.StandardisedScore
    shrinkage: 0.7
postprocess:
  smoothing_mm: 5
trainer:
  max_epochs: 12
  max_time: 00:00:05:00
  precision: auto
