# vqvae-transformer with the levels, blocks and codes of Pinaya et al. 2022, and one ordering, as in Pinon 2024
extends: vqvae-transformer
model:
  residual_blocks: 3
  code_size: 256
  symmetries: 1
  # The rest is assumed, for 1 mm scans on a GPU.
  widths: [256, 256, 256]
  decay: 0.99
  transformer_width: 256
  transformer_depth: 24
  transformer_heads: 8
  learning_rate: 2e-4
  transformer_learning_rate: 1e-4
  cooldown: 0
data:
  batch_size: 32
  intensity: minmax
trainer:
  max_epochs: 200
  precision: 32-true
