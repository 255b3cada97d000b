# dae with the noise, size and 67,200 steps of Kascenas et al. 2022, for a GPU. The U-Net is MONAI's, not theirs
model:
  class_path: uad_lightning.models.DenoisingAutoEncoder
  widths: [64, 128, 256, 512]
  fold: 1
  noise: 0.16  # the paper's 0.2, since the brightest tissue is at 0.8 here
  learning_rate: 1e-4
  cooldown: 1
data:
  class_path: uad_lightning.data.SliceDataModule
  intensity: upper
  steps_per_epoch: 672
detectors:
  default:
    class_path: uad_lightning.detectors.ReconstructionError
    residual: absolute
postprocess:
  median_size: 5
trainer:
  max_epochs: 100
