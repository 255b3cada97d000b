# The mean of five csvdd-ps maps
class_path: uad_lightning.detectors.Ensemble
estimator:
  class_path: uad_lightning.detectors.ConcentricSVDD
  levels: 9
