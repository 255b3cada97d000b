# skip-ae with the sizes of Baur et al. 2021, for 1 mm scans on a GPU. The schedule is assumed
extends: skip-ae
model:
  widths: [64, 128, 256, 512, 64]
  learning_rate: 1e-4
  cooldown: 0
data:
  intensity: minmax
trainer:
  max_epochs: 100
  precision: 32-true
