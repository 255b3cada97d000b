# Variational siamese patch auto-encoder, scored by one SVM per voxel (Pinon 2024, V.2.1)
extends: sae
model:
  kl_weight: 1
