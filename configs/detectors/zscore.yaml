# Absolute voxel-wise z-score against the training controls
class_path: uad_lightning.detectors.ZScore
