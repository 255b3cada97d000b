# Denoising auto-encoder: a U-Net removes coarse noise, and lesions with it (Kascenas et al. 2022)
model:
  class_path: uad_lightning.models.DenoisingAutoEncoder
  widths: [16, 32, 48, 64]
  noise: 0.15
  noise_cells: [4, 8, 16, 32]
  optimizer: muon
  learning_rate: 4e-3
data:
  class_path: uad_lightning.data.SliceDataModule
  levelling: true
  validation_steps: 8
  transforms:
    - class_path: uad_lightning.transforms.RandContrast
    - class_path: uad_lightning.transforms.RandBiasField
      init_args: {strength: 0.5}
    - class_path: uad_lightning.transforms.RandSharpness
    - class_path: uad_lightning.transforms.RandNoise
detectors:
  default:
    class_path: uad_lightning.detectors.DirectedResidual
    directed_mri: true
postprocess:
  smoothing_mm: 4
trainer:
  max_epochs: 14
  max_time: 00:00:05:00
