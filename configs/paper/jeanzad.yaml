# jeanzad with the schedule and scores of Pinon 2024: an epoch is 25,000 patches from each of 60 controls
extends: jeanzad-15
model:
  learning_rate: 1e-3
  ocsvm_weight: 0.05  # 0.1 on sums, where half of the patches have the term
  standardize: false
data:
  intensity: minmax
  steps_per_epoch: 780
detectors:
  default:
    estimator: {output: margin, standardize: false}
trainer:
  max_epochs: 10
