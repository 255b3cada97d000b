# PaDiM: a Gaussian at each position of a pretrained ResNet's feature maps (Defard et al. 2021; Pinon 2024, III.1.3)
model:
  class_path: uad_lightning.models.ResNetFeatures
data:
  class_path: uad_lightning.data.SliceDataModule
detectors:
  default: padim
postprocess:
  smoothing_mm: 4
