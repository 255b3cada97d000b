# Siamese patch auto-encoder, scored by one SVM per voxel (Pinon 2024, II.3)
model:
  class_path: uad_lightning.models.SiameseAutoEncoder
  network:
    class_path: uad_lightning.networks.ConvSiamNew1
    kernels: null  # with strides, they follow data.patch_size
    strides: null
  learning_rate: 3e-3
data:
  class_path: uad_lightning.data.PatchDataModule
  batch_size: 500
  group_size: 2
detectors:
  default: loc
trainer:
  max_epochs: 16
