# One shrunk Gaussian per voxel, fitted on the training controls
class_path: uad_lightning.detectors.PerVoxel
estimator:
  class_path: uad_lightning.detectors.Gaussian
