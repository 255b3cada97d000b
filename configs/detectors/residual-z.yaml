# Absolute difference from the reconstruction, z-scored on the val controls
class_path: uad_lightning.detectors.ResidualZScore
