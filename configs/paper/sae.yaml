# sae with the schedule and scores of Pinon 2024: an epoch is 25,000 patches from each of 60 controls
extends: sae
model:
  learning_rate: 1e-3
data:
  intensity: minmax
  levelling: false
  steps_per_epoch: 1500
detectors:
  default:
    estimator: {output: margin, standardize: false}
trainer:
  max_epochs: 10
