# A wandb sweep over JeanZAD's settings. From the top of the repository:
#
#   wandb sweep examples/sweep.yaml
#   SUBJECTS=path/to/subjects.tsv wandb agent ENTITY/uad_lightning/SWEEP_ID
#
# The table needs patients with lesion masks in its val split, such as those of
# `uad simulate lesions TABLE --split val --out DIR`. See docs/wandb.md.
project: uad_lightning
program: train.py
method: bayes
run_cap: 20
metric:
  # Not val/loss: that changes its meaning with the weights of its terms.
  name: validation/default/aupr
  goal: maximize
parameters:
  model.ocsvm_weight: {distribution: log_uniform_values, min: 0.01, max: 10.0}
  model.learning_rate: {distribution: log_uniform_values, min: 0.0003, max: 0.01}
  model.expander: {values: [0.0, 0.5, 1.0]}
  detectors.default.estimator.nu: {values: [0.01, 0.03, 0.1]}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=jeanzad
  - --data.subjects=${envvar:SUBJECTS}
  - --out=runs/sweeps
  - --tracker.mode=online
  - --evaluation.after_training=val
  - ${args}
