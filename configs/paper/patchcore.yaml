# patchcore with the layers, 10% coreset and smoothing of Roth et al. 2022, on a ResNet-50 in place of their wide one
model:
  class_path: uad_lightning.models.ResNetFeatures
  backbone: resnet50
  layers: [2, 3]
  features: null
  pooled: true
data:
  class_path: uad_lightning.data.SliceDataModule
detectors:
  default: patchcore
postprocess:
  smoothing_mm: 4
