# Reconstruction minus scan, so that only darker voxels score high
class_path: uad_lightning.detectors.ReconstructionError
residual: darker
