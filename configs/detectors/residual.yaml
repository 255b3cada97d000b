# Absolute difference from the reconstruction
class_path: uad_lightning.detectors.ReconstructionError
residual: absolute
