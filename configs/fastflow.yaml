# FastFlow: normalising flows on a pretrained ResNet's feature maps (Yu et al. 2021; Pinon 2024, III.1.3)
model:
  class_path: uad_lightning.models.FastFlow
data:
  class_path: uad_lightning.data.SliceDataModule
  batch_size: 4
  steps_per_epoch: 100
  validation_steps: 10
detectors:
  default: own
trainer:
  max_epochs: 6
