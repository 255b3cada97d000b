# Feature auto-encoder: rebuilds a pretrained ResNet's early feature maps, scored by SSIM (Meissen et al. 2022)
model:
  class_path: uad_lightning.models.FeatureAutoEncoder
  layers: [0, 1]
  widths: [64, 96, 128]
  kernel: 3
  dropout: 0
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
  default: centred
postprocess:
  smoothing_mm: 5
trainer:
  max_epochs: 18
  max_time: 00:00:05:00
