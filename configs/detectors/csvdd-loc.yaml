# Probabilities from twelve concentric balls per voxel; needs 26 training controls
class_path: uad_lightning.detectors.PerVoxel
estimator:
  class_path: uad_lightning.detectors.ConcentricSVDD
  levels: 12
