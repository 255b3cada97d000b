# The model's own score, for models that have one
class_path: uad_lightning.detectors.ModelScore
