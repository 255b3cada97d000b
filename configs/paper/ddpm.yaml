# ddpm with the noise, widths, batch and 125 scored steps of Frotscher et al. 2023, for a GPU. The U-Net is MONAI's
model:
  class_path: uad_lightning.models.NormativeDiffusion
  widths: [32, 64, 128, 256, 256]
  attention_levels: [3, 4, 5]
  fold: 1
  scored_count: 125
  scale: 2.5
  learning_rate: 1e-4
  cooldown: 0.95
data:
  class_path: uad_lightning.data.SliceDataModule
  intensity: upper
  batch_size: 128
  steps_per_epoch: 500
detectors:
  default: own
postprocess:
  median_size: 5
trainer:
  max_epochs: 233
