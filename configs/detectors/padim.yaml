# One Gaussian per position of a ResNet's feature maps
class_path: uad_lightning.detectors.PaDiM
