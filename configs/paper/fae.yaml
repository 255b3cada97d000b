# fae with the layers, size and 10,000 steps of Meissen et al. 2022. They equalise each histogram, which this does not
model:
  class_path: uad_lightning.models.FeatureAutoEncoder
  layers: [0, 1, 2]
  learning_rate: 2e-4
  cooldown: 0
data:
  class_path: uad_lightning.data.SliceDataModule
  intensity: percentile
  batch_size: 32
detectors:
  default: own
trainer:
  max_epochs: 40
