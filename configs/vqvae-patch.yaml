# Patch auto-encoder with 512 codes, scored by restoration, reconstruction and a one-class SVM (Pinon 2024, III.1.3)
model:
  class_path: uad_lightning.models.QuantizedPatchAutoEncoder
  network:
    class_path: uad_lightning.networks.ConvSiamNew1
  learning_rate: 3e-3
data:
  class_path: uad_lightning.data.PatchDataModule
  patch_size: 21
  batch_size: 256
  group_size: 1
  colocated: false
detectors:
  default: own
  reconstruction: reconstruction
  ocsvm: pooled
trainer:
  max_epochs: 16
