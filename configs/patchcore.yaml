# PatchCore: the distance from a pretrained ResNet's features to a coreset of the controls' (Roth et al. 2022)
model:
  class_path: uad_lightning.models.ResNetFeatures
  layers: [1, 2]
  features: null
  pooled: true
data:
  class_path: uad_lightning.data.SliceDataModule
  levelling: true
detectors:
  default:
    class_path: uad_lightning.detectors.PatchCore
    candidates: 100000
    place_weight: 0.3
    held_out: 0.2
postprocess:
  smoothing_mm: 5
