# One SVM for all places, fitted on patches from all training controls
class_path: uad_lightning.detectors.Pooled
estimator:
  class_path: uad_lightning.detectors.OneClassSVM
