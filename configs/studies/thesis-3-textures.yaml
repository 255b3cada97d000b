# Patch auto-encoders against ResNet, FastFlow and PaDiM on one MVTec texture (Pinon 2024, tables III.3 and III.4)
use: protocols/mvtec
methods:
  - {name: sae, extends: paper/sae-textures, detectors.reconstruction: reconstruction}
  - vqvae-patch
  - resnet-ocsvm
  - {name: fastflow-random, extends: fastflow, model.pretrained: false}
  - {name: padim-random, extends: padim, model.pretrained: false}
