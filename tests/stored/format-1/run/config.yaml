model:
  class_path: uad_lightning.models.JeanZAD
  ocsvm_weight: 1.0
  expander: 1.0
  nu: 0.03
  standardize: true
  network:
    class_path: uad_lightning.networks.ConvSiamNew1
    kernels:
    - 5
    - 3
    - 3
    - 3
    strides:
    - 1
    - 1
    - 3
    - 1
    filters:
    - 3
    - 4
    - 4
    - 5
  learning_rate: 0.003
data:
  class_path: uad_lightning.data.PatchDataModule
  patch_size: 15
  batch_size: 8
  group_size: 4
  colocated: true
  subjects: subjects.tsv
  channels: null
  intensity: median
  lesion_labels: null
  ignore_labels: []
  cache_dir: null
  steps_per_epoch: 10
  validation_steps: 2
detectors:
  default:
    class_path: uad_lightning.detectors.PerVoxel
    estimator:
      class_path: uad_lightning.detectors.OneClassSVM
      nu: 0.03
      output: log
      standardize: true
  blind:
    class_path: uad_lightning.detectors.Blind
seed: 0
postprocess:
  smoothing_mm: 0.0
  median_size: 1
  exclude_csf: false
  min_cluster_mm3: 82.0
  merge_mm: 0.0
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  max_epochs: 2
  max_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  gradient_clip_val: null
  deterministic: false
  log_every_n_steps: 5
  enable_progress_bar: false
tracker:
  mode: disabled
  subject_data: false
  project: uad_lightning
  entity: null
  name: null
evaluation:
  false_alarm_rate: 0.25
  allow_unlike: false
  after_training: none
