# sae on patches of 9×9 (Pinon 2024, table IV.3)
extends: sae
data:
  patch_size: 9
