# One SVM per scan, fitted on 500 of its own patches
class_path: uad_lightning.detectors.PerScan
estimator:
  class_path: uad_lightning.detectors.OneClassSVM
