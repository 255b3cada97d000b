# Squared difference from the training controls' mean, after histogram matching
class_path: uad_lightning.detectors.AtlasDifference
