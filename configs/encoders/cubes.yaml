# sae on cubes of 9×9×9, which the thesis proposes in its conclusion
extends: sae
data:
  cubes: true
  patch_size: 9
  batch_size: 64
