# The distance to the nearest of a coreset of the controls' features, as in PatchCore
class_path: uad_lightning.detectors.PatchCore
