# sae with three convolutions and ReLU (Pinon 2024, III.1.2)
extends: sae
model:
  network:
    class_path: uad_lightning.networks.ConvSiamNew2
