# vsae with three more channels that hold each voxel's coordinates (Pinon 2024, V.2.3)
extends: sae-coords
model:
  kl_weight: 1
