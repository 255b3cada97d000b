# The per-voxel SVM's score as a quantile of held-out controls' scores, so that voxels compare
class_path: uad_lightning.detectors.PerVoxel
estimator:
  class_path: uad_lightning.detectors.Binned
  boundary: median
  folds: 5
  estimator:
    class_path: uad_lightning.detectors.OneClassSVM
