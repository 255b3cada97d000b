# slice-ae at full size, for 1 mm scans on a GPU. Pinon 2024 gives neither sizes nor schedule, so both are assumed
extends: slice-ae
model:
  widths: [16, 32, 64, 128, 256]
  strides: [2, 2, 2, 2, 2]
  learning_rate: 1e-3
  cooldown: 0
data:
  batch_size: 40
  intensity: minmax
trainer:
  max_epochs: 160
  precision: 32-true
