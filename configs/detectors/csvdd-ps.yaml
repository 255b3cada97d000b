# Probabilities from nine concentric balls per scan
class_path: uad_lightning.detectors.PerScan
estimator:
  class_path: uad_lightning.detectors.ConcentricSVDD
  levels: 9
