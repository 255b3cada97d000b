# sae with seven convolutions in three residual blocks (Pinon 2024, III.1.2)
extends: sae
model:
  network:
    class_path: uad_lightning.networks.ConvSiamResidual
data:
  batch_size: 64
