# The model's own score, as a z-score against the val controls' at the same place
class_path: uad_lightning.detectors.StandardisedScore
