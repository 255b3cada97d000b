# One shrunk Gaussian for all places, fitted on latents from all training controls
class_path: uad_lightning.detectors.Pooled
estimator:
  class_path: uad_lightning.detectors.Gaussian
