# The per-scan SVM, binned into probabilities with 1 - nu on its boundary
class_path: uad_lightning.detectors.PerScan
estimator:
  class_path: uad_lightning.detectors.Binned
  boundary: nu
  estimator:
    class_path: uad_lightning.detectors.OneClassSVM
