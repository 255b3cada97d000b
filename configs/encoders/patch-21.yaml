# sae on patches of 21×21 (Pinon 2024, table IV.3)
extends: sae
data:
  patch_size: 21
