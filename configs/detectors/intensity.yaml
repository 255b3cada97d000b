# The image itself: bright voxels score high
class_path: uad_lightning.detectors.Intensity
