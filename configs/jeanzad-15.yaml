# jeanzad with the deeper network, the 15×15 patches and the expander of Pinon 2024, on scans that are not levelled
model:
  class_path: uad_lightning.models.JeanZAD
  network:
    class_path: uad_lightning.networks.ConvSiamNew1
    kernels: null  # with strides, they follow data.patch_size
    strides: null
  learning_rate: 3e-3
data:
  class_path: uad_lightning.data.PatchDataModule
  batch_size: 32
  group_size: 60
detectors:
  default: loc
trainer:
  max_epochs: 8
