# Squared error of each voxel's reconstruction
class_path: uad_lightning.detectors.ReconstructionError
