# A supervised model's one score for the whole scan, with no map
class_path: uad_lightning.detectors.ScanScore
