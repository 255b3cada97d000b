# sae with one path of convolutions for each channel (Pinon 2024, III.1.2)
extends: sae
model:
  network:
    class_path: uad_lightning.networks.ConvSiamChannel
data:
  batch_size: 250
