# Slice auto-encoder with two skip connections, and a median filter on its residual (Baur et al. 2021)
extends: slice-ae
model:
  widths: [8, 16, 32, 64, 8]
  strides: [1, 2, 2, 2, 2]
  skips: [2, 3]
  distance: absolute
data:
  shift: 0.1
  brightness: 0.1
  contrast: 0.1
detectors:
  default: residual
postprocess:
  median_size: 5
trainer:
  max_epochs: 12
