# sae with the original encoder: max-pooling, ReLU and 64 latents (Pinon 2024, III.1.2)
extends: sae
model:
  network:
    class_path: uad_lightning.networks.ConvSiamAlaverdyan
data:
  batch_size: 125
