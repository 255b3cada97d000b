# resnet3d at its published width on whole volumes, for a GPU (Pinon 2024, IV.1.3, which gives no schedule)
extends: resnet3d
model:
  width: 64
  max_side: null
  standardize: false
  flip: 0
  max_shift: 0
  cooldown: 0
  learning_rate: 1e-4
trainer:
  max_epochs: 100
