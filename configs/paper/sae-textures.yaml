# paper/sae for textures (Pinon 2024, III.1.2): any two patches are a pair, and one SVM serves all places
extends: paper/sae
data:
  colocated: false
  batch_size: 100
  steps_per_epoch: 1250  # 1,000 patches from each of 250 pictures
detectors:
  default:
    class_path: uad_lightning.detectors.Pooled
    samples: 200
    estimator: {class_path: uad_lightning.detectors.OneClassSVM, output: margin, standardize: false}
