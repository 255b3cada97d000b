# disyre with the size, batch and 100,000 steps of Naval Marimont et al. 2024, for a GPU. Its shapes are our own blobs
model:
  class_path: uad_lightning.models.Disyre
  widths: [32, 64, 96, 128, 256, 256]
  blocks: 2
  attention_levels: [5]
  fold: 1
  brightness: 0.8
  learning_rate: 1e-4
  cooldown: 1
data:
  class_path: uad_lightning.data.SliceDataModule
  intensity: upper
  batch_size: 96
  steps_per_epoch: 1000
detectors:
  default: own
trainer:
  max_epochs: 100
  gradient_clip_val: 1
  precision: auto
