# sae with three more channels that hold each voxel's coordinates (Pinon 2024, V.2.2)
extends: sae
data:
  coordinates: true
