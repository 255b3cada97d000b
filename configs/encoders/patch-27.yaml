# sae on patches of 27×27 (Pinon 2024, table IV.3)
extends: sae
data:
  patch_size: 27
  batch_size: 250
