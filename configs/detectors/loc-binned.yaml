# The per-voxel SVM, binned on held-out controls into probabilities with 0.5 on its boundary
class_path: uad_lightning.detectors.PerVoxel
estimator:
  class_path: uad_lightning.detectors.Binned
  folds: 5
  estimator:
    class_path: uad_lightning.detectors.OneClassSVM
