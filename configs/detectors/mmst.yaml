# Minus the log density of a mixture of nine multiple-scale t distributions, fitted on all training controls
class_path: uad_lightning.detectors.Pooled
samples: 1000000
estimator:
  class_path: uad_lightning.detectors.MultipleScaleMixture
