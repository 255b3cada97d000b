# The model's own score, minus its mean at that place in the val controls
class_path: uad_lightning.detectors.CentredScore
