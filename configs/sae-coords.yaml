# sae with three more channels that hold each voxel's coordinates (Pinon 2024, V.2.2)
extends: sae
model:
  network:
    filters: [6, 8, 12, 16]  # sae's 3 and 4 are too narrow to carry three more channels
data:
  batch_size: 250
  coordinates: true
