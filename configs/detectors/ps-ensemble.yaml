# The mean of five ps-binned maps
class_path: uad_lightning.detectors.Ensemble
estimator:
  class_path: uad_lightning.detectors.Binned
  estimator:
    class_path: uad_lightning.detectors.OneClassSVM
