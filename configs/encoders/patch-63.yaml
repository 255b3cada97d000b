# sae on patches of 63×63 (Pinon 2024, III.1)
extends: sae
data:
  patch_size: 63
  batch_size: 32
