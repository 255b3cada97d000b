# The per-scan SVM, binned into probabilities with 0.5 on its boundary
class_path: uad_lightning.detectors.PerScan
estimator:
  class_path: uad_lightning.detectors.Binned
  estimator:
    class_path: uad_lightning.detectors.OneClassSVM
