# Auto-encoder of whole axial slices, scored by its squared residual (Pinon 2024, III.3.2)
model:
  class_path: uad_lightning.models.SliceAutoEncoder
  learning_rate: 2e-3
data:
  class_path: uad_lightning.data.SliceDataModule
  validation_steps: 8
detectors:
  default: reconstruction
trainer:
  max_epochs: 20
  precision: auto
