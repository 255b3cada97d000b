# JeanZAD: a patch auto-encoder trained through a one-class SVM, scored by one SVM per voxel (Pinon 2024, V.3)
model:
  class_path: uad_lightning.models.JeanZAD
  network:
    class_path: uad_lightning.networks.SingleLayer
  ocsvm_weight: 0.3
  expander: 0.5  # the term's true gradient: either half alone mostly rescales the latents
  learning_rate: 3e-3
data:
  class_path: uad_lightning.data.PatchDataModule
  patch_size: 3  # chosen on voxels of 2 mm
  batch_size: 32
  group_size: 60
  levelling: true
detectors:
  default: loc
postprocess:
  smoothing_mm: 4
trainer:
  max_epochs: 8
